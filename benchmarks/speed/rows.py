"""What is compared with what, how often, and to what target."""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

# What `Trainer` is given as its kernel in the rows of updates. Each gets lines of its own in the table.
KERNELS = ["compiled", "eager"]

CORES = len(os.sched_getaffinity(0))
_PROBE_SECONDS, _FILLED_ROWS = 1.0, 100_000
_PLAIN = {"layer_norm": False, "double": False, "dueling": False, "n_step": 1}
_NAMES = {"sb3": "SB3", "sbx": "SBX"}


class Trial(NamedTuple):
    """One measurement's terms. `seconds` is the cap of a run to a target, and otherwise how long work is timed."""

    peers: object
    seed: int
    seconds: float
    threads: int


class Side(NamedTuple):
    name: str
    label: str
    measure: Callable[[Trial], dict]
    """Gives a `value`, which is None for a run that missed its cap, and any other figures."""
    probe: Callable[[Trial], dict] | None = None
    """Gives a rate, by which the side gets one thread or every core."""
    most: int | None = None
    """Its own limit on seeds."""


class Match(NamedTuple):
    """A line of the table: one of our sides against the best of some others."""

    ours: str
    peers: tuple[str, ...]
    target: float | None = None


class Row(NamedTuple):
    name: str
    title: str
    unit: str
    sides: list[Side]
    matches: list[Match]
    repeats: int
    note: str = ""
    cap: float | None = None
    target_return: float | None = None
    most_p99: float | None = None

    @property
    def is_rate(self):
        return self.unit.endswith("/s")


def _ours():
    from benchmarks.speed import ours  # It imports torch, which printing the table has no need of.

    return ours


def _to_target(name, env, algorithm, target, seeds, cap):
    def asked(peer, like_ours, job, trial, **more):
        settings = _ours().settings_for(env, {}) if like_ours else None
        return trial.peers.ask(peer, job, trial.threads, algorithm=algorithm, env=env, ours=settings, **more)

    def side(peer, like_ours):
        ask = partial(asked, peer, like_ours)
        return Side(
            f"{peer}-ours" if like_ours else peer,
            f"{_NAMES[peer]}, our settings" if like_ours else _NAMES[peer],
            lambda trial: ask("to_target", trial, target=target, seed=trial.seed, cap=trial.seconds),
            lambda trial: ask("steps", trial, seconds=_PROBE_SECONDS),
            3 if like_ours else None,
        )

    def rllib(trial):
        return trial.peers.ask("rllib", "to_target", 1, env=env, target=target, seed=trial.seed, cap=trial.seconds)

    sides = [Side("headrace", "Headrace", lambda trial: _ours().to_target(env, target, trial.seed, trial.seconds))]
    sides += [side(peer, like_ours) for like_ours in (False, True) for peer in _NAMES]
    matches = [Match("headrace", ("sb3", "sbx"), 1), Match("headrace", ("sb3-ours", "sbx-ours"))]
    if name == "cartpole":
        sides.append(Side("rllib", "RLlib", rllib, most=1))
        matches.append(Match("headrace", ("rllib",)))
    title = f"{env} to {target}".replace(" -", " −")
    return Row(name, title, "s", sides, matches, seeds, cap=cap, target_return=target)


def _updates(name, title, env, algorithm, targets, note):
    """`algorithm` is the section of the settings, or None for every default."""
    recipe = {"algorithm": _PLAIN | algorithm, "replay": {"priority_exponent": 0}} if algorithm else {}

    def headrace(kernel, trial):
        return _ours().updates(env, recipe, kernel, trial.threads, _FILLED_ROWS, trial.seconds)

    def peer(peer, trial):
        ours = _ours().settings_for(env, recipe)
        terms = {"algorithm": ours["algorithm"]["name"], "env": env, "ours": ours, "rows": _FILLED_ROWS}
        return trial.peers.ask(peer, "updates", trial.threads, **terms, seconds=trial.seconds)

    sides, matches = [], []
    for kernel in KERNELS:
        measure = partial(headrace, kernel)
        sides.append(Side(f"headrace-{kernel}", f"Headrace, {kernel}", measure, measure if algorithm else None))
        # A learner that keeps training ends up compiled, so the targets are that kernel's.
        aims = targets if kernel == KERNELS[0] else (None, None)
        matches += [Match(sides[-1].name, (name,), target) for name, target in zip(_NAMES, aims, strict=True)]
    sides += [Side(name, label, partial(peer, name), partial(peer, name)) for name, label in _NAMES.items()]
    return Row(name, title, "updates/s", sides, matches, 5 if algorithm else 3, note)


