import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Link

from headrace_infra import sampling, telemetry
from tests.support.scripts import run_script

TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def exporting_to(port, **variables):
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "no_proxy": "127.0.0.1"}
    return os.environ | endpoint | variables


def test_spans_go_to_the_hosts_provider_and_their_context_travels_in_headers(stand_in):
    stand_in.publish(headers={"traceparent": f"00-{TRACE}-{SPAN}-01"})
    source = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
        provider = TracerProvider()
        exporter = ConsoleSpanExporter(formatter=lambda span: span.to_json(None) + "\\n")
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        with connect() as agent:
            record(agent, [1])
        assert trace.get_tracer_provider() is provider
    """
    spans = {span["name"]: span for span in map(json.loads, run_script(stand_in, source).stdout.splitlines())}
    applied, sent = spans[f"apply {stand_in.topics.rollout}"], spans[f"send {stand_in.topics.transitions}"]
    assert (applied["kind"], sent["kind"]) == ("SpanKind.CONSUMER", "SpanKind.PRODUCER")
    assert [link["context"]["span_id"] for link in applied["links"]] == [f"0x{SPAN}"]
    assert applied["attributes"]["headrace.version"] == sent["attributes"]["headrace.steps"] == 1
    [message] = stand_in.messages()
    assert telemetry.context_of(message).span_id == int(sent["context"]["span_id"], 16)


def test_a_busy_process_keeps_few_spans_but_every_one_that_continues_a_chain(monkeypatch):
    monkeypatch.setattr(sampling.time, "monotonic", lambda: now)
    tracer, now = TracerProvider(sampling.ChainSampler()).get_tracer("test"), 0.0
    applied = tracer.start_span("apply t").get_span_context()

    def kept(name, *links):
        return sum(tracer.start_span(name, links=links).is_recording() for _ in range(50))

    back = Link(applied, {"headrace.back": True})
    assert (kept("send t", back), kept("ingest t", Link(applied)), kept("publish t")) == (20, 50, 50)
    now = 3.0
    assert kept("send t", back) == 6


def test_a_failing_sampler_stops_neither_swaps_nor_steps(stand_in):
    stand_in.publish()
    source = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, sampling
        class Failing(sampling.StaticSampler):
            def should_sample(self, *arguments, **options):
                raise RuntimeError("injected")
        trace.set_tracer_provider(TracerProvider(Failing(sampling.Decision.DROP)))
        record(connect(), [1])
    """
    assert run_script(stand_in, source).stderr.count("tracing failed") == 1
    assert len(stand_in.steps()) == 1


def test_the_standard_variables_export_spans_up_to_the_last_at_exit(stand_in):
    stand_in.publish()
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            received.extend(
                span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans
            )
            self.send_response(200)
            self.end_headers()

    source = """
        import multiprocessing
        from opentelemetry import trace
        agent = connect()
        worker = multiprocessing.get_context("fork").Process(target=record, args=[agent, [1]])
        worker.start()
        worker.join()
        record(agent, [2])
        assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.02], daemon=True).start()
        run_script(stand_in, source, env=exporting_to(collector.server_port))
        collector.shutdown()
    sent = {int.from_bytes(span.span_id) for span in received if span.name.startswith("send")}
    assert sent == {telemetry.context_of(message).span_id for message in stand_in.messages()}
    assert len(sent) == 2


def test_a_collector_that_never_answers_does_not_hold_up_the_exit(stand_in):
    """The exporter would wait for an hour, so only Headrace's own bound lets the program end."""
    stand_in.publish()
    source = """
        from opentelemetry.sdk.trace import TracerProvider
        shutdown = TracerProvider.shutdown
        TracerProvider.shutdown = lambda self: (shutdown(self), print("waited"))
        record(connect(), [1])
    """
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = exporting_to(silent.getsockname()[1], OTEL_EXPORTER_OTLP_TIMEOUT="3600")
        assert run_script(stand_in, source, env=variables).stdout == ""
        silent.settimeout(30)
        with silent.accept()[0] as connection:
            assert connection.recv(15) == b"POST /v1/traces"
    assert len(stand_in.steps()) == 1
