"""The arithmetic and the bookkeeping of `make bench`. Nothing here is timed."""

import math

import pytest

from benchmarks import targets
from benchmarks.speed.passes import Plan, take
from benchmarks.speed.peer_processes import PeerError
from benchmarks.speed.results import Bounds, Results, advantage, median
from benchmarks.speed.rows import HEADLINE, ROWS, Row, Side
from benchmarks.speed.table import markdown
from headrace_cli.demo import run as demo


def runs_of(values, cap=60, **terms):
    reached = [{} if value is None else {"fresh_return": 500} for value in values]
    facts = {"seconds": cap, "steps": 1000, "threads": 1, "machine": "m", "versions": "v", "commit": "c"} | terms
    return [facts | {"seed": seed, "value": value} | reached[seed] for seed, value in enumerate(values)]


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path / "results.json")


def fill(results, row, **sides):
    for side, values in sides.items():
        for run in runs_of(values, row=row.name, side=side):
            results.add(run)


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        (runs_of([3, None, 5]), (5, 5)),
        (runs_of([3, None, None]), (60, math.inf)),
        (runs_of([10, None]), (35, math.inf)),
        (runs_of([3, 50]) + runs_of([None], cap=20), (20, 50)),
    ],
)
def test_a_median_is_exact_only_where_missed_runs_cannot_move_it(runs, expected):
    assert median(runs) == expected


def test_ratios_are_against_the_best_peer_and_above_one_when_we_lead(results):
    race, rates = HEADLINE[0], next(row for row in ROWS if row.name == "draws")
    fill(results, race, headrace=[2], sb3=[None])
    assert advantage(results, race, race.matches[0]) is None
    fill(results, race, sbx=[10])
    assert advantage(results, race, race.matches[0]) == (5, 5)
    fill(results, rates, headrace=[8], cpprb=[2])
    assert advantage(results, rates, rates.matches[0]) == (4, 4)
    assert [Bounds(2, math.inf).meets(3), Bounds(3, math.inf).meets(3), Bounds(0, 2).meets(3)] == [None, True, False]


def test_the_table_shows_a_partial_headline_as_a_bound(results):
    for row, ours in zip(HEADLINE, [60, 15, 15, 3.75], strict=True):
        fill(results, row, headrace=[ours], sb3=[None], sbx=[None])
    assert "| more than 4× | 3× | met, so far |" in markdown(results)


def test_a_pass_goes_seed_by_seed_resumes_and_outlasts_a_failing_side(results, tmp_path):
    taken = []

    def side(name, seconds):
        def measure(trial):
            taken.append(f"{name}{trial.seed}")
            if seconds is None:
                raise PeerError("broken")
            return {"value": seconds, "fresh_return": 0} if seconds <= trial.seconds else {"value": None}

        return Side(name, name, measure)

    row = Row("race", "", "s", [side("quick", 1), side("broken", None), side("slow", 20)], [], repeats=2, cap=10)
    plan = Plan([(row, side) for side in row.sides], {}, {}, 1)
    assert take(plan, results) == {"race broken": "failed: broken"}
    assert taken == ["quick0", "broken0", "slow0", "quick1", "slow1"]
    taken.clear()
    resumed = Results(tmp_path / "results.json")
    take(plan._replace(seeds={"broken": 0, "quick": 3}, caps={None: 30}), resumed)
    assert taken == ["slow0", "slow1", "quick2"]
    assert [run["value"] for run in resumed.of("race", "slow")] == [20, 20]


def test_peers_get_the_test_that_the_demo_gives():
    theirs = targets.TEST_EVERY_STEPS, targets.SCREENING_EPISODES, targets.TEST_EPISODES
    assert theirs == (demo._TEST_EVERY_STEPS, demo._SCREENING_EPISODES, demo._EPISODES)
