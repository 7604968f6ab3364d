"""Runs the HTTP service until a signal, then drains it."""

import gc
import ipaddress
import logging
import socket
import threading
from collections.abc import Callable
from typing import NamedTuple

import uvicorn

from headrace_agents.agent import Agent
from headrace_agents.http.app import App
from headrace_agents.http.endpoints import Replica
from headrace_infra.kafka import UnavailableError
from headrace_infra.processes import stop_on_signals
from headrace_schemas.errors import HeadraceError

logger = logging.getLogger(__name__)

_LOAD_SECONDS = 5.0
_DRAIN_SECONDS = 10
_MAX_CONNECTIONS = 10_000
_MIN_TOKEN_CHARACTERS = 16


class Options(NamedTuple):
    name: str
    make_agent: Callable[..., Agent]
    host: str
    port: int
    token: str | None
    max_waiting: int


def run_server(options: Options) -> None:
    """It listens at once, and is ready once it has a policy."""
    app, failure = App(options.name, options.token), list[HeadraceError]()
    config = uvicorn.Config(
        app.asgi,
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        lifespan="off",
        limit_concurrency=_MAX_CONNECTIONS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)

    def load() -> None:
        while not (app.replica or stop.is_set()):
            try:
                agent = options.make_agent(timeout_seconds=_LOAD_SECONDS)
                app.replica = Replica(agent, options.max_waiting)
                gc.freeze()  # A full collection would walk all that has been imported, and stall every request.
                logger.info("serving version %d", agent.version)
            except UnavailableError as error:
                if app.problem != (problem := str(error)):
                    logger.warning("not ready: %s", problem)
                app.problem = problem
            except HeadraceError as error:
                failure.append(error)
                stop.set()
        stop.wait()
        server.should_exit = True  # Uvicorn sees only SIGINT and SIGTERM, and only while it runs.

    with _listen(options) as listener, stop_on_signals() as stop:
        threading.Thread(target=load, name="headrace-loader", daemon=True).start()
        server.run([listener])
        if app.replica:
            app.replica.agent.close()
    if failure:
        raise failure[0]


def _listen(options: Options) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        if not (options.token or ipaddress.ip_address(address[0]).is_loopback):
            raise HeadraceError(f"{options.host} is not loopback, so it needs a token: set HEADRACE_SERVE_TOKEN")
        if options.token and len(options.token) < _MIN_TOKEN_CHARACTERS:
            raise HeadraceError(f"HEADRACE_SERVE_TOKEN: expected at least {_MIN_TOKEN_CHARACTERS} characters")
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise HeadraceError(f"cannot listen on {options.host} port {options.port}: {error}") from error
    host, port, *_ = listener.getsockname()
    logger.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    return listener
