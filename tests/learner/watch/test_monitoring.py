"""Real Prometheus, and the status and logs of a real learner."""

import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from headrace_infra.broker.server import free_port
from headrace_learner.watch.fleet import FleetWatch
from headrace_learner.watch.health import CONDITIONS
from headrace_schemas.records import AgentReport, encode
from tests.support.doors import Doors
from tests.support.loop import HEADRACE, headrace
from tests.support.programs import program
from tests.support.waiting import wait_until

MONITORING = Path(__file__).parents[3] / "infra" / "monitoring"


@pytest.mark.parametrize("arguments", [["test", "rules", "alerts.test.yml"], ["check", "config", "prometheus.yml"]])
def test_promtool_passes(arguments):
    result = subprocess.run([program("promtool"), *arguments], cwd=MONITORING, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_condition_has_a_rule_and_every_rule_a_test():
    rules, tests = ((MONITORING / name).read_text() for name in ("alerts.yml", "alerts.test.yml"))
    assert re.findall(r'condition="(\w+)"', rules) == list(CONDITIONS)
    assert set(re.findall(r"alert: (\w+)", rules)) == set(re.findall(r"alertname: (\w+)", tests))


def test_prometheus_scrapes_a_run_and_has_all_that_the_rules_and_the_grafana_dashboard_ask_for(loop):
    prometheus, learner, port = program("prometheus"), free_port(), free_port()
    loop.configure(metrics={"prometheus_port": learner}, rewards={"function": "tests.support.plugins:doubled"})
    loop.configure(training={"min_steps": 100}, checkpoints={"interval_seconds": 1}, alerts={"no_data_seconds": 3})
    config = (MONITORING / "prometheus.yml").read_text().replace("1:9464", f"1:{learner}").replace("15s", "1s")
    (loop.folder / "prometheus.yml").write_text(
        config.replace("alerts.yml", json.dumps(str(MONITORING / "alerts.yml")))
    )
    options = [f"--config.file={loop.folder}/prometheus.yml", f"--storage.tsdb.path={loop.folder}/tsdb"]
    child = loop.spawn("prometheus", [prometheus, *options, f"--web.listen-address=127.0.0.1:{port}"])
    loop.start()
    Doors(loop, agent_id="a-name-that-is-no-label").until(
        lambda status: status.checkpoint_at and status.q_values, "training"
    )

    def ask(query):
        with suppress(httpx.TransportError, json.JSONDecodeError):
            answer = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": query}, trust_env=False).json()
            assert answer["status"] == "success", answer
            return answer["data"]["result"]

    panels = json.loads((MONITORING / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries += re.findall(r"expr: (.*) (?:==|>) \d+", (MONITORING / "alerts.yml").read_text())
    assert len(queries) > 35
    for query in (query.replace("$loop", loop.topics.name).replace("$__rate_interval", "1m") for query in queries):
        wait_until(lambda query=query: ask(query), lambda query=query: f"{query}\n{child.last_lines()}")
    # After a slow start, Prometheus may still show the same condition from before the first step.
    loop.until(lambda status: "no_data" in status.conditions, "the steps to end")
    wait_until(lambda: ask('ALERTS{alertname="HeadraceNoData"}'), "a rule to see the condition")
    series = ask('{__name__=~"headrace_.*"}')
    assert len(series) < 70
    assert "a-name" not in json.dumps(series)
    code, status = loop.verdict()
    assert (code, status["conditions"]) == (3, ["no_data"])
    assert status["alerts"][0].startswith("no step has come for 3 s")


def test_the_status_names_agents_that_fail_or_refuse_a_version_and_a_learner_that_is_down(loop):
    loop.configure(spaces={"env": "tests.support.tasks:Broken-v0"})
    loop.start()
    assert loop.verdict()[0] == 0
    loop.spawn("agent", [*HEADRACE, "agent", loop.config])
    loop.produce(loop.topics.agents, [encode(AgentReport("web-7", 1, 1, "version 2 is refused", 0, 0))])
    loop.produce(loop.topics.transitions, [b"garbage"])
    status = loop.until(lambda status: len(status.conditions) == 3, "three conditions")
    assert status.conditions == ("stale_agents", "failing_environments", "rejections")
    assert status.agents["environment_failures"] >= 3
    said = " ".join(headrace("status", loop.config, check=False).stdout.split())
    assert "agent 'web-7' is not on the current rollout: version 2 is refused" in said
    assert "is failing: RuntimeError: the simulator has crashed" in said
    loop.kill()
    assert (
        wait_until(lambda: (now := loop.verdict()[1])["state"] == "silent" and now, "silence")["conditions"][0]
        == "learner_silent"
    )


def test_an_agent_is_stale_once_it_has_missed_a_rollout_for_a_whole_beat(loop):
    fleet = FleetWatch(loop.cluster, loop.topics)
    stale = []
    for now, applied, current in [(0, 1, 5), (10, 5, 9), (11, 8, 9), (20, 8, 12), (30, 12, 12)]:
        fleet.add(AgentReport("a", 1, applied, None, 0, 0), current, now)
        stale.append(len(fleet.stale))
    fleet.close()
    assert stale == [0, 0, 0, 1, 0]


def test_logs_are_json_outside_a_terminal_and_debug_has_every_step_and_the_profile_adds_up(loop, monkeypatch):
    loop.configure(training={"min_steps": 10})
    loop.learn()
    (episode := loop.agent().episode([1, 2, 3, 4])).record(1, [5, 6, 7, 8], 0.5)
    loop.send(200)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    result = headrace("--log-level", "debug", "learn", loop.config, "--until-idle", "--profile", "--json")

    lines = list(map(json.loads, result.stderr.splitlines()))
    assert all({"time", "level", "message", "episode", "trace_id"} <= line.keys() for line in lines)
    assert sum("step" in line for line in lines) == 201
    [line] = (line for line in lines if line["episode"] == str(episode.id))
    assert (
        line["message"] == "step 0: state [1.0, 2.0, 3.0, 4.0], action 1, reward 0.5, next state [5.0, 6.0, 7.0, 8.0]"
    )
    assert re.fullmatch("[0-9a-f]{32}", line["trace_id"])
    assert any("epsilon 0." in line["message"] and "episodes" in line for line in lines)
    profile = {row["phase"]: row for row in json.loads(result.stdout)["profile"]}
    assert sum(row["percent"] for row in profile.values()) == pytest.approx(100, abs=1)
    assert min(profile[phase]["seconds"] for phase in ("update", "sample", "ingest", "release")) > 0

    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    text = headrace("--log-format", "text", "learn", loop.config, "--until-idle").stderr
    assert re.search(r"(?m)^\d{4}-\S+ \S+ INFO learning 'loop-", text)
    assert "next state" not in text
