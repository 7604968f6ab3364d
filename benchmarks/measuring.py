"""What the benchmarks share."""

import argparse
import statistics

import numpy as np
import torch

from headrace_learner.algorithms.kernels import COMPILED
from headrace_learner.compiling.compiler import Compiler
from headrace_learner.settings import Recipe
from headrace_learner.training.trainer import Trainer
from headrace_schemas.steps import step_dtype


def run_rows(description, *functions):
    """Each function is a row that yields its lines. The command line picks some, or by default all."""
    rows = {row.__name__: row for row in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; by default all")
    names = parser.parse_args().rows or list(rows)
    if unknown := set(names) - set(rows):
        parser.error(f"no such row: {', '.join(unknown)}")
    for name in names:
        for line in rows[name]():
            print(line, flush=True)


def spread(values, digits=0):
    """The median, with the least and the greatest."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}–{max(values):,.{digits}f})"


def synthetic_steps(spaces, count):
    """Random episodes, in which the action that matches the sign of the first observed value pays 1."""
    random, length = np.random.default_rng(0), 200
    steps = np.zeros(count, step_dtype(spaces))
    for space in spaces.observation:
        shape = (count + 1, *space.shape)
        values = (
            random.standard_normal(shape, np.float32)
            if space.dtype == "float32"
            else random.integers(space.n or 256, size=shape)
        )
        for field, part in (("observation", values[:-1]), ("next_observation", values[1:])):
            (steps[field] if space.key is None else steps[field][space.key])[:] = part
    steps["episode"], steps["index"] = np.divmod(np.arange(count), length)
    steps["terminated"], steps["probability"] = steps["index"] == length - 1, np.nan
    actions = random.integers(spaces.action.n, size=count) if spaces.discrete else random.uniform(-1, 1, (count, 1))
    steps["action"] = steps["applied"] = actions
    steps["reward"] = (actions.ravel() > 0) == (values[:-1].reshape(count, -1)[:, 0] > 0)
    return steps


def trainer_on(steps, spaces, recipe, device="cpu", kernel=None):
    source = lambda span: [steps[span.start : span.stop]]  # noqa: E731
    trainer = Trainer(spaces, Recipe.model_validate(recipe), torch.device(device), source, kernel)
    if kernel == COMPILED:
        Compiler(trainer).require()
    trainer.admit(steps)
    return trainer


def rounds_of(trainer):
    def work():
        trainer.train(updates := trainer.recipe.training.round_updates)
        return updates

    return work
