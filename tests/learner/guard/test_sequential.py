from collections import Counter

import numpy as np
import pytest

from headrace_learner.guard.sequential import Trial, terms_for
from headrace_schemas.steps import CANDIDATE, COMPARED
from tests.support.simulated_rollouts import RETURNS, roll_out

ROLLOUTS = 1000


def verdicts(draw, difference, count=ROLLOUTS, **options):
    random = np.random.default_rng(0)
    return Counter(roll_out(draw, difference, random, **options).verdict for _ in range(count))


def paired(usual, candidate, live, debt=0.0):
    trial = Trial(terms_for(np.array(usual, float), debt, 10**6, 10**6), 0.05)
    trial.add(np.tile([CANDIDATE, COMPARED], len(live)), np.column_stack([candidate, live]).ravel().astype(float))
    return trial


@pytest.mark.parametrize("kind", RETURNS)
def test_the_three_error_rates_hold(kind):
    equal, worse, better = (verdicts(RETURNS[kind], difference, each_look=40) for difference in (0, -0.5, 0.5))
    assert equal["rolled_back"] <= 0.05 * ROLLOUTS
    assert worse["promoted"] < 0.01 * ROLLOUTS
    assert better["promoted"] > 0.95 * ROLLOUTS
    assert worse["rolled_back"] > 0.5 * ROLLOUTS


def test_returns_that_drift_for_both_arms_decide_nothing():
    def drifting(random, by):
        drifting.level += 0.02
        return random.normal(drifting.level + by)

    outcomes = Counter()
    for seed in range(100):
        drifting.level = 10
        outcomes[roll_out(drifting, 0, np.random.default_rng(seed), debt=None).verdict] += 1
    assert outcomes["inconclusive"] >= 94


def test_a_collapse_shows_although_the_live_version_never_varies():
    assert paired([500] * 30, [9] * 20, [500] * 20).verdict == "rolled_back"
    assert paired([0] * 30, [1e-6] * 30, [0] * 30).verdict == "promoted"


def test_rare_disasters_that_clipping_hides_block_a_promotion():
    random = np.random.default_rng(0)
    usual, live, candidate = random.normal(size=(3, 300)) + np.array([[10], [10], [11]])
    assert paired(usual, candidate, live).verdict == "promoted"
    candidate[::100] = -1000
    assert paired(usual, candidate, live).verdict is None


def test_a_version_that_never_earns_a_rare_reward_is_not_called_no_worse():
    usual, live = np.random.default_rng(0).random((2, 1000)) < 0.004
    assert paired(usual, np.zeros(20_000), np.tile(live, 20)).verdict == "rolled_back"


def test_one_glitch_among_the_usual_returns_does_not_blunt_the_test():
    usual = np.append(np.random.default_rng(0).normal(size=500), 1e12)
    assert terms_for(usual, 0.0, 1, 1).high < 5


def test_a_run_of_versions_that_are_each_only_not_worse_cannot_slide():
    """Each is 0.03 deviations worse than the one before, which the first margin of 0.1 lets through."""
    random, debt, lost = np.random.default_rng(0), 0.0, 0.0
    for _ in range(20):
        verdict, *_, trial = roll_out(RETURNS["Gaussian"], -0.03, random, debt, each_look=500, review=128_000)
        if verdict == "promoted":
            debt, lost = trial.debt_after(debt), lost + 0.03
    assert 0 < lost < 0.2


def test_a_canary_goes_past_its_review_only_while_the_candidate_leads_and_never_past_its_cap():
    random = np.random.default_rng(0)
    equal, slightly = ([roll_out(RETURNS["Gaussian"], by, random, None) for _ in range(40)] for by in (0, 0.1))
    assert np.median([run.episodes for run in equal]) < 2100
    assert sum(run.verdict == "promoted" and run.episodes > 2100 for run in slightly) > 8
    trial = Trial(terms_for(np.arange(30.0), None, 10, 20), 0.05)
    for verdict in (None, "inconclusive"):
        trial.add(np.tile([CANDIDATE, COMPARED], 5), np.tile([15.1, 15], 5))
        assert trial.verdict == verdict


def test_the_share_grows_only_with_the_evidence_and_the_interval_holds_the_truth():
    random = np.random.default_rng(1)
    better, worse = (roll_out(RETURNS["Gaussian"], difference, random).trial for difference in (0.5, -2))
    assert (better.share, worse.share) == (0.5, 0.05)
    low, high = better.interval()
    assert -better.terms.margin - 0.01 <= low < 0.5 < high
    assert worse.evidence()["candidate_return"] < worse.evidence()["live_return"]
