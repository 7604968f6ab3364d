import numpy as np
import pytest

from headrace_schemas.arms import draw_arm
from headrace_schemas.control import Control
from headrace_schemas.records import VersionRef, encode
from headrace_schemas.steps import CANDIDATE, COMPARED, LIVE
from tests.support.publisher import StandIn
from tests.support.waiting import wait_until

A, FIRST = [1, 0, 0, 0], VersionRef(1, 0)


def start_canary(stand_in, agents, share, candidate=None, **fields):
    candidate = candidate or stand_in.send(stand_in.parts())
    stand_in.roll_out(FIRST, candidate=candidate, candidate_share=share, **fields)
    for agent in agents:
        wait_until(lambda agent=agent: agent.serving.rollout == stand_in.number and agent.serving.canary, "the canary")
    return candidate


def order(stand_in, *fields):
    stand_in.produce(stand_in.topics.control, encode(Control(*fields)))


def step(agent, episodes):
    actions = agent.act(episodes)
    for episode in episodes:
        episode.observe(A, 0)
    return np.array(actions)


def test_the_draw_is_as_the_wire_format_says_and_a_larger_share_only_adds():
    small, large = (np.array([draw_arm(7, share, -n, 0) for n in range(20_000)]) for share in (0.05, 0.25))
    assert np.bincount(small)[[CANDIDATE, COMPARED]] / 20_000 == pytest.approx([0.05, 0.5], abs=0.01)
    assert set(small[small != large]) == {LIVE}
    other = np.array([draw_arm(8, 0.25, -n, 0) for n in range(20_000)])
    assert (other[large == CANDIDATE] == CANDIDATE).mean() == pytest.approx(0.25, abs=0.03)


def test_a_segment_keeps_its_arm_and_a_rollback_applies_at_the_next_act(stand_in, agent):
    episodes = [agent.episode(A) for _ in range(300)]
    step(agent, episodes)
    candidate = start_canary(stand_in, [agent], 0.25, segment_steps=3)
    assert {*step(agent, episodes), *step(agent, episodes)} == {1}
    drawn = step(agent, episodes)
    start_canary(stand_in, [agent], 0.5, candidate, segment_steps=3)
    assert (step(agent, episodes) == drawn).all()
    assert [episode.version for episode in episodes] == drawn.tolist()
    step(agent, episodes)
    assert 0.15 < (drawn == 2).mean() < 0.35 < (step(agent, episodes) == 2).mean() < 0.65
    stand_in.roll_out(FIRST)
    wait_until(lambda: not agent.serving.canary, "the rollback")
    assert set(step(agent, episodes)) == {1}
    agent.flush()
    steps = stand_in.steps()
    assert ((steps["arm"] == CANDIDATE) == (steps["version"] == 2)).all()
    assert set(steps["arm"][steps["index"] == 3]) == {LIVE, CANDIDATE, COMPARED}


def test_replicas_agree_on_the_arm_of_a_decision_and_of_an_episode(cluster):
    with StandIn(cluster, decision_exploration=0.0) as stand_in:
        stand_in.publish()
        replicas = [stand_in.agent(), stand_in.agent()]
        start_canary(stand_in, replicas, 0.3, segment_micros=10**17)
        for key in ("id", "episode_id"):
            first, second = ([agent.decide(A, **{key: n}).version for n in range(200)] for agent in replicas)
            assert first == second
            assert 30 < first.count(2) < 90


def test_a_refused_candidate_does_not_hold_up_the_live_version(stand_in, agent, errors):
    live = stand_in.send(stand_in.parts())
    stand_in.roll_out(live, candidate=stand_in.send(stand_in.parts(b"junk")), candidate_share=0.5)
    wait_until(lambda: "version 3 is refused" in errors(), "the refusal")
    assert set(step(agent, [agent.episode(A) for _ in range(50)])) == {2}
    agent.flush()
    assert set(stand_in.steps()["arm"]) == {LIVE}


def test_a_rollback_to_the_baseline_ends_the_canary_of_an_agent_that_has_no_rule(stand_in, agent):
    start_canary(stand_in, [agent], 0.5)
    order(stand_in, 1, VersionRef(0, 0), True, True)
    wait_until(lambda: not agent.serving.canary, "the order")
    assert agent.version == 1


def test_a_step_that_overrules_the_candidate_stays_in_its_arm(stand_in, agent):
    start_canary(stand_in, [agent], 0.5)
    for _ in range(40):
        (episode := agent.episode(A)).act()
        episode.record(0, A, episode.version, True)
    agent.flush()
    assert set(stand_in.steps()[["arm", "reward", "version"]].tolist()) == {(CANDIDATE, 2, 0), (COMPARED, 1, 0)}


def test_an_order_overrules_the_learner_until_a_rollout_has_taken_it_in(stand_in, agent):
    second = stand_in.swap(agent)
    order(stand_in, 1, FIRST, True, True)
    wait_until(lambda: agent.version == 1, "the order")
    stand_in.roll_out(second, candidate=second, candidate_share=0.5, control=1, epoch=9)
    wait_until(lambda: agent.serving.rollout == stand_in.number, "a rollout while paused")
    assert (agent.version, agent.serving.canary, stand_in.agent().version) == (1, None, 1)
    order(stand_in, 2, FIRST, True, False)
    stand_in.roll_out(second, control=1, epoch=9)
    wait_until(lambda: agent.serving.rollout == stand_in.number, "a rollout from before the resume")
    assert agent.version == 1
    stand_in.roll_out(second, control=2, epoch=9)
    wait_until(lambda: agent.version == 2, "a rollout from after it")
