"""HTTP around the endpoints: the token, limits, errors and trace context."""

import hmac
import re
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from headrace_agents import decisions
from headrace_agents.checks import InputError
from headrace_agents.http import openapi
from headrace_agents.http.batching import OverloadedError
from headrace_agents.http.bodies import Problem, State
from headrace_agents.http.endpoints import ENDPOINTS, Endpoint, Replica
from headrace_infra import telemetry
from headrace_schemas.errors import HeadraceError

MAX_BODY_BYTES = 8 * 2**20
_WAIT_SECONDS = 5.0
_RETRY = {"Retry-After": "1"}


class App:
    def __init__(self, name: str, token: str | None) -> None:
        self._name, self._token = name, token and token.encode()
        self.replica: Replica | None = None
        self.problem = "the policy is still being loaded"
        routes = [Route(path, partial(self._post, path, ENDPOINTS[path]), methods=["POST"]) for path in ENDPOINTS]
        routes += [Route("/health", _health), Route("/ready", self._ready), Route("/openapi.json", self._openapi)]
        faults = HTTPException, HeadraceError, OverloadedError, msgspec.DecodeError, ClientDisconnect
        self.asgi = Starlette(routes=routes, exception_handlers=dict.fromkeys(faults, _refusal))

    async def _post(self, path: str, endpoint: Endpoint, request: Request) -> Response:
        headers = {key.decode("latin-1"): value.decode("latin-1") for key, value in request.scope["headers"]}
        self._admit(headers)
        replica, wait = self._loaded(), bool(request.scope["query_string"]) and _waits(request)
        body = _parse(await _read(request, headers), endpoint.body)
        attributes = {"http.request.method": "POST", "http.route": path}
        with telemetry.server_span(f"POST {path}", attributes, headers) if "traceparent" in headers else nullcontext():
            answer = await endpoint.call(replica, body)
            if wait:
                await replica.agent.aflush(_WAIT_SECONDS)
        return _json(answer, endpoint.status)

    async def _ready(self, _: Request) -> Response:
        agent = self._loaded().agent
        decisions.require_window(agent.serving)
        agent.serving.require_actor()
        return _json(State(agent.version, *agent.delivery[1:]))

    async def _openapi(self, request: Request) -> Response:
        self._admit(dict(request.headers))
        return _json(openapi.document(self._name, self._loaded().agent.spaces, bool(self._token)))

    def _loaded(self) -> Replica:
        if self.replica is None:
            raise HeadraceError(self.problem)
        return self.replica

    def _admit(self, headers: dict[str, str]) -> None:
        if self._token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), self._token):
                raise HTTPException(401, "expected Authorization: Bearer <token>", {"WWW-Authenticate": "Bearer"})
        elif "origin" in headers:
            # Any page that a browser on this machine opens could otherwise post rewards to loopback.
            raise HTTPException(403, "requests from web pages need a token: set HEADRACE_SERVE_TOKEN")


async def _health(_: Request) -> Response:
    return _json({})


def _waits(request: Request) -> bool:
    for key, value in request.query_params.multi_items():
        if key != "wait" or value not in ("true", "false"):
            raise InputError(f"{key[:200]}: expected no query but wait=true or wait=false")
    return request.query_params.get("wait") == "true"


async def _read(request: Request, headers: dict[str, str]) -> bytearray:
    body, too_large = bytearray(), int(headers.get("content-length", 0)) > MAX_BODY_BYTES
    while not too_large:
        if (message := await request.receive())["type"] == "http.disconnect":
            raise ClientDisconnect
        body += message.get("body", b"")
        if not (too_large := len(body) > MAX_BODY_BYTES) and not message.get("more_body"):
            return body
    raise HTTPException(413, f"expected a body of at most {MAX_BODY_BYTES:,} bytes", {"Connection": "close"})


def _parse(body: bytearray, kind: type) -> object:
    try:
        # Some Windows tools start UTF-8 with a byte order mark.
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except msgspec.ValidationError as error:
        said, _, path = str(error).rpartition(" - at `$") if " - at `$" in str(error) else (str(error), "", "")
        named = re.search(r"field `(.*)`$", said, re.DOTALL)
        field = ".".join(filter(None, [path.strip(".`"), named and named[1][:200]])) or "body"
        raise InputError(f"{field}: {said[:300]}") from None
    except (RecursionError, UnicodeDecodeError) as error:
        raise msgspec.DecodeError(f"JSON is malformed: {type(error).__name__}") from None


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json(Problem(error.detail), error.status_code, error.headers)
    if isinstance(error, InputError):
        return _json(Problem(str(error), str(error).partition(": ")[0]), 422)
    if isinstance(error, msgspec.DecodeError | ClientDisconnect):
        return _json(Problem(f"body: {error}", "body"), 400)
    return _json(Problem(str(error)), 429 if isinstance(error, OverloadedError) else 503, _RETRY)


def _json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")
