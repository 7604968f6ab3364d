"""Serves the page and its data, to this machine's browsers alone."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec
from confluent_kafka import KafkaException

from headrace_cli.dashboard.views import RANGES, Views
from headrace_infra.kafka import Cluster
from headrace_schemas.errors import HeadraceError
from headrace_schemas.topics import Topics

logger = logging.getLogger(__name__)

_FILES = {
    "/": ("index.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _Handler(BaseHTTPRequestHandler):
    timeout = 30

    def __init__(self, views: Views, *arguments: Any) -> None:
        self._views = views
        super().__init__(*arguments)

    def do_GET(self) -> None:
        _, _, path, query, _ = urlsplit(self.path)
        asked, host = dict(parse_qsl(query)), (self.headers["Host"] or "").rsplit(":", 1)[0]
        # A web page elsewhere could point a name of its own at loopback, or make this one search the log.
        foreign = path not in _FILES and self.headers["Sec-Fetch-Site"] not in (None, "same-origin", "none")
        try:
            if host not in ("127.0.0.1", "localhost", "[::1]") or foreign:
                self._json({"error": "the dashboard answers only its own page, on loopback"}, 403)
            elif path in _FILES:
                name, kind = _FILES[path]
                self._send(files("headrace_cli.dashboard").joinpath("page", name).read_bytes(), kind, 200)
            elif path == "/api/overview" and asked.get("range", "1h") in RANGES:
                self._json(self._views.overview(asked.get("range", "1h")))
            elif path == "/api/episodes":
                self._json(self._views.recent_episodes())
            elif path == "/api/episode" and asked.get("id"):
                self._json(self._views.episode(asked["id"], asked.get("recent") == "true"))
            else:
                self._json({"error": "there is no such page"}, 404)
        except (HeadraceError, KafkaException) as error:
            self._json({"error": str(error)}, 503)

    def _json(self, value: object, status: int = 200) -> None:
        self._send(msgspec.json.encode(value), "application/json", status)

    def _send(self, body: bytes, kind: str, status: int) -> None:
        with suppress(ConnectionError):
            self.send_response(status)
            for key, value in (_HEADERS | {"Content-Type": f"{kind}; charset=utf-8"}).items():
                self.send_header(key, value)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        logger.debug(format, *args)


@contextmanager
def serving(cluster: Cluster, topics: Topics, port: int) -> Iterator[str]:
    """Gives the address. Kafka is read only when a page asks."""
    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), partial(_Handler, Views(cluster, topics)))
    except OSError as error:
        raise HeadraceError(f"cannot listen on port {port}: {error}; give another with --port") from error
    with server:
        threading.Thread(target=server.serve_forever, args=[0.05], name="headrace-dashboard", daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
