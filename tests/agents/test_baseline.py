import math

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from headrace_agents import Agent, HeadraceError, InputError, UnavailableError, deferred
from headrace_infra.broker.server import free_port
from headrace_schemas.records import NO_VERSION
from headrace_schemas.steps import BASELINE, LIVE
from tests.support.publisher import StandIn
from tests.support.waiting import wait_until

A = [1, 0, 0, 0]


def rule(seen):
    return 2 if seen[3] == 0 else 0


@pytest.fixture
def unpublished(cluster):
    with StandIn(cluster, decision_exploration=0.0) as made:
        yield made


def ruled(stand_in, **options):
    """It has seen the newest rollout."""
    agent = stand_in.agent(**{"baseline": rule} | options)
    wait_until(lambda: agent.serving.rollout == stand_in.number, "the rollout")
    return agent


def test_the_rule_serves_with_its_small_exploration_until_a_trained_version_is_proven(unpublished):
    stand_in = unpublished
    untrained = stand_in.roll_out(stand_in.send(stand_in.parts(updates=0)), 1.0)
    agent = ruled(stand_in, seed=0, baseline_exploration=0.06)
    episode = agent.episode(A)
    for _ in range(1000):
        episode.act()
        episode.observe(A, 0)
    agent.flush()
    steps = stand_in.steps()
    assert (steps["action"] == 2).mean() == pytest.approx(0.96, abs=0.02)
    assert steps["probability"] == pytest.approx(np.where(steps["action"] == 2, 0.96, 0.02))
    assert set(steps[["version", "arm", "rollout"]].tolist()) == {(0, BASELINE, 1)}
    assert stand_in.agent().version == untrained.version

    trained = stand_in.publish(proven=False)
    wait_until(lambda: agent.serving.rollout == 2, "the unproven version")
    assert agent.version == 0
    stand_in.roll_out(trained, 0.5)
    wait_until(lambda: (agent.version, agent.exploration) == (2, 0.5), "the proven one")


@pytest.mark.parametrize("reading", [math.nan, math.inf, 1e300, None])
def test_the_rule_acts_while_a_sensor_has_failed(unpublished, reading):
    unpublished.publish(exploration=0.0)
    agent, failed = ruled(unpublished), [1, 0, reading, 0]
    wait_until(lambda: agent.version == 1, "the version")
    episode, served = agent.episode(A), []
    for following in (failed, A, A):
        served.append((episode.act(), episode.version))
        episode.observe(following, 0)
    assert served == [(1, 1), (2, 0), (1, 1)]
    assert [decision.action for decision in agent.answer(list(map(agent.question, (A, failed))))] == [1, 2]
    agent.flush()
    assert unpublished.steps()["arm"].tolist() == [LIVE, BASELINE, LIVE]
    with pytest.raises(InputError, match="expected shape"):
        agent.episode([math.nan])
    with pytest.raises(InputError, match="observation"):
        unpublished.agent().episode(failed)


def test_the_rule_acts_when_no_version_can_be_loaded(unpublished):
    unpublished.publish(b"not a model")
    agent = ruled(unpublished)
    agent.episode(A).record(0, A, 1)
    agent.flush()
    assert (agent.episode(A).act(), len(unpublished.steps())) == (2, 1)


def test_the_rule_sees_the_observation_as_it_was_given_and_the_mask_if_it_asks(unpublished):
    unpublished.roll_out(NO_VERSION)
    seen = []
    agent, buffer = ruled(unpublished, baseline=lambda given, mask: seen.append((given, list(mask))) or 1), [0.1] * 4
    episode = agent.episode(buffer)
    buffer[0] = 9
    assert (episode.act([False, True, True]), seen) == (1, [([0.1] * 4, [False, True, True])])
    for baseline, message in [(rule, "mask rules out"), (lambda _: 7, "wrong action"), (lambda _: 1 / 0, "ZeroDiv")]:
        with pytest.raises(HeadraceError, match=message):
            ruled(unpublished, baseline=baseline).episode(A).act([True, True, False])


def test_what_the_rule_does_before_the_spaces_are_known_is_sent_once_they_are(unpublished, errors):
    agent = unpublished.agent(baseline=rule, timeout_seconds=0)
    episode, wrong = agent.episode(A), agent.episode([0] * 5)
    for each in (episode, wrong):
        assert each.act() == 2
        each.observe([0, 1, 0, 0], 1, next_mask=[True, False, True])
    assert (episode.act(), agent.decide(A, id="early", episode_id="e").action) == (2, 2)
    agent.end("e", A, truncated=True)
    with pytest.raises(UnavailableError, match="spaces"):
        episode.record_many([0], [A], [1])

    unpublished.publish()
    wait_until(lambda: agent.version == 1, "the first version")
    episode.observe(A, 2)
    episode.act()
    episode.observe(A, 3, True)
    assert tuple(agent.close()) == (5, 0, 1)
    assert "1 early steps are lost" in errors()
    steps = unpublished.steps()
    assert steps[["index", "reward", "version", "action"]].tolist() == [(0, 1, 0, 2), (1, 2, 0, 2), (2, 3, 1, 1)]
    assert (steps["observation"][1].tolist(), steps["mask"][:, 0].tolist()) == ([0, 1, 0, 0], [0, 5, 0])
    events = unpublished.events()
    assert [decision.id for message in events for decision in message.decisions] == ["early"]
    assert [len(ending.observation) for message in events for ending in message.endings] == [16]


@pytest.mark.parametrize("seconds", [30, 0], ids=["closed", "closed at once"])
def test_a_busy_agent_that_starts_before_its_learner_keeps_every_step_in_order(unpublished, seconds):
    agent = unpublished.agent(baseline=rule)
    episode = agent.episode(A)
    for number in range(25_500):
        episode.record(0, A, number)
    unpublished.publish()
    wait_until(lambda: agent.serving.packer, "the spaces")
    episode.record(0, A, 25_500)
    delivery = agent.close(seconds)
    unpublished.agent().flush()

    assert (delivery.acknowledged + delivery.waiting, delivery.lost) == (25_501, 0)
    assert list(dict.fromkeys(unpublished.steps()["reward"].tolist())) == list(range(25_501))


@pytest.mark.parametrize(("spaces", "fate"), [(None, (0, 0, 3)), ((Box(0, 1, (4,)), Discrete(3)), (0, 3, 0))])
def test_with_no_broker_and_no_cache_it_starts_and_no_loss_is_silent(spaces, fate, errors, monkeypatch):
    monkeypatch.setattr(deferred, "MAX_BYTES", 2 * deferred.STEP_BYTES)
    agent = Agent("away", f"127.0.0.1:{free_port()}", baseline=rule, baseline_exploration=0, spaces=spaces)
    episode = agent.episode(A)
    for _ in range(3):
        assert (episode.act(), episode.version) == (2, 0)
        episode.observe(A, 1)
    assert tuple(agent.close(0)) == fate
    assert ("Give it `spaces`" in errors()) == (spaces is None)


@pytest.mark.parametrize("wrong", [{"baseline": 3}, {"baseline_exploration": 2}, {"spaces": Discrete(2)}])
def test_wrong_options_are_refused_by_name(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        Agent("away", f"127.0.0.1:{free_port()}", **{"baseline": rule} | wrong)
