"""How well each algorithm learns, on default settings and through Kafka: `make bench-learning`."""

import json
import tempfile
from contextlib import closing
from functools import partial, update_wrapper
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.bandit import bandit
from benchmarks.from_logs import from_logs
from benchmarks.measuring import run_rows, spread
from benchmarks.onnx_returns import returns_of
from headrace_agents.environments import make_environments
from tests.support.loop import headrace

CURVES = Path(__file__).parents[1] / "docs" / "curves"
# Each row's environment, target, seeds, and the most steps that it may take.
_TASKS = {
    "pendulum": ("Pendulum-v1", -200, 5, 20_000),
    "lander": ("LunarLander-v3", 200, 3, 200_000),
    "lander_continuous": ("LunarLanderContinuous-v3", 200, 1, 500_000),
    "catch": ("tests.support.tasks:Catch-v0", 1, 3, 50_000),
    "raw_cartpole": ("tests.support.tasks:RawCartPole-v0", 475e6, 3, 50_000),
    "raw_pendulum": ("tests.support.tasks:RawPendulum-v0", -0.2, 3, 20_000),
}


def demo(env, target, seed, strategy="immediate"):
    """Many versions are tested, so the one that passed may have been lucky. It is measured again afterwards."""
    with tempfile.TemporaryDirectory() as folder, closing(make_environments(env, 100)) as fresh:
        options = ["--env", env, "--target", target, "--seed", seed, "--max-seconds", 220, "--dir", folder, "--json"]
        run = json.loads(headrace("demo", *options, "--strategy", strategy, check=False).stdout)
        curve = np.loadtxt(Path(folder, "learning-curve.csv"), delimiter=",", skiprows=1, ndmin=2)
        return run | {"curve": curve, "again": returns_of(Path(folder, "policy.onnx").read_bytes(), fresh).mean()}


def plot(name, env, target, runs):
    figure = Figure(figsize=(4.2, 2.8), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        axes.plot(run["curve"][:, 0] / 1000, run["curve"][:, 1], linewidth=1, marker="o", markevery=[-1])
    axes.axhline(target, color="grey", linestyle="--", linewidth=1)
    axes.set(title=env.rpartition(":")[2], xlabel="thousands of steps", ylabel="greedy return")
    axes.spines[["top", "right"]].set_visible(False)
    CURVES.mkdir(exist_ok=True)
    figure.savefig(CURVES / f"{name}.png", dpi=80)


def to_target(name):
    env, target, seeds, most_steps = _TASKS[name]
    runs = [demo(env, target, seed) for seed in range(seeds)]
    plot(name, env, target, runs)
    steps, seconds = ([run[key] for run in runs] for key in ("steps", "seconds"))
    yield (
        f"{env} to {target:g}: {sum(run['solved'] and run['steps'] <= most_steps for run in runs)} of {seeds} within "
        f"{most_steps:,} steps; {spread(steps)} steps, {spread(seconds, 1)} s; "
        f"on 100 fresh episodes {', '.join(format(run['again'], '.3g') for run in runs)}"
    )


def row(name):
    function = update_wrapper(partial(to_target, name), to_target)
    function.__name__ = name
    return function


if __name__ == "__main__":
    run_rows(__doc__, *map(row, _TASKS), bandit, from_logs)
