"""Centres and scales that follow the data, so that no unit needs other settings."""

from typing import NamedTuple

import torch
from torch import Tensor

_FAR_SCALES = 10.0
# Past this, a scale's reciprocal times the largest value allowed would leave float32.
_LEAST_SCALE = 1e-20
# A rare large reward is usually the point of the task, so far fewer count as outliers than among observations.
_REWARD_REACH = 1000.0
_ROUNDING = 1e-13


class Fit(NamedTuple):
    centre: Tensor
    scale: Tensor
    """0 where the values did not vary."""


def tamed(sample: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Each column with its outliers pulled in, and the share of it that differs from its median.

    An outlier is `reach` times further from the median than nine in ten of the values that differ from it.
    So one glitch cannot flatten a sensor, while a flag that is rarely set keeps its size.
    """
    median = sample.median(0).values
    distances = (sample - median).abs()
    differing = distances.count_nonzero(0)
    rank = (len(sample) - 1 - (differing + 9) // 10 + (differing == 1)).unsqueeze(0)
    limit = reach * distances.sort(0).values.gather(0, rank)[0]
    return sample.clamp(median - limit, median + limit), differing / len(sample)


def fit_observations(sample: Tensor) -> Fit:
    values, share = tamed(sample, _FAR_SCALES)
    return Fit(values.mean(0), torch.where(share > 0, values.std(0, correction=0) / share.sqrt(), 0))


def fit_values(reward: Tensor, discount: Tensor) -> Fit:
    """The best constant guess of a step's value, and the size of the errors that it leaves.

    Subtracting a constant from every value changes no policy, if an episode's end is then worth its negative.
    """
    ending = 1 - discount
    # Outliers are sought among errors, since a sum of fewer rewards is no outlier.
    guess = torch.where(ending > 0, reward / ending, torch.nan).nanmedian().nan_to_num()
    errors = reward - ending * guess
    errors = tamed(errors * (errors.abs() > _ROUNDING * guess.abs()), _REWARD_REACH)[0]
    shift = torch.where(ending.sum() > 0, errors.sum() / ending.sum(), 0)
    return Fit(guess + shift, (errors - ending * shift).square().mean().sqrt())


def approach(centre: Tensor, gain: Tensor, fit: Fit, share: float) -> None:
    """Move a centre and a gain (1 / scale; 0 while nothing has varied) a share of the way to a new fit."""
    new = torch.where(fit.scale > 0, 1 / fit.scale.clamp(min=_LEAST_SCALE), 0 if share == 1 else gain)
    far = (fit.centre - centre).abs() * torch.minimum(gain, new) > _FAR_SCALES
    shares = torch.where(far | (gain == 0), 1.0, share).double()
    centre.copy_(centre.double().lerp(fit.centre, shares))
    gain.copy_(gain ** (1 - shares) * new**shares)
