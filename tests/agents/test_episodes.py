import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from headrace_agents import InputError
from headrace_agents import episode as episode_module
from headrace_schemas.records import now_micros
from headrace_schemas.steps import BASELINE, LIVE

A, B, C = np.eye(3, 4).tolist()


def columns(steps, *names):
    return [steps[name].tolist() for name in names]


def test_a_step_carries_every_audit_field(stand_in, agent):
    stand_in.swap(agent)
    before = now_micros()
    episode = agent.episode(A)
    assert (episode.act(), episode.probability, episode.version) == (2, 1.0, 2)
    episode.observe(B, 0.1)
    assert (episode.act(), episode.done) == (0, False)
    episode.observe(C, -2, truncated=True, applied=1)
    after = now_micros()
    agent.flush()

    steps = stand_in.steps()
    expected = {
        "episode": [episode.id] * 2,
        "index": [0, 1],
        "observation": [A, B],
        "next_observation": [B, C],
        "action": [2, 0],
        "applied": [2, 1],
        "probability": [1, 1],
        "reward": [0.1, -2],
        "terminated": [0, 0],
        "truncated": [0, 1],
        "version": [2, 2],
        "rollout": [2, 2],
        "arm": [LIVE, LIVE],
        "exploration": [0, 0],
    }
    assert {name: steps[name].tolist() for name in expected} == expected
    assert before <= steps["event_time"][0] <= steps["event_time"][1] <= after
    assert {batch.agent for batch in stand_in.batches()} == {"tester"}
    assert (episode.done, episode.steps, agent.delivery) == (True, 2, (2, 0, 0))


def test_a_recorded_action_is_the_baselines_and_replaces_an_act(stand_in, agent):
    episode = agent.episode(A)
    episode.act()
    episode.record(2, B, 1, probability=0.25)
    episode.record(np.int8(0), C, np.float32(2), np.True_)
    agent.flush()

    steps = stand_in.steps()
    assert columns(steps, "action", "applied", "terminated") == [[2, 0], [2, 0], [0, 1]]
    assert columns(steps, "version", "arm") == [[0, 0], [LIVE, BASELINE]]
    np.testing.assert_array_equal(steps["probability"], [0.25, np.nan])


def test_record_many_sends_what_record_would(stand_in, agent):
    actions, observations, rewards, probabilities = [0, 2, 1], [B, C, A], [1, 2, 3], [0.5, 1, 0.25]
    single, many = agent.episode(A), agent.episode(A)
    for step in range(3):
        single.record(actions[step], observations[step], rewards[step], step == 2, False, probabilities[step])
    many.record_many(actions[:1], observations[:1], rewards[:1], probabilities=probabilities[:1])
    many.record_many(actions[1:], observations[1:], rewards[1:], terminated=True, probabilities=probabilities[1:])
    agent.flush()

    steps = stand_in.steps()
    names = sorted(set(steps.dtype.names) - {"episode", "event_time"})
    assert columns(steps[:3], *names) == columns(steps[3:], *names)
    assert many.done


def test_more_steps_than_fit_a_message_arrive_in_order(stand_in, agent):
    count = 30_000
    agent.episode(A).record_many(np.zeros(count, int), np.zeros((count, 4)), np.arange(count))
    agent.flush()
    assert [batch.sequence for batch in stand_in.batches()] == [0, 1, 2, 3]
    assert stand_in.steps()["reward"].tolist() == list(range(count))


def test_batched_act_answers_each_episode(stand_in, agent):
    episodes = [agent.episode(observation) for observation in (A, B, C)]
    assert agent.act([]) == []
    assert agent.act(iter(episodes)) == [1, 2, 0]
    for episode in episodes:
        episode.observe(A, 0)
    agent.flush()
    assert columns(stand_in.steps(), "episode", "action") == [[episode.id for episode in episodes], [1, 2, 0]]


def test_logged_probabilities_match_how_often_actions_are_chosen(stand_in, agent):
    stand_in.swap(agent, exploration=0.3)
    episode = agent.episode(A)
    for _ in range(20_000):
        episode.act()
        episode.observe(A, 0)
    agent.flush()

    steps = stand_in.steps()
    for action, probability in enumerate([0.1, 0.1, 0.8]):
        chosen = steps["action"] == action
        assert chosen.mean() == pytest.approx(probability, abs=0.01)
        np.testing.assert_allclose(steps["probability"][chosen], probability, rtol=1e-6)
    np.testing.assert_allclose(steps["exploration"], 0.3, rtol=1e-6)


def test_an_environment_may_reuse_its_buffer(stand_in, agent):
    buffer = np.zeros(4, np.float32)
    episode = agent.episode(buffer)
    for _ in range(3):
        episode.act()
        buffer += 1
        episode.observe(buffer, 0)
    buffer += 100
    agent.flush()
    steps = stand_in.steps()
    assert steps["observation"][:, 0].tolist() == [0, 1, 2]
    assert steps["next_observation"][:, 0].tolist() == [1, 2, 3]


def test_threads_send_each_step_once_and_in_order_during_swaps(stand_in, agent):
    stop = threading.Event()

    def work():
        episode = agent.episode(A)
        while not stop.is_set() or not episode.steps:
            episode.act()
            episode.observe(A, episode.steps)
            if episode.steps % 100 == 0:
                agent.flush()
        return episode

    with ThreadPoolExecutor(8) as pool:
        workers = [pool.submit(work) for _ in range(8)]
        try:
            for _ in range(10):
                stand_in.swap(agent)
        finally:
            stop.set()
    agent.flush()

    steps = stand_in.steps()
    assert len(stand_in.messages()) == len(stand_in.batches())
    for episode in (worker.result() for worker in workers):
        own = steps[steps["episode"] == episode.id]
        assert own["index"].tolist() == own["reward"].tolist() == list(range(episode.steps))
        assert (np.diff(own["version"]) >= 0).all()
    assert len(set(steps["version"])) > 1
    assert (steps["action"] == steps["version"] % 3).all()
    assert (steps["rollout"] == steps["version"]).all()


def test_open_episodes_are_limited_and_ended_or_dropped_ones_do_not_count(agent, monkeypatch):
    assert episode_module.MAX_OPEN_EPISODES == 1_000_000
    monkeypatch.setattr(episode_module, "MAX_OPEN_EPISODES", 3)
    held = [agent.episode(A) for _ in range(3)]
    with pytest.raises(InputError, match="episode: expected at most 3 open"):
        agent.episode(A)
    held[0].record(0, A, 0, terminated=True)
    del held[1]
    held += [agent.episode(A), agent.episode(A)]
    del held[0]
    with pytest.raises(InputError, match="episode: expected at most 3 open"):
        agent.episode(A)
