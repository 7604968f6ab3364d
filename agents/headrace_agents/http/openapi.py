"""The OpenAPI document, with this loop's own observation and action."""

from importlib.metadata import version
from typing import Any

import msgspec

from headrace_agents.http.bodies import Problem, State
from headrace_agents.http.endpoints import ENDPOINTS, Endpoint
from headrace_schemas.spaces import Space, Spaces

_PROBLEMS = {
    "400": "Not JSON",
    "401": "The token is missing or wrong",
    "413": "The body is too large",
    "422": "A field is wrong, and nothing was recorded",
    "429": "Too many decisions are waiting",
    "503": "Not ready; or, with wait=true, Kafka has not acknowledged in time",
}
_WAIT = {
    "name": "wait",
    "in": "query",
    "description": "Answer only once Kafka has acknowledged it.",
    "schema": {"type": "boolean", "default": False},
}


def document(name: str, spaces: Spaces, token: bool) -> dict[str, Any]:
    kinds = [Problem, State, *(kind for endpoint in ENDPOINTS.values() for kind in (endpoint.body, endpoint.answer))]
    _, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    parts = dict(zip(spaces.input_names, map(_schema, spaces.observation), strict=True))
    keyed = {"type": "object", "properties": parts, "required": list(parts), "additionalProperties": False}
    schemas |= {"Observation": keyed if spaces.is_dict else parts["observation"], "Action": _schema(spaces.action)}
    probes = {
        "/health": {"200": {"description": "The process answers"}},
        "/ready": {"200": _json("It can decide", State), "503": _json("It has no policy to decide with", Problem)},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": f"Headrace: {name}", "version": version("headrace")},
        "paths": {path: {"post": _operation(endpoint)} for path, endpoint in ENDPOINTS.items()}
        | {
            path: {"get": {"operationId": path[1:], "security": [], "responses": said}} for path, said in probes.items()
        },
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if token else [],
    }


def _operation(endpoint: Endpoint) -> dict[str, Any]:
    problems = {status: _json(meaning, Problem) for status, meaning in _PROBLEMS.items()}
    return {
        "operationId": endpoint.call.__name__,
        "summary": endpoint.summary,
        "parameters": [_WAIT],
        "requestBody": _json(endpoint.body.__name__, endpoint.body) | {"required": True},
        "responses": {str(endpoint.status): _json("Done", endpoint.answer)} | problems,
    }


def _json(description: str, kind: type) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{kind.__name__}"}
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _schema(space: Space) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "number" if space.dtype.startswith("float") else "integer"}
    if space.type != "box" or space.dtype == "bool":
        schema |= {"minimum": 0, "maximum": (space.n or 2) - 1}
    for length in reversed(space.shape):
        schema = {"type": "array", "items": schema, "minItems": length, "maxItems": length}
    return schema | {"description": str(space)}
