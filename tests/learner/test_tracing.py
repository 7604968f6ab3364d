import sys

from tests.support.otlp import receiver
from tests.support.waiting import wait_until

SERVICE = """
import sys, time
from headrace_agents import Agent
with Agent(*sys.argv[1:]) as agent:
    for user in range(10**6):
        for _ in range(2):
            agent.reward(agent.decide([0, 0, 0, 1], episode_id=user).id, 1)
        agent.end(user)
        time.sleep(0.005)
"""


def test_links_lead_from_an_applied_version_through_the_joiner_to_a_send_and_on_to_the_version_before(
    loop, monkeypatch
):
    with receiver() as (address, spans, metrics):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", address)
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "200")
        shaping = {"function": "tests.support.plugins:doubled", "scales": {"again": 3}, "window_seconds": 0.3}
        loop.configure(rewards=shaping, training={"min_steps": 10}, rollout={"interval_seconds": 0.1})
        loop.start()
        loop.spawn("service", [sys.executable, "-c", SERVICE, loop.topics.name, loop.cluster.bootstrap_servers])
        topics = loop.topics
        applied, joined = f"apply {topics.rollout}", f"join {topics.decisions}"
        published = [f"rollout {topics.rollout}", f"publish {topics.policies}", "round"]
        chain = [
            applied,
            *published,
            f"ingest {topics.transitions}",
            joined,
            joined,
            f"send {topics.decisions}",
            applied,
        ]

        def follow():
            """The first join stitches, and the second closes a window."""
            reached, path = [span for span in list(spans.values()) if span.name == chain[0]], []
            for name in chain[1:]:
                linked = {link.span_id: spans.get(link.span_id) for span in reached for link in span.links}
                if not (reached := [span for span in linked.values() if span and span.name == name]):
                    return path
                path.append(reached[0])
            return path

        wait_until(lambda: len(follow()) == len(chain) - 1, lambda: f"a link to {chain[len(follow()) + 1]}")
        loop.stop()

    for span in (span for span in follow() if span.name != "round"):
        attributes = {pair.key: pair.value.string_value for pair in span.attributes}
        assert span.name == f"{attributes['messaging.operation.name']} {attributes['messaging.destination.name']}"
        kind = {"send": span.SPAN_KIND_PRODUCER, "process": span.SPAN_KIND_CONSUMER}
        assert (attributes["messaging.system"], span.kind) == ("kafka", kind[attributes["messaging.operation.type"]])
    [*_, points] = (metric.gauge.data_points for metric in metrics if metric.name == "headrace.reward.term")
    terms = {
        pair.value.string_value: point.as_double for point in points for pair in point.attributes if pair.key == "term"
    }
    assert terms == {"raw": 1, "again": 3}
