"""What the benchmarks share."""

import statistics
import time

import numpy as np
import torch

from headrace_learner.settings import Recipe
from headrace_learner.training.trainer import Trainer
from headrace_schemas.steps import step_dtype


def spread(values, digits=0):
    """The median, with the least and the greatest."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}–{max(values):,.{digits}f})"


def synthetic_steps(spaces, count, seed=0, length=200):
    """Random episodes, in which the action that matches the sign of the first observed value pays 1."""
    random = np.random.default_rng(seed)
    steps = np.zeros(count, step_dtype(spaces))
    observations = random.standard_normal((count + 1, *spaces.observation_shape), np.float32)
    steps["observation"], steps["next_observation"] = observations[:-1], observations[1:]
    steps["episode"], steps["index"] = np.divmod(np.arange(count) + seed * count, length)
    steps["terminated"], steps["probability"] = steps["index"] == length - 1, 1 / spaces.action.n
    steps["action"] = steps["applied"] = random.integers(spaces.action.n, size=count)
    steps["reward"] = steps["action"] == (observations[:-1].reshape(count, -1)[:, 0] > 0)
    return steps


def trainer_on(steps, spaces, recipe, device="cpu", kernel=None):
    source = lambda span: [steps[span.start : span.stop]]  # noqa: E731
    trainer = Trainer(spaces, Recipe.model_validate(recipe), torch.device(device), source, kernel)
    trainer.admit(steps)
    return trainer


def rate(work, seconds=1.0):
    """Units a second, where each call of `work` returns how many it did."""
    done, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        done += work()
    return done / elapsed


def rounds_of(trainer):
    def work():
        trainer.train(updates := trainer.recipe.training.round_updates)
        return updates

    return work
