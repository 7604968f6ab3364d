"""Stable-Baselines3. `ours` is Headrace's settings, or None for RL Zoo's."""

from unittest.mock import patch

import numpy as np
import stable_baselines3
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from benchmarks.peers.answering import answer
from benchmarks.peers.baselines import options_like, run_to_target, steps_rate, updates_rate, zoo_options
from benchmarks.timing import microseconds


class _Dueling(nn.Module):
    def forward(self, heads):
        value, advantages = heads[:, :1], heads[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)


def _model(algorithm, env, ours, seed=0, device="cpu"):
    options = options_like(ours) if ours else zoo_options(algorithm, env)
    # The same arithmetic as the default, and faster.
    options["policy_kwargs"]["optimizer_kwargs"] = {"fused": True}
    if ours and algorithm == "sac":
        options["target_update_interval"] = options["gradient_steps"]
    norms = [nn.LayerNorm] if ours and ours["algorithm"]["layer_norm"] else []
    heads = [_Dueling()] if ours and algorithm == "dqn" and ours["algorithm"]["dueling"] else []

    def layers(inputs, outputs, *more):
        return create_mlp(inputs, outputs + len(heads), *more, post_linear_modules=norms) + heads

    # No option asks for layer norm or a dueling head.
    with (
        patch(f"stable_baselines3.{algorithm}.policies.create_mlp", layers),
        patch("stable_baselines3.common.policies.create_mlp", layers),
    ):
        return getattr(stable_baselines3, algorithm.upper())(env=env, seed=seed, device=device, **options)


def to_target(algorithm, env, ours, target, seed, cap):
    return run_to_target(_model(algorithm, env, ours, seed), env, target, seed, cap)


def steps(algorithm, env, ours, seconds):
    return steps_rate(_model(algorithm, env, ours), seconds)


def updates(algorithm, env, ours, rows, seconds, device="cpu"):
    return updates_rate(_model(algorithm, env, ours, device=device), rows, seconds)


def predict(hidden, calls):
    model = stable_baselines3.DQN("MlpPolicy", "CartPole-v1", device="cpu", policy_kwargs={"net_arch": hidden})
    observation = np.ones(4, np.float32)
    times = microseconds(lambda: model.predict(observation, deterministic=True), calls)
    return {"value": np.median(times), "p99": np.percentile(times, 99)}


if __name__ == "__main__":
    answer(to_target, steps, updates, predict)
