from collections import Counter

import numpy as np
import pytest

from headrace_learner.validation import off_policy
from headrace_schemas.steps import step_dtype
from tests.support.logged_problems import CHOICES, PROBLEMS, Amounts, Choices, Rule


@pytest.mark.parametrize("name", PROBLEMS)
def test_one_step_intervals_cover_the_true_value_at_their_stated_rate(name):
    problem, random, covered, told = PROBLEMS[name](), np.random.default_rng(0), Counter(), 0
    for _ in range(200):
        estimates = off_policy.one_step(problem.policy, problem.logs(random, 2000))[:2]
        if estimates[0].result != "cannot tell":
            told += 1
            covered.update(found.check for found in estimates if found.low <= problem.truth <= found.high)
            assert all(found.high - found.low < problem.truth for found in estimates)
    assert told >= 190
    assert len(covered) == 2
    assert min(covered.values()) >= 0.95 * told - 2 * (0.95 * 0.05 * told) ** 0.5, covered


@pytest.mark.parametrize(("threshold", "result"), [(0, "passed"), (1, "passed"), (9, "failed")])
def test_only_a_version_that_is_surely_worse_than_the_logs_fails(threshold, result):
    problem = Choices(threshold, 0.2)
    assert off_policy.one_step(problem.policy, problem.logs(np.random.default_rng(0), 20_000))[2].result == result


@pytest.mark.parametrize(
    ("problem", "count", "reason"),
    [
        (Choices(0, 0.0), 5000, "do not cover its actions"),
        (Amounts(4.0), 5000, "do not cover its actions"),
        (Choices(-9, 0.01), 500, "too rarely"),
        (Choices(0, 0.1), 5, "only 5 steps"),
    ],
)
def test_where_the_logs_cannot_tell_it_says_so(problem, count, reason):
    for found in off_policy.one_step(problem.policy, problem.logs(np.random.default_rng(0), count)):
        assert (found.result, found.estimate) == ("cannot tell", None)
        assert reason in found.detail


def test_fitted_q_finds_the_values_of_a_chain_and_only_advises():
    """Action 1 pays 1, and nothing ever ends. With γ 0.9 it is worth 10, and action 0 nothing."""
    random, steps = np.random.default_rng(0), np.zeros(4000, step_dtype(CHOICES))
    steps["observation"], steps["next_observation"] = random.standard_normal((2, 4000, 2))
    steps["action"] = steps["applied"] = random.integers(3, size=4000)
    steps["reward"], steps["probability"] = random.normal(steps["action"] == 1, 0.1), 1 / 3
    policies = {str(action): Rule(CHOICES, lambda seen, action=action: np.full(len(seen), action)) for action in (0, 1)}
    idle, earning = off_policy.multi_step(policies, steps, 0.9)
    assert (idle.estimate, earning.estimate) == (pytest.approx(0, abs=0.3), pytest.approx(10, abs=0.3))
    assert (idle.result, earning.result) == ("advisory", "advisory")
    assert earning.low < earning.estimate < earning.high
    assert earning.effective_samples == pytest.approx(4000 / 3, rel=0.1)
    assert off_policy.multi_step(policies, steps[:50], 0.9)[0].result == "cannot tell"
