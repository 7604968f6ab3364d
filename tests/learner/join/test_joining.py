"""Real joiners, on a real broker."""

import shutil
import time

import numpy as np
import psutil
import pytest

from headrace_agents import HeadraceError
from headrace_learner.join.progress import Progress
from headrace_schemas.plain import episode_number
from tests.long.joiners import check_ledger, transitions_of
from tests.support.loop import SPACES, Loop
from tests.support.waiting import wait_until


def seen(number):
    return [number, 0, 0, 0]


def rewards_of(steps):
    return sorted(zip(steps["observation"][:, 0].tolist(), steps["reward"].tolist(), strict=True))


def test_rewards_out_of_order(loop):
    """The window outlasts the restart. The last reward is late because it comes after the window is made short."""
    loop.configure(rewards={"window_seconds": 600})
    loop.start()
    service, billing = loop.agent(), loop.agent(agent_id="billing", policy=False)
    for number in (1, 2, 4):
        service.decide(seen(number), id=number)
    service.flush()
    billing.reward(1, 10, reward_id="a")
    billing.reward(3, 30, reward_id="a")
    billing.flush()
    service.decide(seen(3), id=3)
    service.flush()
    loop.until(lambda status: (status.joined.get("open"), status.joined.get("rewards")) == (4, 2), "four open windows")

    loop.kill()
    billing.reward(2, 20, reward_id="a")
    billing.reward("1", 10, reward_id="a")
    billing.flush()
    loop.start()
    loop.until(lambda status: status.joined.get("duplicates") == 1 and status.joined["rewards"] == 3, "the backlog")
    loop.configure(rewards={"window_seconds": 0.5})
    loop.until(lambda status: status.stored == 4, "the windows to close")
    billing.reward(4, 40, reward_id="a")
    loop.until(lambda status: status.joined["late"] == 1, "the late reward")

    steps = loop.stored_steps()
    assert rewards_of(steps) == [(1, 10), (2, 20), (3, 30), (4, 0)]
    assert steps["terminated"].all()
    [late] = (report := loop.run("rewards"))["unjoined"]
    assert (late["kind"], late["decision"], late["reward"], late["sender"]) == ("late", "4", 40, "billing")
    assert (report["transitions"], loop.run("status")["joined"]["late"]) == (4, 1)
    loop.stop()


def test_several_rewards_for_one_decision(loop):
    """All is a backlog by the time a joiner runs, and `learn --until-idle` needs no other command."""
    loop.configure(rewards={"window_seconds": 1, "default": -5}, training={"min_steps": 1, "replay_ratio": 1})
    loop.here("learn", "--until-idle", "--no-join")
    agent = loop.agent()
    first, second = agent.decide(seen(1)), agent.decide(seen(2))
    for reward_id, reward in [("a", 1), ("b", 2), ("b", 2)]:
        agent.reward(first.id, reward, reward_id=reward_id)
    agent.applied(second.id, 1 - second.action)
    agent.flush()
    status = wait_until(lambda: (status := loop.learn())["stored"] and status, "the windows to close")

    steps = np.sort(loop.stored_steps(), order="event_time")
    assert rewards_of(steps) == [(1, 3), (2, -5)]
    assert steps["action"].tolist() == [first.action, second.action]
    assert steps["applied"].tolist() == [first.action, 1 - second.action]
    assert steps["probability"].tolist() == pytest.approx([first.probability, second.probability])
    assert (status["joined"]["defaulted"], status["updates"]) == (1, 2)
    loop.here("reproduce", "--version", status["live_version"], "--output", loop.folder / "rebuilt.onnx")


def test_replicas_share_episodes_and_late_rewards_raise_an_alert(loop):
    loop.configure(rewards={"window_seconds": 1, "quiet_seconds": 2})
    loop.start()
    replicas = [loop.agent(), loop.agent()]
    for step in range(3):
        for user in range(20):
            decision = replicas[(step + user) % 2].decide(seen(10 * user + step), id=f"{user}/{step}", episode_id=user)
            replicas[0].reward(decision.id, step)
    for user in range(10):
        replicas[1].end(user)
    loop.until(lambda status: status.stored == 60, "every step")

    steps = loop.stored_steps()
    for user in range(20):
        mine = steps[steps["episode"] == episode_number(str(user))]
        assert mine["index"].tolist() == mine["reward"].tolist() == [0, 1, 2]
        assert (mine["next_observation"][:, 0] - 10 * user).tolist() == [1, 2, 2]
        assert (mine["terminated"].tolist(), mine["truncated"].tolist()) == ([0, 0, user < 10], [0, 0, user >= 10])
    for user in range(20):
        replicas[0].reward(f"{user}/0", 1)
    [alert] = loop.until(lambda status: status.joined["late"] == 20 and status.alerts, "the alert").alerts
    assert "about 25% of recent rewards came after the window of 1 s" in alert
    assert "would have caught them" in alert


