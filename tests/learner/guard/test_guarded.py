"""A real learner under `guarded`, on a real broker."""

import json
import re

import numpy as np
import pytest

from headrace_schemas.records import Rollout
from headrace_schemas.steps import BASELINE, CANDIDATE, COMPARED, LIVE
from tests.support.doors import RULE_ACCURACY, Doors, history, rule
from tests.support.waiting import wait_until


@pytest.fixture
def guarded(loop):
    del loop.values["rollout"]
    loop.configure(
        rollout={"interval_seconds": 0.3},
        algorithm={"gamma": 0.5, "hidden": [16], "batch_size": 32, "learning_rate": 5e-3},
        training={"min_steps": 200},
        exploration={"schedule": "constant", "start": 0.05},
    )
    return loop


def test_a_sabotaged_candidate_that_passes_validation_is_rolled_back_early(guarded):
    loop = guarded
    loop.start()
    doors = Doors(loop)
    doors.until(lambda status: status.live_version > 1 and (status.mean_return or 0) > 1.7, "a good version")
    loop.here("policies pause")
    good = loop.until(lambda status: "paused" in status.rollout, "the pause").live_version
    loop.configure(rewards={"function": "tests.support.doors:sabotage"})
    relabelled = loop.until(lambda status: status.reward_terms, "the sabotage")
    doors.until(lambda status: status.updates > relabelled.updates + 1500, "the worst policy to be learned")
    loop.here("policies resume")
    verdict = doors.until_change("rolled_back")

    shown = loop.here("policies show", verdict.version)
    started, ended = (change for change in shown["changes"] if change["change"] != "widened")
    assert (started["change"], started["reason"], ended["by"]) == ("canary", "it passed validation", "guard")
    assert started["evidence"]["findings"][0]["result"] == "passed"
    assert ended["evidence"]["candidate_return"] < ended["evidence"]["live_return"]
    wait_until(lambda: verdict.version not in doors.play(200), "the agent to drop it")
    doors.agent.flush()
    loop.until(lambda status: status.stored == doors.agent.delivery.acknowledged, "every step")
    rollouts = [r for r in loop.records(loop.topics.rollout, Rollout) if r.candidate]
    numbers = [r.number for r in rollouts if r.candidate.version == verdict.version]
    steps = loop.stored_steps()
    served = steps[np.isin(steps["rollout"], numbers) & (steps["index"] == 0)]
    assert 0 < (served["version"] == verdict.version).mean() < 0.1
    assert set(served["version"]) == {good, verdict.version}
    assert loop.status().live_version == doors.agent.version == good


def test_a_learner_killed_in_mid_canary_keeps_the_evidence_and_promotes_nothing(guarded):
    """Every action pays alike, so there is nothing to promote."""
    loop = guarded
    loop.configure(rollout={"canary_share": 0.3, "canary_episodes": 10**6})
    loop.start()
    doors = Doors(loop)
    doors.otherwise = doors.pay
    doors.until(lambda status: status.canary.get("candidate_episodes", 0) > 20, "some evidence")
    doors.agent.flush()
    loop.until(lambda status: status.stored == doors.agent.delivery.acknowledged, "every step")
    [canary] = history(loop, "canary")

    for _ in range(2):
        loop.kill()
        assert canary.version in doors.play(100)
        doors.agent.flush()
        loop.start()
    steps = loop.until(lambda status: status.stored == doors.agent.delivery.acknowledged, "all") and loop.stored_steps()
    arms = steps["arm"][steps["index"] == 0]
    counts = [int((arms == arm).sum()) for arm in (CANDIDATE, COMPARED)]
    status = loop.until(lambda s: [s.canary.get(f"{arm}_episodes") for arm in ("candidate", "live")] == counts, counts)
    assert (status.live_version, status.canary["candidate_return"]) == (1, 2)
    assert [change.kind for change in history(loop)] == ["started", "canary"]


def test_a_service_that_starts_on_its_rule_ends_up_better_and_late_rewards_hold_promotion(guarded):
    loop = guarded
    loop.configure(algorithm={"name": "bandit"}, rewards={"window_seconds": 0.3}, training={"replay_ratio": 0.25})
    loop.configure(exploration={"start": 0.2})
    loop.start()
    doors, decisions = Doors(loop, baseline=rule), []

    def serve(count=20):
        """Gives the rewards that there would have been without exploration."""
        greedy = []
        for seen in (doors.seen() for _ in range(count)):
            decisions.append(decision := doors.agent.decide(seen))
            doors.agent.reward(decision.id, doors.reward(seen, decision.action))
            greedy += [doors.reward(seen, decision.action)] * (decision.probability > 0.5)
        return greedy

    doors.until(lambda status: status.live_version > 1, "a version to beat the rule", serve)
    promoted = history(loop, "promoted")[0]
    wait_until(lambda: doors.agent.version >= promoted.version, "the agent to follow")
    assert np.mean(serve(1000)) > RULE_ACCURACY + 0.05
    assert promoted.reason == "its returns are higher"
    steps = loop.stored_steps()
    before = steps[steps["event_time"] < promoted.created_at]
    assert set(before["arm"][before["version"] == 0]) == {BASELINE, COMPARED}
    assert set(before["arm"][before["version"] > 0]) == {CANDIDATE}
    assert before["exploration"] == pytest.approx(0.05)
    assert 1 not in {decision.version for decision in decisions}
    checks = [found["check"] for found in json.loads(history(loop, "canary")[0].evidence)["findings"]]
    assert checks == ["outputs", "self-normalised IPS", "doubly robust", "doubly robust difference"]

    for decision in decisions[:1000]:
        doors.agent.reward(decision.id, 1)
    status = loop.until(lambda status: "late" in status.rollout and status.alerts, "promotion to be held")
    assert not status.canary


