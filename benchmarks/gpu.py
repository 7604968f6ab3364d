"""Checks the GPU path against the CPU's numbers, learns a small task on it and times updates. Needs no broker.

    python benchmarks/gpu.py [--device cuda:1] [--sb3]

With `--device cpu` it runs the same checks on the CPU alone, which tests this script and not a GPU.
"""

import argparse
import sys
from functools import cache
from itertools import product
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
# So that it runs from a bare checkout, on a machine where Headrace is not installed.
sys.path[:0] = [str(_ROOT / part) for part in ("", "schemas", "infra", "agents", "learner")]

import numpy as np  # noqa: E402
import torch  # noqa: E402

from benchmarks.measuring import rounds_of, spread, synthetic_steps, trainer_on  # noqa: E402
from benchmarks.timing import rate  # noqa: E402
from headrace_learner.algorithms.kernels import CUDA_GRAPH, EAGER  # noqa: E402
from headrace_learner.loop_settings import ExplorationSettings  # noqa: E402
from headrace_learner.settings import TrainingSettings  # noqa: E402
from headrace_learner.training import devices  # noqa: E402
from headrace_schemas.errors import HeadraceError  # noqa: E402
from headrace_schemas.spaces import Space, Spaces  # noqa: E402

LEVER = Space("box", "float32", (1,), low=(-1.0,), high=(1.0,))
VECTOR, PARTS = [Space("box", "float32", (8,))], [Space("box", "uint8", (24, 24, 3), key="a"), Space.discrete(9, "b")]
# Spaces and recipes that between them take every path on the device.
CASES = {
    "dqn, prioritized": (Spaces.of((8,), 2), {}),
    "dqn, uniform": (Spaces.of((8,), 2), {"replay": {"priority_exponent": 0}}),
    "dqn, rotating": (Spaces.of((8,), 2), {"replay": {"memory_mb": 1}}),
    "dqn, close to the logs": (Spaces.of((8,), 2), {"algorithm": {"closeness": 0.1}}),
    "dqn, an image in a dict": (Spaces.checked(PARTS, Space.discrete(2)), {"algorithm": {"batch_size": 16}}),
    "bandit": (Spaces.of((8,), 2), {"algorithm": {"name": "bandit"}}),
    "sac": (Spaces.checked(VECTOR, LEVER), {}),
    "sac, close to the logs": (Spaces.checked(VECTOR, LEVER), {"algorithm": {"closeness": 0.1}}),
}


@cache
def steps_for(spaces):
    return synthetic_steps(spaces, 2000 if spaces.is_dict else 50_000)


def trained(device, kernel, case, rounds, updates=8):
    spaces, recipe = CASES[case]
    trainer = trainer_on(steps_for(spaces), spaces, recipe, device, kernel)
    for _ in range(rounds):
        trainer.train(updates)
    return trainer


def weights(trainer):
    return np.concatenate([value for name, value in trainer.snapshot().algorithm.items() if name.endswith("weights")])


def matches_cpu(device, kernel, case):
    """One round, since rounding changes priorities, and with them later draws."""
    start, expected = (weights(trained("cpu", EAGER, case, rounds)) for rounds in (0, 1))
    error = np.linalg.norm(weights(trained(device, kernel, case, 1)) - expected) / np.linalg.norm(expected - start)
    return error < 0.01, f"differs from the CPU by {error:.1e} of the distance that the weights moved"


def resumes_exactly(device, kernel, case):
    whole, half, resumed = (trained(device, kernel, case, rounds) for rounds in (6, 3, 0))
    resumed.restore(half.snapshot())
    for _ in range(3):
        resumed.train(8)
    return np.array_equal(weights(whole), weights(resumed)), "6 rounds against 3, a restore and 3, bit for bit"


def learns(device, kernel, case):
    spaces = CASES[case][0]
    trainer = trainer_on(steps_for(spaces), spaces, {"algorithm": {"gamma": 0.5}}, device, kernel)
    for _ in range(30):
        trainer.train(32)
    observations = torch.randn(2000, 8, generator=torch.Generator().manual_seed(1))
    mask = [torch.ones(1, 2, dtype=torch.bool, device=device)] if spaces.discrete else []
    chosen = trainer.assembly.policy(observations.to(device), *mask).cpu().flatten() > 0
    right = (chosen == (observations[:, 0] > 0)).float().mean()
    return bool(right > 0.9), f"{right:.1%} of fresh actions are right"


def sb3_rates(device, case, trainer):
    """With our network and settings, as in `make bench`. Its environment only gives it the spaces."""
    import gymnasium

    from benchmarks.peers import sb3

    class Declared(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-9, 9, (8,))
        action_space = gymnasium.spaces.Discrete(2) if CASES[case][0].discrete else gymnasium.spaces.Box(-1, 1, (1,))

    ours = trainer.recipe.model_dump(mode="json") | {"exploration": ExplorationSettings().model_dump()}
    return [
        sb3.updates(ours["algorithm"]["name"], Declared(), ours, trainer.steps, 1.0, device)["value"] for _ in range(3)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--checks-only", action="store_true", help="leave out the timings")
    parser.add_argument("--sb3", action="store_true", help="also time Stable-Baselines3, which must be installed here")
    options = parser.parse_args()
    try:
        device = devices.choose_device(TrainingSettings(device=options.device))
    except HeadraceError as error:
        sys.exit(str(error))
    kernels = [EAGER, CUDA_GRAPH] if device.type == "cuda" else [EAGER]
    print(f"{devices.describe(device)}, torch {torch.__version__}")

    results = {}
    for kernel in kernels:
        for case in CASES:
            results[f"{kernel}, {case}, numbers"] = matches_cpu(device, kernel, case)
            results[f"{kernel}, {case}, resume"] = resumes_exactly(device, kernel, case)
        for case in ("dqn, prioritized", "sac"):
            results[f"{kernel}, {case}, learning"] = learns(device, kernel, case)
    for name, (passed, detail) in results.items():
        print(f"{'ok  ' if passed else 'FAIL'} {name}: {detail}")

    sizes = [] if options.checks_only else [(64, 128), (256, 256), (1024, 1024)]
    for case, (width, batch) in product(("dqn, prioritized", "sac"), sizes):
        spaces, recipe = CASES[case][0], {"algorithm": {"hidden": [width, width], "batch_size": batch}}
        title = f"{case}, {width}×{width}, batch {batch}"
        for where, kernel in dict.fromkeys([(torch.device("cpu"), EAGER), *((device, kernel) for kernel in kernels)]):
            work = rounds_of(trainer := trainer_on(steps_for(spaces), spaces, recipe, where, kernel))
            work()
            print(f"{title}, {where.type} {kernel}: {spread([rate(work) for _ in range(3)])} updates/s")
        if options.sb3:
            print(f"{title}, {device.type} SB3: {spread(sb3_rates(device, case, trainer))} updates/s")
    sys.exit(0 if all(passed for passed, _ in results.values()) else 1)


if __name__ == "__main__":
    main()
