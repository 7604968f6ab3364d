"""What a version would have earned, estimated from steps that other versions chose."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace_agents.policy import Policy
from headrace_learner.guard.sequential import Floats
from headrace_learner.validation.features import Features, ridge
from headrace_learner.validation.report import Finding
from headrace_schemas.actions import bounds_of, to_unit
from headrace_schemas.steps import Steps, opaque, unpack_masks

Z = 1.96
LEAST_EFFECTIVE_SAMPLES = 30
_BATCH = 512
_CHUNKS, _RESAMPLES, _MOST_ITERATIONS = 20, 40, 1000


def greedy_actions(policy: Policy, steps: Steps, following: bool = False) -> NDArray[Any]:
    """A step with no next mask has its own stand in, as in training."""
    seen, allowed = opaque(steps, "next_observation" if following else "observation"), None
    if policy.spaces.discrete and steps["mask"].any():
        own = ~steps["next_mask"].any(1, keepdims=True) | (not following)
        allowed = unpack_masks(np.where(own, steps["mask"], steps["next_mask"]), policy.spaces.action.n)
    batches = (slice(start, start + _BATCH) for start in range(0, len(steps), _BATCH))
    return np.concatenate(
        [policy.greedy(seen[part].tobytes(), None if allowed is None else allowed[part]) for part in batches]
    )


class _Weights(NamedTuple):
    values: Floats
    actions: NDArray[Any]
    """One that the version would have taken at each step."""
    most: float
    """The weight that a step could have had."""

    @property
    def effective(self) -> float:
        return float(self.values.sum() ** 2 / max((self.values**2).sum(), 1e-300))

    @property
    def doubt(self) -> str | None:
        """Weights average 1 if the logs ever try what the version would do."""
        mean, count = float(self.values.mean()), len(self.values)
        if self.effective < LEAST_EFFECTIVE_SAMPLES:
            return f"the logs agree with it too rarely: {self.effective:.0f} effective samples of {count:,}"
        if abs(mean - 1) > 4 * math.sqrt(self.values.var() / count + (self.most / count) ** 2) + 0.01:
            return f"the logs do not cover its actions: their weights average {mean:.2f}, not 1"
        return None


def _weights(policy: Policy, steps: Steps) -> _Weights:
    """A Box action has a density only with noise, so there the version is judged with the noise that each step had."""
    greedy, space, logged = greedy_actions(policy, steps), policy.spaces.action, steps["probability"].astype(float)
    if space.n:
        return _Weights((greedy == steps["action"]) / logged, greedy, float(1 / logged.min()))
    bounds, reach = bounds_of(space), 2 * steps["exploration"][:, None].astype(float)
    centre, taken, free = to_unit(greedy, space), to_unit(steps["action"], space), bounds.radius.ravel() > 0
    low, high = np.maximum(centre - reach, -1), np.minimum(centre + reach, 1)
    with np.errstate(divide="ignore", over="ignore"):
        possible = np.nan_to_num((2 / (high - low))[:, free].prod(1) / logged, posinf=0).clip(max=1e100)
    inside = ((taken >= low - 1e-6) & (taken <= high + 1e-6)).all(1)
    drawn = np.random.default_rng(0).uniform(low, high).reshape(greedy.shape)
    return _Weights(possible * inside, bounds.middle + bounds.radius * drawn, float(possible.max()))


def one_step(policy: Policy, steps: Steps) -> list[Finding]:
    """Fails if the version is surely worse than what the logs earned."""
    checks = "self-normalised IPS", "doubly robust", "doubly robust difference"
    if len(steps := steps[~np.isnan(steps["probability"])]) < LEAST_EFFECTIVE_SAMPLES:
        reason = f"only {len(steps)} steps that it has not trained on have a probability"
        return [Finding(check, "cannot tell", reason) for check in checks]
    weights, rewards = _weights(policy, steps), steps["reward"]
    if weights.doubt:
        return [Finding(check, "cannot tell", weights.doubt, effective_samples=weights.effective) for check in checks]
    mean = float(np.average(rewards, weights=weights.values))
    linearised = mean + weights.values * (rewards - mean) / weights.values.mean()
    logged, chosen = _modelled_rewards(Features(policy.spaces, steps), steps, weights.actions)
    robust = chosen + weights.values * (rewards - logged)
    # A sample with few heavy steps understates its own spread, so that of four more, of the greatest weight, is added.
    unseen = 4 * (weights.most / len(steps)) ** 2 * float(rewards.var())

    def finding(check: str, terms: Floats, detail: str, gate: bool = False) -> Finding:
        estimate, half = float(terms.mean()), Z * math.sqrt(terms.var(ddof=1) / len(terms) + unseen)
        result: Any = "advisory" if not gate else "failed" if estimate + half < -1e-9 * abs(mean) else "passed"
        return Finding(check, result, detail, estimate, estimate - half, estimate + half, weights.effective)

    return [
        finding(checks[0], linearised, "mean reward"),
        finding(checks[1], robust, "mean reward"),
        finding(checks[2], robust - rewards, f"against the {rewards.mean():.4g} that the logs earned", True),
    ]


def _modelled_rewards(features: Features, steps: Steps, actions: NDArray[Any]) -> tuple[Floats, Floats]:
    """For the logged action and the version's. Each half of the steps gets a model that was fitted on the other."""
    logged, chosen, modelled = features.of(steps["action"]), features.of(actions), np.empty((2, len(steps)))
    for fitted, used in [(slice(0, None, 2), slice(1, None, 2)), (slice(1, None, 2), slice(0, None, 2))]:
        model = ridge(logged[fitted].T @ logged[fitted]) @ logged[fitted].T @ steps["reward"][fitted]
        modelled[:, used] = logged[used] @ model, chosen[used] @ model
    modelled = modelled.clip(steps["reward"].min(), steps["reward"].max())
    return modelled[0], modelled[1]


