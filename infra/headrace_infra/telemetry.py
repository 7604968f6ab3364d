"""OpenTelemetry spans, their context in Kafka headers, and metrics."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, Literal

from confluent_kafka import Message
from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanContext, SpanKind, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

logger = logging.getLogger(__name__)

MAX_LINKS = 128
_EXIT_SECONDS = 2.0
_PROPAGATOR = TraceContextTextMapPropagator()
_failed = threading.Event()
_closers: list[tuple[threading.Event, threading.Thread]] = []


@contextmanager
def span(
    name: str,
    attributes: dict[str, Any],
    links: Iterable[SpanContext] = (),
    kind: SpanKind = SpanKind.INTERNAL,
    parent: Context | None = None,
    back: SpanContext = trace.INVALID_SPAN_CONTEXT,
) -> Iterator[Span]:
    """The block runs even if tracing fails: samplers and span processors are the host's code.

    `links` are what the work came from, and `back` is the link that closes the loop. One to a span that was not
    sampled would lead nowhere.
    """
    valid = [Link(back, {"headrace.back": True})] if back.trace_flags.sampled else []
    valid += [Link(context) for context in links if context.trace_flags.sampled][: MAX_LINKS - len(valid)]
    started: Span = trace.INVALID_SPAN
    with _tolerating_failure():
        started = _tracer().start_span(name, parent, kind, attributes=attributes, links=valid)
    try:
        with trace.use_span(started):
            yield started
    except Exception as error:
        started.set_attribute("error.type", type(error).__qualname__)
        raise
    finally:
        with _tolerating_failure():
            started.end()


@contextmanager
def _tolerating_failure() -> Iterator[None]:
    try:
        yield
    except Exception:
        if not _failed.is_set():
            _failed.set()
            logger.exception("tracing failed, and work goes on without the span; later failures are not logged")


def kafka_span(
    operation: str,
    direction: Literal["send", "process"],
    topic: str,
    attributes: dict[str, Any],
    links: Iterable[SpanContext] = (),
    back: SpanContext = trace.INVALID_SPAN_CONTEXT,
) -> AbstractContextManager[Span]:
    """A span named and labelled as the messaging conventions ask."""
    messaging = {
        "messaging.system": "kafka",
        "messaging.operation.name": operation,
        "messaging.operation.type": direction,
        "messaging.destination.name": topic,
        "messaging.client.id": "headrace",
    }
    kind = SpanKind.PRODUCER if direction == "send" else SpanKind.CONSUMER
    return span(f"{operation} {topic}", messaging | attributes, links, kind, back=back)


def server_span(name: str, attributes: dict[str, Any], headers: Mapping[str, str]) -> AbstractContextManager[Span]:
    """Continues the trace that a request's headers name."""
    return span(name, attributes, kind=SpanKind.SERVER, parent=_PROPAGATOR.extract(headers))


def current_context() -> SpanContext:
    return trace.get_current_span().get_span_context()


def current_headers() -> dict[str, Any]:
    headers: dict[str, Any] = {}
    _PROPAGATOR.inject(headers)
    return headers


def trace_of(message: Message) -> str:
    """Its `traceparent` header, in a form that can be stored; empty if that span was not sampled."""
    value = dict(message.headers() or ()).get("traceparent")
    sampled = isinstance(value, bytes) and value[54:55] in b"13579bdf"
    return value[:100].decode("ascii", "replace") if isinstance(value, bytes) and sampled else ""


def context_from(traceparent: str) -> SpanContext:
    return trace.get_current_span(_PROPAGATOR.extract({"traceparent": traceparent}, Context())).get_span_context()


def context_of(message: Message) -> SpanContext:
    return context_from(found) if (found := trace_of(message)) else trace.INVALID_SPAN_CONTEXT


@cache
def meter(prometheus: bool) -> metrics.Meter | None:
    """Exports over OTLP if the standard variables name an endpoint, and if asked to Prometheus's registry."""
    readers: list[Any] = []
    if _exporting("METRICS"):
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

        readers.append(PeriodicExportingMetricReader(OTLPMetricExporter()))
    if prometheus:
        from opentelemetry.exporter.prometheus import PrometheusMetricReader

        readers.append(PrometheusMetricReader())
    if not readers:
        return None
    from opentelemetry.sdk.metrics import MeterProvider

    provider = MeterProvider(readers, _resource(), shutdown_on_exit=False)
    _close_at_exit(provider.shutdown)
    return provider.get_meter("headrace")


def finish() -> None:
    """Export the last spans and metrics of Headrace's own providers, waiting only briefly for the collector."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for exiting, _ in _closers:
        exiting.set()
    while _closers:
        _closers.pop()[1].join(max(0.0, deadline - time.monotonic()))


def _tracer() -> trace.Tracer:
    """The host application's provider if it has set one; Headrace never sets the global one."""
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):
        provider = _own_provider() or provider
    return _tracer_of(provider)


@cache
def _tracer_of(provider: TracerProvider) -> trace.Tracer:
    return provider.get_tracer("headrace")


@cache
def _own_provider() -> TracerProvider | None:
    """Exports over OTLP if the standard variables name an endpoint."""
    if not _exporting("TRACES"):
        return None
    # The SDK is slow to import, and most processes never need it.
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk import trace as sdk
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    from headrace_infra.sampling import ChainSampler

    sampler = None if os.environ.get("OTEL_TRACES_SAMPLER") else ChainSampler()
    provider = sdk.TracerProvider(sampler, resource=_resource(), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _close_at_exit(provider.shutdown)
    return provider


def _exporting(signal: str) -> bool:
    if not _otlp_variable(signal, "ENDPOINT") or os.environ.get(f"OTEL_{signal}_EXPORTER") == "none":
        return False
    if _otlp_variable(signal, "PROTOCOL") not in ("", "http/protobuf"):
        logger.error("no %s are exported: the OTLP protocol must be http/protobuf (usually port 4318)", signal.lower())
        return False
    return True


def _resource() -> Any:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    return Resource.create({"service.name": "headrace"}).merge(OTELResourceDetector().detect())


def _close_at_exit(shutdown: Callable[[], None]) -> None:
    # The SDK's own exit hook waits 30 s for a dead collector. The thread is started now, since
    # none can be while the interpreter exits.
    exiting = threading.Event()

    def shut_down() -> None:
        exiting.wait()
        shutdown()

    closer = threading.Thread(target=shut_down, daemon=True)
    closer.start()
    _closers.append((exiting, closer))


def _otlp_variable(signal: str, name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


# Exit hooks run last to first, so the spans of those that importers register are still exported.
atexit.register(finish)
# A fork does not copy the thread that `finish` waits for.
os.register_at_fork(after_in_child=_own_provider.cache_clear)
