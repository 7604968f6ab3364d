"""`/health` and `/ready` for a supervisor. They follow the main thread's work, and not whether Kafka answers."""

import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from headrace_schemas.errors import HeadraceError

_beat_at = time.monotonic()
_ready = False


def beat(ready: bool = False) -> None:
    """Note that work has moved on. With `ready`, also that the start is over.

    Other threads do not count, since they go on while the main one hangs.
    """
    global _beat_at, _ready
    if threading.current_thread() is threading.main_thread():
        _beat_at, _ready = time.monotonic(), _ready or ready


@contextmanager
def excused() -> Iterator[None]:
    """For a wait on another process's work, which has a deadline of its own."""
    global _beat_at
    _beat_at = math.inf
    try:
        yield
    finally:
        _beat_at = time.monotonic()


def serve_probes(
    option: str, address: tuple[str, int], stuck_seconds: float, metrics: Callable[[], bytes] | None = None
) -> None:
    """Until the process ends. `option` is what a user would change if the address cannot be had."""

    def answer(path: str) -> tuple[int, bytes]:
        if metrics and path == "/metrics":
            return 200, metrics()
        if path not in ("/health", "/ready"):
            return 404, b"no such path\n"
        if (silent := time.monotonic() - _beat_at) > stuck_seconds:
            return 503, f"no progress for {silent:.0f} s\n".encode()
        return (503, b"starting\n") if path == "/ready" and not _ready else (200, b"ok\n")

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object, **__: object) -> None:
            pass

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    beat()
    try:
        server = Server(address, Handler)
    except OSError as error:
        raise HeadraceError(f"{option}: cannot listen on {address[0]} port {address[1]}: {error}") from error
    threading.Thread(target=server.serve_forever, name="headrace-probes", daemon=True).start()
