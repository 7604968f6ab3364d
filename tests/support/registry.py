"""The part of the schema registry's REST API that Confluent's client uses, on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

USER_INFO = "me:s3cr3t"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry, size = self.server, int(self.headers["Content-Length"] or 0)
        body, path = json.loads(self.rfile.read(size) or "{}"), unquote(urlsplit(self.path).path).split("/")[1:]
        if registry.down:
            return
        if self.headers["Authorization"] != f"Basic {base64.b64encode(USER_INFO.encode()).decode()}":
            status, answer = 401, {"error_code": 401, "message": "Unauthorized"}
        elif answer := registry.answer(path, body.get("schema")):
            status = 200
        else:
            known = path[0] in ("schemas", "subjects")
            status, answer = 404, {"error_code": 40403 if known else 404, "message": "Not found"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


class StandInRegistry(ThreadingHTTPServer):
    """While `down`, it drops each connection. It checks no schema, as a hostile producer's registry would not."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://{USER_INFO}@127.0.0.1:{self.server_port}"
        self.down, self.schemas, self.subjects = False, [], {}
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, schema):
        with self._lock:
            match path:
                case ["schemas", "ids", number] if 0 < int(number) <= len(self.schemas):
                    return {"schema": self.schemas[int(number) - 1]}
                case ["subjects", subject] if schema in self.subjects.get(subject, ()):
                    return {"subject": subject, "version": 1, "id": self.schemas.index(schema) + 1, "schema": schema}
                case ["subjects", subject, "versions"] if schema:
                    self.subjects.setdefault(subject, set()).add(schema)
                    self.schemas += [schema] * (schema not in self.schemas)
                    return {"id": self.schemas.index(schema) + 1}
        return None
