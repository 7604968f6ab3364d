"""The drills of docs/debugging.md."""

from datetime import UTC, datetime

import numpy as np
import pytest

from headrace_agents import HeadraceError
from headrace_agents.policy import open_session
from tests.support.doors import Doors, history
from tests.support.waiting import wait_until


@pytest.fixture
def quick(loop):
    loop.configure(
        rollout={"interval_seconds": 0.3},
        algorithm={"gamma": 0.5, "n_step": 1, "hidden": [16], "batch_size": 32, "learning_rate": 5e-3},
        training={"min_steps": 200, "replay_ratio": 0.1},
        exploration={"schedule": "constant", "start": 0.1},
    )
    return loop


def accuracy(loop, *arguments):
    seen = np.random.default_rng(1).standard_normal((1000, 4), np.float32)
    [actions] = open_session(loop.exported(*arguments)).run(["action"], {"observation": seen})
    return (actions == (seen[:, 0] > 0)).mean()


def settled(loop, fleet):
    for doors in fleet:
        doors.agent.flush()
    sent = sum(doors.agent.delivery.acknowledged for doors in fleet)
    return loop.until(
        lambda s: s.stored + s.excluded == sent and "allows no more" in s.reason and ";" not in s.reason, "all"
    )


def test_one_agents_rewards_flip_sign(quick):
    loop = quick
    loop.configure(checkpoints={"interval_seconds": 0.5, "keep_last": 100})
    loop.start()
    fleet = first, second, faulty = [Doors(loop, agent_id=f"web-{number}") for number in (1, 2, 3)]

    def play():
        return first.play(5), second.play(5), faulty.play(40)

    first.until(lambda status: status.stored > 4000 and status.mean_return > 1.7, "a good policy", play)
    assert not settled(loop, fleet).alerts
    loop.until(lambda status: status.checkpoint_at and status.checkpoint_at > status.data_at, "a checkpoint")
    since, clean = datetime.now(UTC).isoformat(), loop.status()

    faulty.pay = -1.0
    first.until(lambda status: status.stored > 5 * clean.stored, "the poison to work", play)
    poisoned = settled(loop, fleet)
    code, status = loop.verdict()
    assert (code, status["conditions"]) == (3, ["return_falling"])
    assert accuracy(loop) < 0.5

    worst, *others = loop.here("replay", "--since", since, "--by", "agent")["rows"]
    assert (worst["agent"], worst["mean_reward"] < 0 < others[0]["mean_reward"]) == ("web-3", True)
    selection = "--agent", "web-3", "--since", since
    planned = loop.here("forget", *selection)
    assert (planned["dry_run"], planned["steps"]) == (True, worst["steps"])
    assert planned["retraining"].startswith("from the last checkpoint")
    assert not history(loop, "forgot")
    bad_checkpoint = loop.here("checkpoints list")["checkpoints"][0]["id"]

    done = loop.run("forget", *selection, "--yes", "--reason", "sign flipped")
    assert done["fleet_goes_to_version"] == planned["fleet_goes_to_version"] <= clean.latest_version + 1
    assert accuracy(loop, "--version", done["fleet_goes_to_version"]) > 0.8
    first.until(lambda status: status.live_version > poisoned.latest_version + 3, "repaired versions", play)
    repaired = settled(loop, fleet)
    assert accuracy(loop) > 0.8
    assert repaired.mean_return > 1.4
    assert (repaired.excluded > worst["steps"], loop.stored_steps()["reward"].min()) == (True, 0)
    assert loop.verdict()[0] == 0
    rebuild = "--output", loop.folder / "rebuilt.onnx", "--version"
    for version in (poisoned.latest_version, repaired.latest_version):
        assert loop.here("reproduce", *rebuild, version, "--from-seed")["checkpoint"] is None
        assert loop.here("reproduce", *rebuild, version)["checkpoint"]

    loop.stop()
    with pytest.raises(HeadraceError, match="differs from what `headrace forget` covers"):
        loop.here("checkpoints restore", bad_checkpoint)
    loop.here("checkpoints restore", bad_checkpoint, "--force")
    assert (loop.learn()["excluded"], loop.stored_steps()["reward"].min()) == (repaired.excluded, 0)
    assert [row["agents"] for row in loop.here("forget", "--list")["exclusions"]] == [["web-3"]]
    loop.configure(training={"replay_ratio": 0})
    loop.here("forget", "--undo", done["exclusion"], "--yes")
    undone = loop.learn()
    assert (undone["stored"], undone["excluded"]) == (repaired.stored + repaired.excluded, 0)


