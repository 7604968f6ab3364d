import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from headrace_learner.join import stitching, windows
from headrace_learner.join.progress import Progress
from headrace_learner.settings import RewardSettings
from headrace_schemas.decisions import SHARDS, Decided, Ending, JoinProgress, Outcome
from headrace_schemas.records import now_micros
from tests.support.shards import START, Bench, decided

HOUR = 3600


@pytest.fixture
def make(tmp_path):
    made = []
    yield lambda **rewards: made.append(Bench(tmp_path, **{"window_seconds": 10} | rewards)) or made[-1]
    made[-1].close()


def reward(number, value, name="r", time=0):
    return Outcome(f"d{number}", name, time, value)


def story(steps):
    """(number, next number, index, terminated, truncated) of each step, in the order that they came out."""
    columns = (
        steps["observation"][:, 0],
        steps["next_observation"][:, 0],
        steps["index"],
        steps["terminated"],
        steps["truncated"],
    )
    return list(zip(*(column.tolist() for column in columns), strict=True))


def alerts_of(bench):
    progress = Progress()
    progress.add(JoinProgress("id", now_micros(), bench.committed))
    return {key: message for key, message in progress.alerts(0).items() if message}


@pytest.mark.parametrize(("combine", "combined"), [("sum", 8), ("first", 2), ("max", 5)])
def test_rewards_combine_and_first_goes_by_the_senders_clock(make, combine, combined):
    bench = make(combine=combine, default=-1)
    bench.send(0, decided(1), decided(2))
    bench.send(1, reward(1, 1, "a", time=20), reward(1, 5, "b", time=30), reward(1, 2, "c", time=10))
    bench.settle(11)
    assert bench.rewards == [(1, combined), (2, -1)]


def test_a_window_includes_its_last_millisecond_and_closes_on_an_idle_stream(make):
    bench = make()
    bench.send(0, decided(1), decided(2))
    bench.settle(10)
    bench.send(10, reward(1, 1))
    bench.settle(10)
    assert not bench.rewards
    bench.send(10.001, reward(2, 1))
    bench.settle(10.001)
    assert bench.rewards == [(1, 1), (2, 0)]
    [late] = bench.unjoined
    assert (late.kind, late.decision, late.reward, late.sender, late.delay_seconds) == (
        "late",
        "d2",
        1,
        "service",
        10.001,
    )


def test_a_reward_without_a_decision_is_reported_and_still_counts_if_the_decision_turns_up(make):
    bench = make()
    bench.send(0, reward(1, 3))
    bench.settle(11)
    assert [record.kind for record in bench.unjoined] == ["unmatched"]
    bench.send(500, decided(1))
    bench.settle(511)
    assert bench.rewards == [(1, 3)]


def test_rewards_that_were_sent_in_time_count_although_kafka_was_away(make):
    """Kafka is away from second 1 to 7,200. The joiner is back first, and the agent's spool a moment later."""
    bench = make()
    bench.send(0, decided(1), decided(2), decided(3))
    bench.settle(1)
    for seconds in (7200, 7201, 7202):
        bench.settle(seconds, ticking=False)
    bench.restart(lose_disk=True)
    spooled = [reward(number, 5, time=1000 * (START + 1000 * sent)) for number, sent in [(1, 9), (2, 11)]]
    bench.send(7203, decided(3), *spooled)
    bench.settle(7215)
    assert bench.rewards == [(1, 5), (2, 0), (3, 0)]
    assert [(record.kind, record.delay_seconds) for record in bench.unjoined] == [("late", 11)]


def test_an_id_is_a_retry_for_as_long_as_it_is_remembered(make):
    bench = make(memory_seconds=100)
    for seconds in (0, 5, 90, 180, 281):
        bench.send(seconds, decided(1), reward(1, seconds))
        bench.settle(seconds)
    bench.settle(300)
    assert (bench.rewards, bench.counts["duplicates"], bench.unjoined) == ([(1, 0), (1, 281)], 6, [])