def test_a_joiner_whose_disk_and_group_offsets_are_gone_repeats_nothing(loop):
    loop.configure(rewards={"window_seconds": 600})
    loop.here("learn", "--until-idle", "--no-join")
    agent = loop.agent()
    agent.reward(agent.decide(seen(1), id=1).id, 1)
    agent.flush()
    loop.configure(spaces=SPACES | {"observation": {"type": "box", "shape": [9]}})  # An edit that no learner takes.
    assert loop.here("join", "--until-idle")["open"] == 1
    loop.configure(spaces=SPACES)
    loop.configure(rewards={"window_seconds": 0.2})
    wait_until(lambda: loop.here("join", "--until-idle")["transitions"], "the window to close")

    shutil.rmtree(loop.settings.loop_dir / "joiner-0" / "cache")
    admin, group = loop.cluster.admin(), f"{loop.topics.name}.joiner"
    wait_until(lambda: not admin.delete_consumer_groups([group])[group].exception(30), "the group to be empty")
    agent.decide(seen(1), id=1)
    agent.decide(seen(2), id=2)
    agent.flush()
    wait_until(lambda: loop.here("join", "--until-idle")["transitions"] > 1, "the second window to close")
    assert rewards_of(transitions_of(loop)) == [(1, 1), (2, 0)]


def test_a_damaged_cache_is_rebuilt_and_a_learners_joiner_that_dies_is_replaced(loop):
    loop.configure(rewards={"window_seconds": 0.2})
    loop.learn()
    (loop.settings.loop_dir / "joiner-0" / "cache" / "CURRENT").write_text("rubbish")
    learner = psutil.Process(loop.start().process.pid)
    agent = loop.agent()
    agent.decide(seen(1))
    loop.until(lambda status: status.stored == 1, "the first step")

    [joiner] = learner.children()
    joiner.kill()
    agent.decide(seen(2))
    assert "the joiner exited" in loop.until(lambda status: status.stored == 2, "the second step").alerts[0]
    [joiner] = learner.children()
    loop.stop()
    assert not joiner.is_running()


def test_a_reward_sent_in_time_counts_after_kafka_was_away_for_longer_than_the_window(own_broker, tmp_path):
    with Loop(tmp_path, own_broker.bootstrap_servers) as loop:
        loop.configure(rewards={"window_seconds": 4})
        loop.start()
        agent = loop.agent()
        loop.until(lambda _: Progress.read(loop.cluster, loop.topics).shards, "the joiner's first commit")
        decision, closes_at = agent.decide(seen(1)), time.monotonic() + 4
        agent.flush()
        own_broker.child.process.kill()
        agent.reward(decision.id, 7)
        own_broker.stop()
        wait_until(lambda: time.monotonic() > closes_at, "the window to pass")
        own_broker.start()
        loop.until(lambda status: status.stored == 1, "the step")
        assert rewards_of(loop.stored_steps()) == [(1, 7)]


def test_with_two_joiners_killed_at_random_each_decision_becomes_one_transition(loop):
    assert check_ledger(loop, decisions=100_000, kills=4, seed=0)["transitions"] == 100_000


def test_decisions_need_a_window(loop):
    loop.learn()
    agent = loop.agent()
    for call in (
        lambda: agent.decide(seen(1)),
        lambda: agent.reward(1, 1),
        lambda: loop.here("join"),
        lambda: loop.here("rewards"),
    ):
        with pytest.raises(HeadraceError, match=r"rewards\.window_seconds"):
            call()
    loop.configure(rewards={"window_seconds": 5})
    loop.here("learn", "--until-idle", "--no-join")
    wait_until(lambda: agent.serving.decision_exploration, "the rollout that has a window")
    assert agent.decide(seen(1)).version == 1
