"""The bandit beside Vowpal Wabbit. A row of a classification set is a decision, and its true class pays 1."""

import statistics

import numpy as np

from benchmarks.measuring import spread
from headrace_agents import Pacer
from tests.support.loop import running_loop

_SHUFFLES = 3
_VW_EXPLORATIONS = [
    "--epsilon 0.05",
    "--epsilon 0.01",
    "--squarecb",
    "--squarecb --gamma_scale 100",
    "--squarecb --gamma_scale 1000",
    "--cover 3",
    "--bag 4",
    "--regcbopt",
]


def data_sets():
    """Both are from the UCI Machine Learning Repository, as scikit-learn and River ship them."""
    from river.datasets import ImageSegments
    from sklearn.datasets import load_digits

    yield "Digits", *load_digits(return_X_y=True)
    rows, names = zip(*ImageSegments(), strict=True)
    yield "Image segments", np.array([list(row.values()) for row in rows]), np.unique(names, return_inverse=True)[1]


def our_regret(rows, labels, seed):
    spaces = {
        "observation": {"type": "box", "shape": [rows.shape[1]]},
        "action": {"type": "discrete", "n": int(labels.max()) + 1},
    }
    # The whole set passes in about a second, so versions cannot wait for the default interval.
    sections = {"seed": seed, "spaces": spaces, "algorithm": {"name": "bandit"}, "rollout": {"interval_seconds": 0}}
    with running_loop(**sections) as loop, Pacer(agent := loop.agent(seed=seed)) as pacer:
        misses = 0
        for row, label in zip(rows, labels, strict=True):
            pacer.wait()
            episode = agent.episode(row)
            right = episode.act() == label
            episode.observe(row, right, terminated=True)
            misses += not right
    return misses / len(rows)


def their_regret(rows, labels, exploration, seed):
    """Vowpal Wabbit learns after every decision."""
    from vowpalwabbit import Workspace

    learner, random = Workspace(f"--cb_explore_adf -q sa --quiet {exploration}"), np.random.default_rng(seed)
    actions, misses = [f"|a a{number}" for number in range(labels.max() + 1)], 0
    for row, label in zip(rows, labels, strict=True):
        lines = ["shared |s " + " ".join(f"f{place}:{value:.6g}" for place, value in enumerate(row) if value), *actions]
        chances = np.array(learner.predict(lines))
        action = random.choice(len(actions), p=chances / chances.sum())
        lines[action + 1] = f"0:{-int(action == label)}:{chances[action]} {lines[action + 1]}"
        learner.learn(lines)
        misses += action != label
    return misses / len(rows)


def bandit():
    for name, rows, labels in data_sets():
        orders = list(enumerate(np.random.default_rng(seed).permutation(len(rows)) for seed in range(_SHUFFLES)))
        ours = [our_regret(rows[order], labels[order], seed) for seed, order in orders]
        forms = {"raw": rows, "standardised": (rows - rows.mean(0)) / (rows.std(0) + 1e-9)}
        theirs = {
            f"{exploration}, {form}": [
                their_regret(values[order], labels[order], exploration, s) for s, order in orders
            ]
            for form, values in forms.items()
            for exploration in _VW_EXPLORATIONS
        }
        best = min(theirs, key=lambda key: statistics.median(theirs[key]))
        yield (
            f"{name}, {len(rows):,} decisions, regret for each: Headrace {spread(ours, 3)}; "
            f"Vowpal Wabbit's best of {len(theirs)} ({best}) {spread(theirs[best], 3)}"
        )
