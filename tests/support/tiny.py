"""Tiny tasks, recorded through the SDK."""

import numpy as np
import torch

from headrace_agents.policy import open_session

CHOICE, LEVER = {"type": "discrete", "n": 3}, {"type": "box", "low": [10], "high": [30]}
SMALL = {"hidden": [32], "batch_size": 64, "learning_rate": 0.005}


def prepare(loop, action, steps, ratio=1.0, observation=None, **algorithm):
    """Gives an agent for a loop that has been started once."""
    spaces = {"observation": observation or {"type": "box", "shape": [2]}, "action": action}
    training = {"min_steps": steps, "replay_ratio": ratio} | loop.values.get("training", {})
    loop.configure(spaces=spaces, algorithm=SMALL | algorithm, training=training, kafka={"partitions": 1})
    loop.learn()
    return loop.agent(seed=0)


def learn_from(loop, agent):
    agent.flush()
    return loop.learn()


def actions_of(onnx, observations, **more):
    return open_session(onnx).run(["action"], {"observation": np.float32(observations), **more})[0]


def in_reward_units(assembly, values):
    return values.double() / assembly.state["scales.value_gain"] + assembly.state["scales.value_centre"]


@torch.no_grad()
def q_values(assembly, observations):
    """Of a discrete algorithm, in the units of the rewards."""
    features = assembly.inputs([torch.tensor(observations, dtype=torch.float32)])
    return in_reward_units(assembly, assembly.algorithm.policy.q(features)).numpy()
