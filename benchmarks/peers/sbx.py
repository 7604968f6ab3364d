"""SBX, which is SB3 on JAX. `ours` is Headrace's settings, or None for RL Zoo's."""

from functools import partial
from unittest.mock import patch

import jax
import sbx
import torch
from flax import linen

from benchmarks.peers.answering import answer
from benchmarks.peers.baselines import options_like, run_to_target, steps_rate, updates_rate, zoo_options

_compiling = []


class _QNetwork(linen.Module):
    """SBX's own has two equal layers, with neither layer norm nor a dueling head."""

    hidden: tuple
    layer_norm: bool
    dueling: bool
    n_actions: int
    n_units: int
    activation_fn: object

    @linen.compact
    def __call__(self, values):
        for width in self.hidden:
            values = linen.Dense(width)(values)
            values = self.activation_fn(linen.LayerNorm()(values) if self.layer_norm else values)
        heads = linen.Dense(self.n_actions + self.dueling)(values)
        return heads[:, :1] + heads[:, 1:] - heads[:, 1:].mean(1, keepdims=True) if self.dueling else heads


def _model(algorithm, env, ours, seed=0):
    make = partial(getattr(sbx, algorithm.upper()), env=env, seed=seed)
    if not ours:
        return make(**zoo_options(algorithm, env))
    options, network = options_like(ours), ours["algorithm"]
    if algorithm == "sac":
        options["policy_kwargs"]["layer_norm"] = network["layer_norm"]
        # Its target moves after every update.
        return make(**options | {"policy_delay": 2, "tau": network["target_rate"]})
    shape = tuple(network["hidden"]), network["layer_norm"], network["dueling"]
    with patch("sbx.dqn.policies.QNetwork", partial(_QNetwork, *shape)):
        return make(**options)


def _note_compiling(event, seconds, **_):
    if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
        _compiling.append(seconds)


def to_target(algorithm, env, ours, target, seed, cap):
    """As Headrace does, each run starts with nothing compiled, and what it compiles after its first step counts."""
    jax.clear_caches()
    model = _model(algorithm, env, ours, seed)
    _compiling.clear()
    return run_to_target(model, env, target, seed, cap) | {"compile_seconds": sum(_compiling)}


def steps(algorithm, env, ours, seconds):
    return steps_rate(_model(algorithm, env, ours), seconds)


def updates(algorithm, env, ours, rows, seconds):
    return updates_rate(_model(algorithm, env, ours), rows, seconds)


if __name__ == "__main__":
    torch.set_num_threads(1)  # Torch only wraps the batches, and its idle threads would spin beside XLA's.
    jax.monitoring.register_event_duration_secs_listener(_note_compiling)
    answer(to_target, steps, updates)
