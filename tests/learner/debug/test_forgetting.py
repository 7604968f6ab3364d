"""Repairs where something else has gone wrong too."""

import shutil

import numpy as np
import pytest

from headrace_agents import HeadraceError
from tests.support.loop import expire
from tests.support.waiting import wait_until


@pytest.fixture
def send(loop):
    """Each call stores 100 steps of that agent, and leaves one more version. Only `bad` has negative rewards."""
    loop.configure(training={"min_steps": 50}, algorithm={"hidden": [16]}, rollout={"interval_seconds": 1000})
    loop.learn()

    def steps_of(name):
        agent, rewards = loop.agent(agent_id=name), np.full(100, -1 if name == "bad" else 1)
        agent.episode([0] * 4).record_many([0] * 100, np.ones((100, 4)), rewards, True)
        agent.close()
        return loop.learn()

    return steps_of


def counts(status):
    return status["stored"], status["excluded"]


def test_an_exclusion_outlasts_its_topic_and_the_learners_disk_and_no_rollback_finds_its_way_back(loop, send):
    loop.configure(checkpoints={"mirrors": [str(loop.folder / "mirror")]})
    assert [send(name)["live_version"] for name in ("good", "bad", "good")] == [2, 3, 4]
    assert loop.here("forget", "--agent", "bad", "--yes")["fleet_goes_to_version"] == 2
    assert counts(loop.learn()) == (200, 100)
    assert [loop.here("policies rollback")["live_version"] for _ in range(2)] == [2, 1]

    admin = loop.cluster.admin()
    admin.delete_topics([loop.topics.control])[loop.topics.control].result(30)
    wait_until(lambda: loop.topics.control not in admin.list_topics(timeout=10).topics, "the topic to go")
    shutil.rmtree(loop.settings.data_dir)
    status = loop.learn()
    assert (counts(status), "Exclusions are kept" in status["alerts"][0]) == ((200, 100), True)
    loop.here("policies pause")
    assert counts(send("bad")) == (200, 200)


def test_once_its_steps_have_expired_an_exclusion_can_be_lifted_but_not_undone(loop, send):
    loop.configure(checkpoints={"keep_last": 1, "keep_hourly": 0, "keep_daily": 0, "keep_weekly": 0})
    send("bad")
    loop.here("forget", "--agent", "bad", "--yes")
    before = send("good")
    expire(loop, loop.topics.transitions)
    with pytest.raises(HeadraceError, match="cannot be undone"):
        loop.here("forget", "--undo", 1, "--yes")
    loop.here("forget", "--lift", 1, "--yes")
    after = send("bad")
    assert (counts(before), counts(after), after["updates"]) == ((100, 100), (200, 100), 50)
    assert [row["forgotten"] for row in loop.here("replay", "--limit", 1)["rows"]] == [False]
    assert "reaches back past what the topic holds" in loop.here("forget", "--agent", "bad")["warnings"][-1]


def test_a_repair_that_leaves_nothing_to_train_on_publishes_no_untrained_version(loop, send):
    send("good")
    shutil.rmtree(loop.settings.loop_dir / "checkpoints")
    expire(loop, loop.topics.transitions)
    latest = send("bad")["latest_version"]
    assert "will be lost to training" in str(loop.here("forget", "--agent", "bad", "--yes")["warnings"])
    status = loop.learn()
    assert (status["live_version"], status["updates"], status["latest_version"]) == (2, 0, latest)


def test_a_bad_reward_is_forgotten_with_the_decision_of_the_window_before(loop):
    loop.configure(rewards={"window_seconds": 600})
    loop.here("learn", "--until-idle", "--no-join")
    times = [loop.here("forget", "--since", "2027-01-04T10:00Z", *more)["since"] for more in ([], ["--agent", "a"])]
    assert times == ["2027-01-04T09:50:00+00:00", "2027-01-04T10:00:00+00:00"]
