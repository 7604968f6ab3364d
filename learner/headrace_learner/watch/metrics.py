"""The learner's metrics. They are read off its last status when a collector asks, and cost nothing in between."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from opentelemetry.metrics import CallbackOptions, Observation
from prometheus_client import generate_latest

from headrace_infra import telemetry
from headrace_infra.probes import serve_probes
from headrace_learner.settings import Settings
from headrace_learner.watch.health import CONDITIONS
from headrace_schemas.records import Status, now_micros


class Metric(NamedTuple):
    name: str
    description: str
    read: Callable[[Status], float | Mapping[str, float | None] | None]
    label: str = ""
    """Its values are a fixed few, or the terms of the reward function. None names an agent or a version."""
    counter: bool = False


def _age(micros: int | None) -> float | None:
    return (now_micros() - micros) / 1e6 if micros else None


METRICS = [
    Metric("return", "Mean raw return of the last 20 episodes", lambda s: s.mean_return),
    Metric("loss", "Mean loss of the last round", lambda s: s.loss),
    Metric("exploration", "The exploration level, ε", lambda s: s.epsilon),
    Metric("q_value", "Of the best action at recent observations", lambda s: s.q_values, "statistic"),
    Metric("reward.term", "Recent mean of each scaled term of the reward function", lambda s: s.reward_terms, "term"),
    Metric("lag.messages", "Messages in Kafka that are not stored yet", lambda s: s.lag),
    Metric("data.age.seconds", "Since the newest stored step reached Kafka", lambda s: _age(s.data_at)),
    Metric(
        "policy.age.seconds",
        "Since the live version went live, and since the latest was made",
        lambda s: {"live": _age(s.live_since), "latest": _age(s.latest_at)},
        "role",
    ),
    Metric("version", "Version numbers", lambda s: {"live": s.live_version, "latest": s.latest_version}, "role"),
    Metric("canary.share", "The share of episodes that a candidate serves", lambda s: s.canary.get("share", 0)),
    Metric("checkpoint.age.seconds", "Since the newest complete checkpoint", lambda s: _age(s.checkpoint_at)),
    Metric("heartbeat.age.seconds", "Since the training thread last reported", lambda s: _age(s.created_at)),
    Metric(
        "agents",
        "Agents that are reporting, and those of them that are stale or failing",
        lambda s: {state: s.agents.get(state, 0) for state in ("reporting", "stale", "failing")},
        "state",
    ),
    Metric("memory.bytes", "Resident memory of the learner", lambda s: s.rss_bytes),
    Metric("cpu.percent", "Of one core", lambda s: s.cpu_percent),
    Metric("gpu.memory.bytes", "What torch holds on the GPU", lambda s: s.gpu_bytes or 0),
    Metric("condition", "1 while it holds", lambda s: {name: name in s.conditions for name in CONDITIONS}, "condition"),
    Metric("steps", "Steps stored", lambda s: s.stored, counter=True),
    Metric("episodes", "Episodes stored", lambda s: s.episodes, counter=True),
    Metric("updates", "Gradient updates", lambda s: s.updates, counter=True),
    Metric("rejected", "Steps rejected", lambda s: s.rejected, counter=True),
    Metric("excluded", "Steps left out by `headrace forget`", lambda s: s.excluded, counter=True),
    Metric(
        "rewards",
        "Rewards that joiners have taken in, and those that were late or unmatched",
        lambda s: {kind: s.joined.get(kind, 0) for kind in ("rewards", "late", "unmatched")},
        "kind",
        True,
    ),
    Metric("environment.failures", "Reported by agents", lambda s: s.agents.get("environment_failures"), counter=True),
    Metric("phase.seconds", "The training thread's time", lambda s: s.phases, "phase", True),
]


def export_metrics(settings: Settings, last: Callable[[], Status | None]) -> None:
    host, port = settings.metrics.prometheus_host, settings.metrics.prometheus_port
    if port:
        serve_probes("metrics.prometheus_port", (host, port), settings.metrics.stuck_seconds, generate_latest)
    meter = telemetry.meter(prometheus=bool(port))

    def observe(metric: Metric, _: CallbackOptions) -> Iterable[Observation]:
        values = metric.read(status) if (status := last()) else None
        for label, value in values.items() if isinstance(values, Mapping) else [("", values)]:
            if value is not None:
                yield Observation(float(value), {"loop": settings.name} | ({metric.label: label} if label else {}))

    if meter is None:
        return
    for metric in METRICS:
        name, callbacks = f"headrace.{metric.name}", [partial(observe, metric)]
        if metric.counter:
            meter.create_observable_counter(name, callbacks, description=metric.description)
        else:
            meter.create_observable_gauge(name, callbacks, description=metric.description)