def _pair(name, title, unit, ours, peer, target, repeats, **more):
    sides = [Side("headrace", "Headrace", ours), peer]
    return Row(name, title, unit, sides, [Match("headrace", (peer.name,), target)], repeats, **more)


def _act(width):
    def terms(trial):
        return {"hidden": [width, width], "calls": 500 * max(1, round(20 * trial.seconds))}

    return _pair(
        f"act-{width}",
        f"`act` plus `observe`, {width}×{width}, p50",
        "µs",
        lambda trial: _ours().act(**terms(trial), swaps=max(1, round(15 * trial.seconds))),
        Side("sb3", "SB3 `predict`", lambda trial: trial.peers.ask("sb3", "predict", 1, **terms(trial))),
        target=6,
        repeats=3,
        most_p99=200,
    )


def _store(name, title, packed, target):
    def reverb(trial):
        return trial.peers.ask("reverb", "store", CORES, packed=packed, seconds=trial.seconds)

    return _pair(
        name,
        f"Steps into the store, {title}",
        "steps/s",
        lambda trial: _ours().store(packed, trial.seconds),
        Side("reverb", "Reverb, in memory", reverb),
        target,
        repeats=3,
        note="Only Headrace's steps go through Kafka to disk, and its learner trains meanwhile",
    )


def _draws(name, count, target):
    terms = {"rows": 1_000_000, "count": count, "alpha": 0.5, "beta": 1.0}
    return _pair(
        name,
        f"Prioritized draws from 1 M rows, {count:,} a call",
        "rows/s",
        lambda trial: _ours().draws(**terms, seconds=trial.seconds),
        Side("cpprb", "cpprb", lambda trial: trial.peers.ask("cpprb", "draws", 1, **terms, seconds=trial.seconds)),
        target,
        repeats=5,
    )


def _swap():
    def versions(trial):
        return max(3, round(25 * trial.seconds))

    bare = Side("kafka", "Kafka alone, plus loading", lambda trial: _ours().bare_swap(versions(trial)))
    return _pair(
        "swap",
        "Publish to in use, p50",
        "ms",
        lambda trial: _ours().swap(versions(trial)),
        bare,
        0.5,
        3,
        note="The target is to take at most twice as long",
    )


_DQN_NOTE = "Only SB3 clips gradients, and only Headrace scales its inputs and values"
_SAC_NOTE = "SB3 updates its actor twice as often as the others, and only Headrace computes its targets once a round"
_DEFAULTS_NOTE = "Peers have our network and settings, but neither priorities nor double estimates"
_CARTPOLE, _PENDULUM = "CartPole-v1", "Pendulum-v1"

HEADLINE_TARGET = 3
HEADLINE = [
    _to_target("cartpole", _CARTPOLE, "dqn", 475, seeds=10, cap=60),
    _to_target("acrobot", "Acrobot-v1", "dqn", -100, seeds=10, cap=60),
    _to_target("lander", "LunarLander-v3", "dqn", 200, seeds=5, cap=240),
    _to_target("pendulum", _PENDULUM, "sac", -200, seeds=10, cap=60),
]
ROWS = [
    *HEADLINE,
    _updates("dqn-64", "DQN 64×64, batch 64", _CARTPOLE, {"hidden": [64, 64], "batch_size": 64}, (10, 1), _DQN_NOTE),
    _updates(
        "dqn-256", "DQN 256×256, batch 64", _CARTPOLE, {"hidden": [256, 256], "batch_size": 64}, (3, 1), _DQN_NOTE
    ),
    _updates(
        "sac-256", "SAC 256×256, batch 256", _PENDULUM, {"hidden": [256, 256], "batch_size": 256}, (2, 1), _SAC_NOTE
    ),
    _updates("dqn-defaults", "DQN on our defaults", _CARTPOLE, None, (None, None), _DEFAULTS_NOTE),
    _updates(
        "sac-defaults",
        "SAC on our defaults",
        _PENDULUM,
        None,
        (None, None),
        f"{_SAC_NOTE}. SBX's actor has no layer norm",
    ),
    _act(64),
    _act(256),
    _store("store", "one a call", packed=False, target=10),
    _store("store-packed", "256 a call", packed=True, target=1),
    _draws("draws", 4096, target=3),
    _draws("draws-256", 256, target=None),
    _swap(),
]
