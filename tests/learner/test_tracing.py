import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.loop import HEADRACE


@pytest.fixture
def received(monkeypatch):
    """What an OTLP receiver on loopback has got: spans by id, and metrics."""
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
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield spans, metrics
        server.shutdown()


def test_links_lead_from_an_applied_version_back_to_an_agents_send_and_each_reward_term_is_a_metric(received, loop):
    spans, metrics = received
    shaping = {"function": "tests.support.plugins:doubled", "scales": {"again": 3}}
    loop.configure(spaces={"env": "CartPole-v1"}, rewards=shaping)
    loop.start()
    agent = loop.spawn("agent", [*HEADRACE, "agent", loop.config])
    loop.until(lambda status: status.live_version >= 6, "a few versions")
    assert agent.stop() == 0
    loop.stop()

    topics = loop.topics
    reached = [span for span in spans.values() if span.name == f"apply {topics.rollout}"]
    for name in (f"publish {topics.policies}", "round", f"ingest {topics.transitions}", f"send {topics.transitions}"):
        linked = [spans.get(link.span_id) for span in reached for link in span.links]
        reached = [span for span in linked if span and span.name == name]
        assert reached, f"no link leads to {name}"

    points = [
        point for metric in metrics if metric.name == "headrace.reward.term" for point in metric.gauge.data_points
    ]
    terms = {
        pair.value.string_value: point.as_double for point in points for pair in point.attributes if pair.key == "term"
    }
    assert terms == {"raw": 1, "again": 3}
