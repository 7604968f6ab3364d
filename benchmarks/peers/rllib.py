"""RLlib's DQN, with the settings of its tuned example for CartPole, which Ray's wheel leaves out."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import ray
import torch
from ray.rllib.algorithms.dqn import DQNConfig

from benchmarks.peers.answering import answer
from benchmarks.targets import Race


@contextmanager
def _local_ray():
    with tempfile.TemporaryDirectory() as folder:
        # Unless this file says where it runs, Ray asks the clouds' metadata addresses, even with usage reports off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ["HOME"] = folder
        with ray.init("local", include_dashboard=False, num_gpus=0, object_store_memory=2**28, _temp_dir=folder):
            yield


def _algorithm(env, seed):
    """Of the example's values, those that differ from DQN's defaults. It asks for no remote workers."""
    config = DQNConfig().environment(env).debugging(seed=seed)
    config.training(train_batch_size_per_learner=32, n_step=(2, 5), epsilon=[(0, 1.0), (10_000, 0.02)])
    layers = {"fcnet_hiddens": [256], "head_fcnet_hiddens": [256], "fcnet_activation": "tanh"}
    biases = dict.fromkeys(["fcnet_bias_initializer", "head_fcnet_bias_initializer"], "zeros_")
    return config.rl_module(model_config=layers | biases).build_algo()


def _iterate(algorithm):
    """About 1,000 steps. Gives the total so far."""
    return int(algorithm.train()["num_env_steps_sampled_lifetime"])


@_local_ray()
def to_target(env, target, seed, cap):
    algorithm = _algorithm(env, seed)

    @torch.no_grad()
    def policy(seen):
        return algorithm.get_module().forward_inference({"obs": torch.from_numpy(seen)})["actions"].numpy()

    race = Race(policy, env, target, seed, cap)
    race.start()
    while race.goes_on(_iterate(algorithm)):
        pass
    result = race.result()
    algorithm.stop()
    return result


if __name__ == "__main__":
    answer(to_target)
