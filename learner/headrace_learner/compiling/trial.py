"""A trainer on made-up steps, to see what its updates are given and to compare their two forms."""

import time

import numpy as np
import torch

from headrace_learner.algorithms.kernels import COMPILED, EAGER, FastPath, Update
from headrace_learner.compiling import cache
from headrace_learner.release.onnx_graph import example_inputs
from headrace_learner.settings import Recipe
from headrace_learner.training.trainer import Trainer
from headrace_schemas.actions import bounds_of
from headrace_schemas.errors import HeadraceError
from headrace_schemas.steps import OBSERVATIONS, step_dtype

_STEPS = 256
# Of the distance that an update moves. Rounding can flip a unit or the sign of a tiny gradient.
_TOLERANCE = 0.05


def stand_in(job: cache.Job) -> Trainer:
    spaces, random = job.spaces, np.random.default_rng(0)
    steps = np.zeros(_STEPS, step_dtype(spaces))
    made_up = example_inputs(spaces, _STEPS)
    for space, name in zip(spaces.observation, spaces.input_names, strict=True):
        for shift, field in enumerate(OBSERVATIONS):
            (steps[field][name] if space.key else steps[field])[:] = np.roll(made_up[name], shift, 0)
    if spaces.discrete:
        steps["applied"] = random.integers(spaces.action.n, size=_STEPS)
    else:
        steps["applied"] = random.uniform(*bounds_of(spaces.action)[:2], steps["applied"].shape)
    steps["episode"], steps["reward"] = np.arange(_STEPS), random.normal(size=_STEPS)
    recipe = Recipe.model_validate_json(job.recipe)
    recipe = recipe.model_copy(update={"replay": recipe.replay.model_copy(update={"capacity": _STEPS})})
    trainer = Trainer(spaces, recipe, torch.device("cpu"), lambda _: [])
    trainer.admit(steps)
    return trainer


def first_calls(trainer: Trainer) -> dict[int, tuple[Update, list[torch.Tensor]]]:
    """What each fast path is given in a full round."""
    calls: dict[int, tuple[Update, list[torch.Tensor]]] = {}

    def note(place: int, path: FastPath) -> None:
        update = path.update

        def noting(*inputs: torch.Tensor) -> torch.Tensor:
            calls.setdefault(
                place, (update, [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs])
            )
            return update(*inputs)

        path.update = noting

    for place, path in enumerate(trainer.assembly.kit.paths):
        note(place, path)
    trainer.train(trainer.recipe.training.round_updates)
    return calls


def check(trainer: Trainer, place: int, inputs: list[torch.Tensor]) -> None:
    assembly, outcomes = trainer.assembly, []
    before = assembly.save()
    for kernel in (EAGER, COMPILED):
        assembly.load(before)
        trainer.use(kernel)
        output = assembly.kit.paths[place](*inputs)
        outcomes.append(
            {"output": output.numpy()} | {name: now - before[name] for name, now in assembly.save().items()}
        )
    for name, plain in outcomes[0].items():
        if not np.linalg.norm(outcomes[1][name] - plain) <= _TOLERANCE * np.linalg.norm(plain) + 1e-6:
            raise HeadraceError(f"the compiled update differs from the plain one in {name}")


def seconds(trainer: Trainer, kernel: str) -> float:
    trainer.use(kernel)
    started = time.process_time()
    trainer.train(trainer.recipe.training.round_updates)
    return time.process_time() - started