def multi_step(policies: dict[str, Policy], steps: Steps, gamma: float) -> list[Finding]:
    """Fitted Q evaluation. Its interval covers the luck of the sample and not the model's bias, so it only advises."""
    if len(steps) < _CHUNKS * 10:
        reason = f"there are only {len(steps)} steps that it has not trained on"
        return [Finding("fitted Q", "cannot tell", reason)]
    steps = steps[np.argsort(steps["episode"], kind="stable")]
    features = Features(next(iter(policies.values())).spaces, steps)
    return [_fitted_q(check, policy, features, steps, gamma) for check, policy in policies.items()]


def _fitted_q(check: str, policy: Policy, features: Features, steps: Steps, gamma: float) -> Finding:
    known = steps[~np.isnan(steps["probability"])]
    effective = _weights(policy, known).effective if len(known) else None
    if effective is not None and effective < LEAST_EFFECTIVE_SAMPLES:
        return Finding(check, "cannot tell", "the logs agree with it too rarely", effective_samples=effective)
    logged, chosen = features.of(steps["applied"]), features.of(greedy_actions(policy, steps))
    ahead = features.of(greedy_actions(policy, steps, True), True) * (gamma * (1 - steps["terminated"]))[:, None]
    chunks = np.array_split(np.arange(len(steps)), _CHUNKS)
    sums = [np.stack([logged[rows].T @ other[rows] for rows in chunks]) for other in (logged, ahead, steps["reward"])]
    draws = np.random.default_rng(0).multinomial(_CHUNKS, [1 / _CHUNKS] * _CHUNKS, _RESAMPLES)
    values = []
    for counts in [np.ones(_CHUNKS), *draws]:
        gram, cross, earned = (np.tensordot(counts, part, 1) for part in sums)
        inverse = ridge(gram)
        backup, first, model = inverse @ cross, inverse @ earned, np.zeros(len(gram))
        with np.errstate(all="ignore"):
            for _ in range(min(_MOST_ITERATIONS, math.ceil(7 / max(1 - gamma, 1e-9)))):
                model = first + backup @ model
            values.append(float(chosen.mean(0) @ model))
    possible = 1.1 * np.abs(steps["reward"]).max() * min(_MOST_ITERATIONS, 1 / max(1 - gamma, 1e-9))
    if not (np.abs(values) <= possible).all():
        return Finding(check, "cannot tell", "the fit diverges on these logs", effective_samples=effective)
    value, half = values[0], Z * float(np.std(values[1:], ddof=1))
    detail = "discounted return from the logged observations"
    return Finding(check, "advisory", detail, value, value - half, value + half, effective)
