import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@contextmanager
def receiver():
    """An OTLP receiver on loopback. Gives its address, the spans that it has got by id, and the metrics."""
    spans, metrics = {}, []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path.endswith("metrics"):
                for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                    metrics.extend(metric for scope in resource.scope_metrics for metric in scope.metrics)
            else:
                for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                    spans.update({span.span_id: span for scope in resource.scope_spans for span in scope.spans})
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", spans, metrics
        finally:
            server.shutdown()