def test_a_bad_deploy_inflates_rewards_across_the_fleet(quick):
    """No checkpoint has been taken, so the repair trains afresh."""
    loop = quick
    loop.configure(rollout={"strategy": "guarded", "canary_episodes": 400}, checkpoints={"interval_seconds": 10**6})
    loop.start()
    fleet = [Doors(loop, agent_id=f"web-{number}") for number in (1, 2)]

    def play():
        return [doors.play(10) for doors in fleet]

    fleet[0].until(lambda status: status.live_version > 1 and status.canary.get("episodes"), "a promotion", play)
    since = datetime.now(UTC).isoformat()
    for doors in fleet:
        doors.pay = doors.otherwise = 100.0
    held = fleet[0].until(lambda status: "reward_shifting" in status.conditions, "the alert", play)
    later = fleet[0].until(lambda status: status.stored > held.stored + 2000, "more of it", play)
    assert (later.live_version, later.canary) == (held.live_version, {})
    assert all(row["mean_reward"] == 100 for row in loop.here("replay", "--since", since, "--by", "agent")["rows"])

    for doors in fleet:
        doors.pay, doors.otherwise = 1.0, 0.0
    until, poisoned = datetime.now(UTC).isoformat(), settled(loop, fleet)
    done = loop.here("forget", "--since", since, "--until", until, "--yes")
    assert done["retraining"].startswith("afresh")
    status = fleet[0].until(lambda status: status.excluded == done["steps"] and status.canary, "a new canary", play)
    assert "reward_shifting" not in status.conditions
    assert loop.stored_steps()["reward"].max() == 1
    candidate = wait_until(lambda: [c for c in history(loop, "canary") if c.version > poisoned.latest_version], "it")[0]
    assert loop.here("policies show", candidate.version)["exclusions"] == [1]
    assert [change.kind for change in history(loop, "held", "forgot", "released")] == ["held", "forgot", "released"]


def test_steps_are_forgotten_by_who_sent_a_reward_and_by_the_replica_of_a_stitched_step(loop):
    loop.configure(rewards={"window_seconds": 1}, training={"replay_ratio": 0})
    loop.start()
    east, west, billing = (loop.agent(agent_id=name) for name in ("east", "west", "billing"))
    for number, (replica, episode) in enumerate([(east, None), (east, None), (east, "u"), (west, "u"), (west, None)]):
        billing.reward(replica.decide([number, 0, 0, 0], id=number, episode_id=episode).id, 1)
    billing.reward(1, 50, sender="coupons")
    west.end("u")
    loop.until(lambda status: status.stored == 5, "every step")
    [row] = loop.here("replay", "--sender", "coupons")["rows"]
    assert (row["agent"], row["senders"], row["reward"]) == ("east", ["billing", "coupons"], 51)
    assert [row["agent"] for row in loop.here("replay", "--episode", "u")["rows"]] == ["east", "west"]

    loop.here("forget", "--sender", "coupons", "--yes")
    loop.here("forget", "--agent", "west", "--episode", "u", "--yes")
    billing.reward(east.decide([5, 0, 0, 0]).id, 1, sender="coupons")
    loop.until(lambda status: (status.stored, status.excluded) == (3, 3), "the repair")
    assert sorted(loop.stored_steps()["observation"][:, 0]) == [0, 2, 4]