def test_of_retries_that_were_answered_differently_the_last_counts(make):
    bench = make()
    bench.send(0, decided(1, time=1, action=0), decided(2, time=9, action=0))
    bench.send(1, decided(1, time=5, action=2), decided(1, time=3, action=1), decided(2, time=1, action=1))
    bench.settle(20)
    steps = np.sort(bench.steps, order="event_time")
    assert (steps["applied"].tolist(), steps["event_time"].tolist()) == ([2, 0], [1, 9])


def test_the_last_override_is_the_applied_action(make):
    bench = make()
    bench.send(0, Outcome("d1", "b", 2, None, 2), decided(1), Outcome("d1", "a", 1, None, 1))
    bench.settle(20)
    assert (bench.steps["action"], bench.steps["applied"], bench.counts["defaulted"]) == (0, 2, 1)


def test_what_is_malformed_is_reported_and_stops_nothing(make, monkeypatch):
    monkeypatch.setattr(windows, "MAX_OUTCOMES", 2)
    bench = make()
    bench.append(0, b"garbage")
    bench.send(
        0, Decided("short", None, b"x"), decided(1), Outcome("d1", "a", 0, None, [0.5]), Outcome("d1", "b", 0, None)
    )
    bench.send(0, Outcome("d1", "c", 0, None, 3), reward(1, float("nan"), "n"), decided(2))
    bench.send(1, *(reward(1, 1, name) for name in "xyz"), reward(2, 1e15, "a"), reward(2, 1e15, "b"))
    bench.settle(20)
    assert (bench.rewards, bench.steps["applied"].tolist()) == ([(1, 2), (2, 1e15)], [0, 0])
    assert [record.kind for record in bench.unjoined] == ["malformed"] * 7
    assert list(alerts_of(bench)) == ["malformed"]
    for seconds in (2000, 4000):
        bench.settle(seconds)
    assert not alerts_of(bench)


@pytest.mark.parametrize("lose_disk", [False, True])
def test_an_early_reward_waits_as_long_as_it_is_itself_remembered(make, lose_disk):
    bench = make(memory_seconds=100)
    bench.send(0, reward(1, 1, "old"), reward(1, 10, "repeated"))
    for seconds in (90, 180, 270):
        bench.send(seconds, reward(1, 10, "repeated"))
    bench.send(300, reward(1, 100, "new"), decided(1))
    bench.settle(301)
    bench.restart(lose_disk)
    bench.settle(320)
    assert bench.rewards == [(1, 110)]


def test_a_backlog_of_one_long_episode_is_not_held_in_one_piece(make, monkeypatch):
    sizes, take = [], stitching._take_in_order
    monkeypatch.setattr(stitching, "_take_in_order", lambda e, *rest: sizes.append(len(e.waiting)) or take(e, *rest))
    bench = make()
    for number in range(500):
        bench.send(number, decided(number, "plant", time=number))
    bench.settle(600)
    assert bench.steps["index"].tolist() == list(range(500))
    assert max(sizes) <= 12


def test_an_episode_is_put_in_order_and_ends_as_it_is_told_or_when_quiet(make):
    bench = make(quiet_seconds=60)
    bench.send(0, decided(2, "a", time=2), decided(11, "b", time=1), decided(21, "c", time=1))
    bench.send(
        9, decided(1, "a", time=1), Ending("a", 4, False, b""), Ending("b", 2, True, np.float32([7, 0]).tobytes())
    )
    bench.send(15, decided(3, "a", time=3), decided(22, "c", time=2))
    bench.settle(60)
    ended = [(1, 2, 0, 0, 0), (2, 3, 1, 0, 0), (3, 3, 2, 1, 0), (11, 7, 0, 0, 1), (21, 22, 0, 0, 0)]
    assert sorted(story(bench.steps)) == ended
    bench.send(80, decided(23, "c", time=3), decided(4, "a", time=5), Ending("a", 4, False, b""))
    bench.settle(200)
    assert sorted(story(bench.steps)[5:]) == [(4, 4, 0, 0, 1), (22, 22, 1, 0, 1), (23, 23, 0, 0, 1)]
    assert bench.counts["quiet"] == 3
    assert [record.reason for record in bench.unjoined] == ["episode 'a' was not open at the time of its ending"]


