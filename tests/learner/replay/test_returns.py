import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace_learner.replay import links
from headrace_learner.replay.working_set import WorkingSet
from headrace_learner.settings import ReplaySettings
from tests.support.by_hand import linear_dqn, target_of
from tests.support.made_steps import CPU, SPACES, make_steps, source_of


def gather(working_set, slots, n_step, gamma):
    slots = torch.tensor([list(slots)])
    return working_set.table.gather(slots, torch.ones(slots.shape), n_step, gamma)


@pytest.mark.parametrize(("ending", "target"), [("truncated", 18.1), ("terminated", 1.9)])
@pytest.mark.parametrize("next_episode", [1, 2], ids=["id used again", "new id"])
def test_return_crosses_a_time_limit(ending, target, next_episode):
    steps = make_steps(3, episode=[1, 1, next_episode], index=[0, 1, 0], reward=[1, 1, 100], **{ending: [0, 1, 0]})
    steps["next_observation"][:, 0] = [5, 20, 500]
    working_set = WorkingSet(SPACES, ReplaySettings(capacity=10), CPU, None)
    working_set.admit(steps)
    # Every Q is the observation's first value.
    assert target_of(linear_dqn([1, 0] * 3 + [0] * 3), gather(working_set, [0], 3, 0.9)) == pytest.approx([target])


def test_episodes_disturb_each_other():
    random = np.random.default_rng(0)
    lengths = np.where(np.arange(1000) % 10 == 0, 3, 6)
    episode = random.permutation(np.repeat(np.arange(1000), lengths))
    index = np.empty_like(episode)
    index[np.argsort(episode, kind="stable")] = np.concatenate([np.arange(length) for length in lengths])
    steps = make_steps(len(episode), episode=episode, index=index, reward=episode, terminated=index == 5)
    steps["next_observation"] = np.stack([episode, index], 1)
    working_set = WorkingSet(SPACES, ReplaySettings(capacity=len(steps)), CPU, None)
    for part in np.array_split(steps, 37):
        working_set.admit(part)

    batches = gather(working_set, range(len(steps)), 3, 1.0)
    summed = np.minimum(3, lengths[episode] - index)
    assert batches.reward[0].tolist() == (episode * summed).tolist()
    assert batches.next_observation[0][0].tolist() == np.stack([episode, index + summed - 1], 1).tolist()
    # Only a real end stops the bootstrap, so abandoned episodes count as truncated.
    assert batches.discount[0].tolist() == (index + summed < 6).tolist()
    assert len(working_set.links._tails) == 100
    working_set.admit(make_steps(len(steps), episode=-1, terminated=1))
    assert not working_set.links._tails


def naive_return(steps, row, n_step, gamma):
    reward, discount = steps["reward"][row], gamma
    for _ in range(n_step - 1):
        step = steps[row]
        later = [other for other in range(row + 1, len(steps)) if steps["episode"][other] == step["episode"]]
        if step["terminated"] or step["truncated"] or not later or steps["index"][later[0]] != step["index"] + 1:
            break
        row = later[0]
        reward, discount = reward + discount * steps["reward"][row], discount * gamma
    return [reward, 0 if steps["terminated"][row] else discount, row]


@given(st.integers(0, 2**32), st.integers(1, 90), st.integers(1, 5), st.lists(st.integers(0, 80), max_size=12))
def test_returns_agree_with_a_naive_walk_under_any_chunking_and_wrap(seed, capacity, n_step, cuts):
    random = np.random.default_rng(seed)
    steps = make_steps(80, episode=random.integers(-2, 2, 80), reward=random.integers(-9, 9, 80))
    for name in ("terminated", "truncated"):
        steps[name] = random.random(80) < 0.08
    for episode in range(-2, 2):
        mine = steps["episode"] == episode
        steps["index"][mine] = random.choice([1] * 8 + [0, 2], mine.sum()).cumsum()
    steps["next_observation"][:, 0] = np.arange(80)
    live, restored = (WorkingSet(SPACES, ReplaySettings(capacity=capacity), CPU, source_of(steps)) for _ in range(2))
    for part in np.split(steps, sorted(cuts)):
        live.admit(part)
    rows = range(max(0, 80 - capacity), 80)
    restored.restore(rows, live.state())
    for working_set in (live, restored):
        got = gather(working_set, [row % capacity for row in rows], n_step, 0.5)
        columns = torch.stack([got.reward[0], got.discount[0], got.next_observation[0][0, :, 0]], 1)
        assert columns.tolist() == [naive_return(steps, row, n_step, 0.5) for row in rows]


def test_episode_returns_cross_messages_and_skip_episodes_with_a_gap():
    tracker = links.EpisodeLinks()
    tracker.link(make_steps(3, episode=[1, 2, 3], index=[0, 0, 4], reward=[1, 10, 100]), 0)
    tracker.link(make_steps(3, episode=[3, 2, 1], index=[5, 2, 1], reward=2, terminated=1), 3)
    assert list(tracker.recent_returns) == [3]


def test_the_quietest_episode_is_closed_past_the_limit(monkeypatch):
    monkeypatch.setattr(links, "MAX_OPEN_EPISODES", 2)
    tracker = links.EpisodeLinks()
    tracker.link(make_steps(3, episode=[9, 2, 3]), 0)
    tracker.expire(0)
    assert tracker.link(make_steps(3, episode=[9, 2, 3], index=1), 3)[0].tolist() == [1, 2]


def test_a_return_stops_before_a_random_action():
    steps = make_steps(4, index=range(4), reward=[1, 10, 100, 1000], probability=[0.02, 0.9, 0.02, np.nan])
    working_set = WorkingSet(SPACES, ReplaySettings(capacity=4), CPU, None)
    working_set.admit(steps)
    assert gather(working_set, range(4), 4, 1.0).reward.tolist() == [[11, 10, 1100, 1000]]


@pytest.mark.parametrize(
    ("masks", "next_mask", "target"),
    [
        ([0, 0b110], 0, 1.8),
        ([0b001, 0b110], 0b001, 1.8),
        ([0, 0], 0b110, 1.8),
        ([0b001], 0b110, 1.8),
        ([0b110], 0, 1.8),
        ([0b110, 0], 0, 90),
        ([0], 0, 90),
    ],
    ids=["next step's", "which wins", "given", "given for the last", "own, as a guess", "next has none", "no masks"],
)
def test_masked_action_in_the_target(masks, next_mask, target):
    steps = make_steps(len(masks), index=range(len(masks)), mask=np.c_[masks])
    steps["next_mask"][0] = next_mask
    working_set = WorkingSet(SPACES, ReplaySettings(capacity=4), CPU, None)
    for step in np.split(steps, len(steps)):
        working_set.admit(step)
    dqn = linear_dqn([0] * 6 + [100, 1, 2])
    assert target_of(dqn, gather(working_set, [0], 1, 0.9)) == pytest.approx([target])
