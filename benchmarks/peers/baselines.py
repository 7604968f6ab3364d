"""What SB3 and SBX share, since SBX has SB3's interface."""

from importlib.metadata import distribution

import numpy as np
import yaml
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from benchmarks.targets import Race
from benchmarks.timing import warm_rate

# Only the target or the cap ends a run.
_ENDLESS_STEPS = 10**9


def zoo_options(algorithm, env):
    """RL Zoo's tuned settings, read from its package. Exploration falls over the same steps as there."""
    path = distribution("rl_zoo3").locate_file(f"rl_zoo3/hyperparams/{algorithm}.yml")
    options = yaml.safe_load(path.read_text())[env]
    budget = options.pop("n_timesteps")
    if "exploration_fraction" in options:
        options["exploration_fraction"] *= budget / _ENDLESS_STEPS
    # The Zoo writes these as Python.
    return options | {"policy_kwargs": eval(options.get("policy_kwargs", "{}"), {"__builtins__": {"dict": dict}})}


def options_like(ours):
    """As near to Headrace's settings as the options of both peers go."""
    algorithm, training, exploration = ours["algorithm"], ours["training"], ours["exploration"]
    updates = training["round_updates"]
    steps = round(updates / training["replay_ratio"])
    options = {key: algorithm[key] for key in ("learning_rate", "batch_size", "gamma")} | {
        "policy": "MlpPolicy",
        "policy_kwargs": {"net_arch": algorithm["hidden"]},
        "n_steps": algorithm["n_step"],
        "buffer_size": ours["replay"]["capacity"],
        "learning_starts": training["min_steps"],
        "train_freq": steps,
        "gradient_steps": updates,
        "tau": 1 - (1 - algorithm["target_rate"]) ** updates,
    }
    if algorithm["name"] == "sac":
        return options | {"ent_coef": "auto_0.1"}
    return options | {
        "target_update_interval": steps,
        "exploration_initial_eps": exploration["start"],
        "exploration_final_eps": exploration["end"],
        "exploration_fraction": exploration["steps"] / _ENDLESS_STEPS,
    }


class _Racing(BaseCallback):
    def __init__(self, race):
        super().__init__()
        self._race = race

    def _on_training_start(self):
        self._race.start()

    def _on_step(self):
        return self._race.goes_on(self.num_timesteps)


def run_to_target(model, env, target, seed, cap):
    race = Race(lambda seen: model.predict(seen, deterministic=True)[0], env, target, seed, cap)
    model.learn(_ENDLESS_STEPS, _Racing(race), log_interval=None)
    return race.result()


def steps_rate(model, seconds):
    """Steps a second with training under way, by which the thread count is chosen."""
    model.learning_starts, steps = 0, max(model.train_freq.frequency, 16)
    model.set_logger(Logger(None, []))

    def work():
        model.learn(steps, reset_num_timesteps=False, log_interval=None)
        return steps

    return {"value": warm_rate(work, seconds)}


def updates_rate(model, rows, seconds):
    """Rounds of updates on made-up steps, with the target network moved once a round."""
    buffer, random = model.replay_buffer, np.random.default_rng(0)
    for values in (buffer.observations, buffer.next_observations, buffer.rewards):
        values[:rows] = random.standard_normal(values[:rows].shape)
    buffer.actions[:rows] = random.integers(2, size=buffer.actions[:rows].shape)
    buffer.dones[199:rows:200], buffer.pos = 1, rows
    model.set_logger(Logger(None, []))
    if hasattr(model, "exploration_rate"):
        model.target_update_interval = 1  # DQN moves its target in `_on_step`, which here stands for a round's steps.

    def work():
        model.train(gradient_steps=model.gradient_steps, batch_size=model.batch_size)
        model._on_step()
        return model.gradient_steps

    return {"value": warm_rate(work, seconds)}
