import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_learner.guard.tally import RETURN, Tally
from headrace_learner.guard.usual import UsualReturns
from headrace_schemas.control import Usual
from headrace_schemas.steps import BASELINE, CANDIDATE, COMPARED
from tests.support.made_steps import make_steps


def steps_of(episode, indexes, reward=1.0, ends=False, **columns):
    indexes = np.array(indexes)
    columns = {"rollout": 1, "version": 1, "arm": COMPARED, "truncated": 0} | columns
    ended = ends & (indexes == indexes[-1])
    return make_steps(len(indexes), episode=episode, index=indexes, reward=reward, terminated=ended, **columns)


def listed(returns):
    return returns[["episode", "return"]].tolist()


def test_short_episodes_wait_for_a_long_one_that_began_before_them():
    tally = Tally(1000, 600_000, 0)
    tally.take(steps_of(1, [0], ends=True), 10)
    tally.take(steps_of(2, range(5)), 20)
    tally.take(steps_of(3, [0], ends=True), 30)
    assert listed(tally.ripe(30)) == [(1, 1)]
    tally.take(steps_of(2, range(5, 9), ends=True), 40)
    assert listed(tally.ripe(40)) == [(2, 9), (3, 1)]


def test_an_episode_that_is_dropped_counts_with_what_it_had_and_holds_up_nothing_for_good():
    tally = Tally(1000, 100, 0)
    tally.take(steps_of(1, range(3)), 10)
    tally.take(steps_of(2, [0], ends=True), 20)
    assert (listed(tally.ripe(110)), listed(tally.ripe(111)), tally.abandoned) == ([], [(1, 3), (2, 1)], 1)


def test_an_episode_of_decisions_whose_first_step_comes_late_keeps_its_place():
    """One that goes quiet is stitched long after one that began later and went on at once."""
    tally = Tally(1000, 100, 1000)
    tally.take(steps_of(2, [0, 1], ends=True, event_time=5_100_000), 5200)
    assert not len(tally.ripe(5900))
    tally.take(steps_of(1, [0], truncated=1, event_time=5_000_000), 5950)
    assert listed(tally.ripe(6100)) == [(1, 1), (2, 2)]


def test_recorded_steps_and_segments_that_began_unseen_are_left_out():
    tally = Tally(10, 100, 0)
    tally.take(np.concatenate([steps_of(1, range(3), ends=True, rollout=0), steps_of(2, range(5, 20))]), 10)
    assert tally.ripe(1000)[["episode", "index", "return"]].tolist() == [(2, 10, 10)]


def test_a_recorded_step_earns_for_the_arm_that_served_the_rest_of_its_episode():
    tally, recorded = Tally(1000, 100, 0), {"rollout": 0, "version": 0, "arm": BASELINE}
    parts = [steps_of(1, [0], **recorded), steps_of(1, [1], arm=CANDIDATE), steps_of(1, [2], -100, True, **recorded)]
    tally.take(np.concatenate(parts), 10)
    for part in parts:
        part["episode"] = 2
        tally.take(part, 11)
    assert tally.ripe(11)[["arm", "version", "return"]].tolist() == [(CANDIDATE, 1, -98)] * 2


def test_one_slow_episode_holds_up_only_a_hundred_others_and_still_counts():
    tally = Tally(1000, 10**6, 0)
    tally.take(steps_of(-1, [0]), 0)
    counts = []
    for episode in range(102):
        tally.take(steps_of(episode, [0], ends=True), episode + 1)
        counts.append(len(tally.ripe(episode + 1)))
    assert counts == [0] * 99 + [100, 1, 1]
    tally.take(steps_of(-1, [1], ends=True), 200)
    assert listed(tally.ripe(200)) == [(-1, 2)]


def test_what_unlike_plants_usually_earn_is_taken_out_and_a_candidates_gain_is_not():
    tally = Tally(2, 1000, 0)
    for segment in range(3):
        for plant, level in [(1, 1.0), (2, 101.0)]:
            gain = (segment, plant) == (1, 2)
            arm = CANDIDATE if gain else COMPARED
            tally.take(steps_of(plant, [2 * segment, 2 * segment + 1], level + gain, arm=arm), 10 * segment + plant)
    assert tally.ripe(100)["return"].tolist() == [2, 202, 102, 104, 102, 102]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=8), st.integers(0, 2**32))
def test_returns_do_not_depend_on_how_steps_are_mixed_cut_or_reordered(lengths, seed):
    random, tally = np.random.default_rng(seed), Tally(12, 10**6, 0)
    steps = np.concatenate([steps_of(n, range(length), n + 1.0, True) for n, length in enumerate(lengths)])
    steps = steps[np.argsort(steps["index"], kind="stable")]
    parts = np.split(steps, np.sort(random.integers(len(steps), size=4)))
    for arrived, place in enumerate(random.permutation(len(parts))):
        tally.take(parts[place], arrived)
    assert sorted(listed(tally.ripe(10))) == [(n, (n + 1) * length) for n, length in enumerate(lengths)]


def watch(*stretches, exploration=(0.05, 0.05, 0.05)):
    """The first shift, looking after every ten returns."""
    usual, shift = UsualReturns(Usual(1)), None
    for values, level in zip(stretches, exploration, strict=False):
        returns = np.zeros(len(values), RETURN)
        returns["return"], returns["exploration"] = values, level
        for start in range(0, len(returns), 10):
            found = usual.add(returns[start : start + 10])
            shift = shift or found
    return usual, shift


SAMPLES = {
    "Gaussian": lambda random, count: random.normal(10, 2, count),
    "binary": lambda random, count: 1.0 * (random.random(count) < 0.5),
    "rare": lambda random, count: 1.0 * (random.random(count) < 0.02),
    "heavy-tailed": lambda random, count: random.lognormal(size=count),
}


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("factor", [1, 0, -1, 10])
def test_a_reward_that_vanishes_flips_or_inflates_is_a_shift_and_a_steady_one_is_not(kind, factor):
    random, count = np.random.default_rng(0), 6000 if kind == "rare" or factor == 1 else 400
    _, shift = watch(SAMPLES[kind](random, count), factor * SAMPLES[kind](random, count))
    assert (shift and np.sign(shift.after - shift.before)) == (None if factor == 1 else np.sign(factor - 1))


def test_a_change_of_exploration_explains_a_change_of_returns():
    assert watch([10] * 100, [20] * 100, exploration=(0.5, 0.1))[1] is None


def test_a_shift_is_over_only_once_returns_are_back():
    usual, shift = watch([10] * 100, [20] * 2000)
    assert not usual.is_over(shift)
    usual, shift = watch([10] * 100, [20] * 2000, [10] * 40)
    assert usual.is_over(shift)