def test_a_shift_in_reward_holds_promotion_across_a_restart_until_an_operator_resumes(guarded):
    loop = guarded
    loop.configure(rollout={"canary_episodes": 10**6})
    loop.start()
    doors = Doors(loop)
    doors.otherwise = doors.pay
    doors.until(lambda status: status.canary.get("episodes", 0) > 100, "a canary")
    doors.pay, doors.otherwise = 100.0, 10.0
    [alert] = doors.until(lambda status: status.alerts, "the alert").alerts
    assert "under an unchanged version, so promotion is held" in alert
    wait_until(lambda: history(loop, "held"), "the record")

    loop.kill()
    loop.start()
    stored = loop.status().stored
    status = doors.until(lambda status: status.stored > stored + 2000, "more steps")
    assert (alert in status.alerts, status.rollout) == (True, "promotion is held, since the reward has shifted")
    assert [change.kind for change in history(loop)] == ["started", "canary", "held", "cancelled"]
    loop.here("policies promote", 1)
    assert alert in doors.until(lambda later: later.stored > status.stored + 2000, "more steps").alerts
    loop.here("policies resume")
    assert alert not in doors.until(lambda status: status.live_version > 1, "a promotion").alerts


def test_twenty_unlike_plants_that_never_stop_get_canaries_updates_and_rollbacks(guarded):
    """Their levels differ ten times as much as the best and the worst action do."""
    loop = guarded
    loop.configure(rollout={"segment_steps": 5})
    loop.start()
    doors, levels = Doors(loop), np.linspace(0, 10, 20)

    def look(plant):
        return np.append(doors.seen()[:3], levels[plant])

    seen = list(map(look, range(20)))
    plants, served = [doors.agent.episode(each) for each in seen], [[] for _ in range(20)]

    def run():
        for _ in range(3):
            for plant, action in enumerate(doors.agent.act(plants)):
                reward, seen[plant] = levels[plant] + doors.reward(seen[plant], action), look(plant)
                plants[plant].observe(seen[plant], reward)
                served[plant].append(plants[plant].version)

    good = doors.until(lambda status: status.live_version > 1, "a promotion", run).live_version
    loop.configure(rewards={"function": "tests.support.doors:sabotage"})
    doors.until_change("rolled_back", run)
    assert all(good in versions for versions in served)
    steps = np.sort(loop.stored_steps(), order=["episode", "index"])
    assert not (steps["terminated"] | steps["truncated"]).any()
    entering = steps[1:][(steps["arm"][1:] == CANDIDATE) & np.isin(steps["arm"][:-1], [LIVE, COMPARED])]
    assert not (entering["index"] % 5).any()
    assert len(set(entering["episode"])) > 10

    loop.here("policies rollback", "--version", 1)
    wait_until(lambda: doors.agent.version == 1, "the manual rollback")
    run()
    assert {versions[-1] for versions in served} == {1}


def test_where_only_some_agents_have_the_rule_it_is_the_rule_that_must_be_beaten(guarded):
    """The rule is perfect, and the others act on an untrained version."""
    guarded.configure(rollout={"canary_episodes": 300})
    guarded.start()
    ruled, plain = Doors(guarded, baseline=lambda seen: int(seen[0] > 0)), Doors(guarded)

    def play():
        return ruled.play(5), plain.play(25)

    ruled.until(
        lambda _: re.search("rolled back|inconclusive|promoted", guarded.learner.log.read_text()), "a verdict", play
    )
    verdict = wait_until(lambda: history(guarded, "rolled_back", "inconclusive", "promoted"), "its record")[0]
    assert json.loads(verdict.evidence)["live_return"] > 1.8
    assert verdict.kind != "promoted"


def test_a_version_learned_from_logs_goes_live_once_validated_but_must_still_beat_a_baseline(guarded):
    loop = guarded
    loop.configure(training={"pretrain_updates": 100})
    assert loop.learn()["latest_version"] == 0
    for order in ("pause", "resume"):
        loop.here(f"policies {order}")
    loop.send(300)
    assert loop.learn()["live_version"] == loop.agent().version == 1
    assert loop.agent(baseline=rule).version == 0
    assert [(change.kind, change.proven) for change in history(loop)][2:] == [("started", False)]


def test_a_candidate_that_is_worse_in_the_held_out_environment_never_reaches_an_agent(guarded):
    loop = guarded
    loop.configure(rollout={"strategy": "manual", "validation_env": "tests.support.tasks:Doors-v0"})
    loop.start()
    doors = Doors(loop)
    good = doors.until(lambda status: status.updates > 1000, "training").latest_version
    assert set(doors.play()) == {1}
    assert loop.here("evaluate", "--version", good)["passed"]
    loop.here("policies promote", good)
    loop.configure(rewards={"function": "tests.support.doors:sabotage"})
    relabelled = loop.until(lambda status: status.reward_terms, "the sabotage")
    doors.until(lambda status: status.updates > relabelled.updates + 2000, "the worst policy to be learned")
    loop.configure(rollout={"strategy": "guarded"})
    rejected = doors.until_change("rejected")

    assert rejected.reason.startswith("episodes difference: -")
    assert not history(loop, "canary")
    assert loop.run("evaluate", "--version", rejected.version, check=False)["passed"] is False
    loop.configure(rollout={"validation_env": "Acrobot-v1"})
    doors.until(lambda status: any("no version can be validated" in text for text in status.alerts), "the alert")
    assert doors.agent.version == good