def test_an_episode_is_cut_where_its_arm_was_drawn_afresh(make):
    bench = make(quiet_seconds=60)
    bench.send(0, *(decided(number, "a", number, segment=number // 3) for number in range(1, 5)))
    bench.settle(40)
    assert story(bench.steps) == [(1, 2, 0, 0, 0), (2, 3, 1, 0, 1), (3, 4, 0, 0, 0)]


def test_a_decision_from_before_what_is_stitched_is_reported(make):
    bench = make(quiet_seconds=60)
    bench.send(0, decided(2, "a", time=2))
    bench.send(11, decided(1, "a", time=1))
    bench.settle(200)
    assert ([record.kind for record in bench.unjoined], story(bench.steps)) == (["unordered"], [(2, 2, 0, 0, 1)])


def test_an_endless_episode_is_cut_each_hour_so_that_a_rebuild_reads_only_the_last_few(make):
    bench = make(quiet_seconds=700)
    for number in range(48):
        bench.send(600 * number, decided(number, "plant", time=number))
        bench.settle(600 * number + 30)
        bench.restart(lose_disk=number % 5 == 2)
    assert bench.skipped
    indexes = [*range(12), *list(range(6)) * 6][:47]
    assert story(bench.steps) == [(n, n + 1, index, 0, n >= 11 and n % 6 == 5) for n, index in enumerate(indexes)]


@pytest.mark.parametrize(("window", "rewards"), [(2, [(1, 0), (2, 0)]), (100, [(1, 0), (2, 7)])])
def test_a_new_window_applies_to_open_decisions_and_repeats_no_closed_one(make, window, rewards):
    bench = make()
    bench.send(0, decided(1))
    bench.settle(8)
    bench.send(8, decided(2))
    bench.settle(12)
    bench.rules = RewardSettings(window_seconds=window).rules()
    for seconds in (12, 50, 60, 200):
        bench.restart(lose_disk=True)
        if seconds == 50:
            bench.send(seconds, reward(2, 7))
        bench.settle(seconds)
    assert bench.rewards == rewards


def test_many_late_rewards_raise_an_alert_that_names_the_window_that_would_have_caught_them(make):
    bench = make()
    bench.send(0, *map(decided, range(100)))
    bench.send(1, *(reward(number, 1) for number in range(80)))
    bench.send(20, reward(80, 1), reward(81, 1))
    bench.settle(20)
    assert not alerts_of(bench)
    bench.send(42.3, *(reward(number, 1) for number in range(82, 100)))
    bench.settle(50)
    assert alerts_of(bench) == {
        "late": "about 20% of recent rewards came after the window of 10 s, and are not trained on. "
        "rewards.window_seconds = 43 would have caught them."
    }
    bench.rules = RewardSettings(window_seconds=43).rules()
    bench.restart()
    bench.settle(51)
    assert not alerts_of(bench)


WINDOW, QUIET, MEMORY = 10, 40, 200


def history(random):
    """(seconds, event) in the order of the log: bursts over many hours, with delays, repeats and strays."""
    events, number = [], 0
    for burst in range(4):
        for episode in [None, None, f"e{burst}", f"f{burst}", "again"]:
            seconds = burst * 1.7 * HOUR + random.uniform(0, 30)
            for _ in range(random.integers(1, 6)):
                seconds += random.choice([0.01, 3, 25, 70], p=[0.4, 0.3, 0.2, 0.1])
                number += 1
                # A decision is up to 9 s on its way, so those of an episode overtake each other.
                events.append((seconds + random.uniform(0, 9), decided(number, episode, round(seconds * 1e6))))
                for name in "abc"[: random.integers(4)]:
                    events.append(
                        (seconds + random.uniform(-15, 30), reward(number, random.integers(1, 9).item(), name))
                    )
            if episode and random.random() < 0.5:
                events.append((seconds + 1, Ending(episode, round((seconds + 1) * 1e6), False, b"")))
        events.append((burst * 1.7 * HOUR, reward(-burst, 1)))
    repeats = [
        (at + random.uniform(0, 100), e) for at, e in events if not isinstance(e, Ending) and random.random() < 0.3
    ]
    return sorted(((round(at + 20, 3), event) for at, event in events + repeats), key=lambda pair: pair[0])


def naive_twin(events):
    """Sees the whole log at once. Gives each decision's reward, the steps of episodes, and what was not joined."""
    first = {}
    for at, event in events:
        first.setdefault(event, round(at * 1000))
    opened = {event.id: at for event, at in first.items() if isinstance(event, Decided)}
    totals, unjoined, episodes = dict.fromkeys(opened, 0), [], defaultdict(list)
    for event, at in first.items():
        if isinstance(event, Outcome):
            decision_at = opened.get(event.decision, np.inf)
            if at > decision_at + WINDOW * 1000:
                unjoined.append(("late", event.decision, event.id))
            elif event.decision in totals:
                totals[event.decision] += event.reward
            if decision_at > at + WINDOW * 1000:
                unjoined.append(("unmatched", event.decision, event.id))
        elif isinstance(event, Ending):
            episodes[event.episode].append((event.time, at, None))
        elif event.episode:
            episodes[event.episode].append((int.from_bytes(event.step[16:24], "little"), at, int(event.id[1:])))
    steps = []
    for pieces in map(sorted, episodes.values()):
        index = heard = 0
        for (_, at, number), (_, later, following) in zip(pieces, [*pieces[1:], (0, np.inf, None)], strict=True):
            heard = max(heard, at)
            quiet = later - heard > QUIET * 1000
            goes_on = following is not None and not quiet
            if number is not None:
                steps.append((number, following if goes_on else number, index, not (goes_on or quiet), quiet))
            index = index + 1 if goes_on and number is not None else 0
    return sorted((int(name[1:]), total) for name, total in totals.items()), sorted(steps), sorted(unjoined)


@settings(max_examples=150, phases=[Phase.generate])
@given(st.integers(0, 2**32), st.sampled_from([0, 0.02, 0.15]))
def test_the_joiner_agrees_with_a_naive_twin_whatever_its_pace_and_crashes(seed, busyness):
    """With a busyness of 0, it first runs when the whole history is a backlog."""
    random = np.random.default_rng(seed)
    events = history(random)
    with tempfile.TemporaryDirectory() as folder:
        rules = {"window_seconds": WINDOW, "quiet_seconds": QUIET, "memory_seconds": MEMORY}
        with closing(Bench(Path(folder), **rules)) as bench:
            for at, event in events:
                bench.send(at, event)
                if random.random() < busyness:
                    some = random.permutation(SHARDS)[: random.choice([3, SHARDS], p=[0.3, 0.7])].tolist()
                    bench.work(some, random.integers(200) if random.random() < 0.3 else None)
                    if random.random() < 0.3:
                        bench.restart(lose_disk=random.random() < 0.7)
            bench.at(events[-1][0] + 100)
            for most in random.integers(300, size=4):
                bench.work(most=most)
                bench.restart(lose_disk=random.random() < 0.5)
            bench.settle(events[-1][0] + 200)

    rewards, steps, unjoined = naive_twin(events)
    assert bench.rewards == rewards
    reported = [record for record in bench.unjoined if record.kind != "stray"]
    assert sorted((record.kind, record.decision, record.reward_id) for record in reported) == unjoined
    stitched = bench.steps[np.isin(bench.steps["observation"][:, 0], [step[0] for step in steps])]
    assert sorted(story(stitched)) == steps
    for episode in set(stitched["episode"]):
        assert (np.diff(stitched["event_time"][stitched["episode"] == episode]) > 0).all()
    assert bench.counts["decisions"] == bench.counts["closed"] == bench.counts["transitions"] == len(rewards)
