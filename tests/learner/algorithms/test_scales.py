import numpy as np
import pytest
import torch

from headrace_learner.algorithms.inputs import Inputs
from headrace_learner.algorithms.scales import Fit, approach, fit_observations, fit_values
from headrace_schemas.spaces import Spaces
from tests.support.made_steps import make_steps, make_trainer
from tests.support.tiny import q_values

NORMAL = torch.randn(2000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def with_first(values, *first):
    return torch.cat([torch.tensor(first, dtype=torch.float64), values])


@pytest.mark.parametrize(
    ("values", "centre", "scale"),
    [
        (5000 + 300 * NORMAL, 5000, 300),
        (with_first(0.002 + 0.001 * NORMAL, 1e15, -1e9), 0.002, 0.001),
        (with_first(0 * NORMAL, 7), 0, 7),
        (with_first(0 * NORMAL, 7, 7, 7), 0, 7),
        (0 * NORMAL + 0.1, 0.1, 0),
    ],
    ids=["thousands", "glitches", "set once", "set rarely", "constant"],
)
def test_observations_are_fitted_whatever_their_outliers(values, centre, scale):
    fit = fit_observations(values.unsqueeze(1))
    assert fit.centre.item() == pytest.approx(centre, abs=0.1 * scale + 1e-12)
    assert fit.scale.item() == pytest.approx(scale, rel=0.15)


def test_values_are_centred_on_the_mean_return():
    fit = fit_values(1e6 + NORMAL, torch.full_like(NORMAL, 0.9))
    assert (fit.centre.item(), fit.scale.item()) == (pytest.approx(1e7), pytest.approx(1, rel=0.05))
    assert fit_values(1 + NORMAL, torch.ones_like(NORMAL)).centre == 0
    assert fit_values(0 * NORMAL - 1, torch.full_like(NORMAL, 0.99)).scale == 0


def test_a_fit_is_approached_slowly_unless_the_old_one_is_useless():
    """The columns: a drift, a value that starts to vary, one that stops, and a jump far out of range."""
    centre, gain = torch.tensor([0.0, 5, 5, 0]), torch.tensor([1.0, 0, 2, 1])
    approach(centre, gain, Fit(torch.tensor([2.0, 6, 5, 1e6]).double(), torch.tensor([4.0, 0.25, 0, 1]).double()), 0.5)
    assert (centre.tolist(), gain.tolist()) == ([1, 6, 5, 1e6], pytest.approx([0.5, 4, 2, 1]))


def test_shorter_sums_at_the_ends_of_episodes_are_not_outliers():
    lengths = torch.where(torch.arange(2000) % 50 == 0, 1, 5)
    discount = 0.99 ** lengths.double()
    constant = 20_000 * (1 - discount) / 0.01
    assert fit_values(constant + 0.1 * NORMAL, discount).scale.item() == pytest.approx(0.1, rel=0.05)
    assert fit_values(constant, discount).scale == 0


def test_a_sensor_that_is_mostly_idle_keeps_its_active_range():
    inputs = Inputs(Spaces.of((1,), 2))
    inputs.refit([torch.where(torch.arange(2000) % 20 == 0, 1000, 0.01 * NORMAL).unsqueeze(1)], 1)
    idle, low, high, glitch = inputs([torch.tensor([[0], [500], [1500], [1e15]])]).flatten().tolist()
    assert abs(idle) < 1 < high - low < low < high < glitch < 25


@pytest.mark.parametrize(("unit", "offset", "reward_unit"), [([2000, 0.001], [9000, 0.002], 1e6), (1e-9, 0, 0.01)])
def test_other_units_give_the_same_values_in_those_units(unit, offset, reward_unit):
    def values(unit, offset, reward_unit):
        random = np.random.default_rng(0)
        seen, action = random.normal(size=(501, 2)), random.integers(3, size=500)
        raw, reward = seen * unit + offset, (seen[:-1, 0] * action + 3) * reward_unit
        trainer = make_trainer(None, replay={"priority_exponent": 0}, algorithm={"gamma": 0.5})
        trainer.admit(make_steps(500, observation=raw[:-1], next_observation=raw[1:], applied=action, reward=reward))
        trainer.train(20)
        return q_values(trainer.assembly, raw[:20]) / reward_unit

    assert values(unit, offset, reward_unit) == pytest.approx(values(1, 0, 1), abs=0.02)
