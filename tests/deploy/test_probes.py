"""Liveness fails for a process that hangs, and for no other."""

import shutil
import socket
import sys
import time

import pytest

from headrace_infra.broker.server import free_port
from headrace_learner.checkpoints.recovery import store_path
from tests.support.containers import get, status_of
from tests.support.loop import HEADRACE, Loop
from tests.support.waiting import wait_until

STUCK_SECONDS = 5
HANGING_REWARD = """
import time
from pathlib import Path

def shape(steps):
    while Path(__file__).with_name("hang").exists():
        time.sleep(0.05)
    return {"raw": steps.reward}
"""
WITH_SLOW_CHECKPOINTS = """
import time
from headrace_cli.main import main
from headrace_learner.checkpoints import contents

def read_slowly(*arguments, read=contents.read_blocks):
    for block in read(*arguments):
        time.sleep(0.5)
        yield block

contents.read_blocks = read_slowly
main()
"""


def stays_alive(urls, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        assert [status_of(f"{url}/health") for url in urls] == [200] * len(urls)
        time.sleep(0.2)


def probed_learner(loop):
    port = free_port()
    loop.configure(metrics={"prometheus_port": port, "stuck_seconds": STUCK_SECONDS})
    loop.configure(training={"min_steps": 10})
    return f"http://127.0.0.1:{port}"


def test_a_learner_fails_liveness_while_its_training_thread_hangs(loop):
    url = probed_learner(loop)
    (loop.folder / "hanging.py").write_text(HANGING_REWARD)
    loop.configure(rewards={"function": "hanging:shape"})
    loop.start()
    assert [status_of(f"{url}/{path}") for path in ("health", "ready", "metrics", "other")] == [200, 200, 200, 404]
    (loop.folder / "hang").touch()
    loop.send(50)
    wait_until(lambda: status_of(f"{url}/health") == 503, "liveness to fail")
    assert get(f"{url}/health").text.startswith("no progress for ")
    assert [status_of(f"{url}/{path}") for path in ("ready", "metrics")] == [503, 200]
    (loop.folder / "hang").unlink()
    wait_until(lambda: status_of(f"{url}/health") == 200, "liveness to pass again")


@pytest.mark.long
def test_a_learner_that_is_filling_its_store_is_alive_and_not_ready(loop):
    url = probed_learner(loop)
    loop.start()
    agent = loop.agent()
    for stored in range(1, 41):  # A block each.
        agent.episode([0, 0, 0, 0]).record(0, [0, 0, 0, 0], 1, terminated=True)
        agent.flush()
        loop.until(lambda status, stored=stored: status.stored == stored, "a step")
    loop.stop()
    shutil.rmtree(store_path(loop.settings))
    learner = loop.spawn("slow", [sys.executable, "-c", WITH_SLOW_CHECKPOINTS, "learn", loop.config])
    wait_until(lambda: "filling the store" in learner.last_lines(), "the refill")
    stays_alive([url], 2 * STUCK_SECONDS)
    assert get(f"{url}/ready").text == "starting\n"
    wait_until(lambda: status_of(f"{url}/ready") == 200, "readiness")


@pytest.mark.long
def test_nothing_fails_liveness_in_a_kafka_outage(own_broker, tmp_path):
    """The limit is half of the default, and the outage outlasts it and every timeout in the clients."""
    with Loop(tmp_path, own_broker.bootstrap_servers) as loop:
        ports = {role: free_port() for role in ("learn", "join", "agent")}
        loop.configure(spaces={"env": "CartPole-v1"}, rewards={"window_seconds": 1}, training={"replay_ratio": 20})
        loop.configure(metrics={"prometheus_port": ports["learn"], "stuck_seconds": 60})
        children = [loop.spawn("learn", [*HEADRACE, "learn", loop.config, "--no-join"])]
        loop.until(lambda status: status.live_version, "a version")
        for role in ("join", "agent"):
            children.append(loop.spawn(role, [*HEADRACE, role, loop.config, "--probe-port", ports[role]]))
        urls = [f"http://127.0.0.1:{port}" for port in ports.values()]
        wait_until(lambda: all(status_of(f"{url}/ready") == 200 for url in urls), "readiness")
        own_broker.child.stop(0)
        stays_alive(urls, 150)
        assert all(child.running for child in children)


def test_a_port_that_is_taken_is_named(loop):
    loop.configure(spaces={"env": "CartPole-v1"})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = loop.refusal("agent", "--probe-port", port)
    assert said.startswith(f"error: --probe-port: cannot listen on 127.0.0.1 port {port}")
