"""Every kind of space that Headrace takes."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

OBSERVATIONS = {
    "scalar": Box(-5, 5, ()),
    "vector": Box(-3000, 3000, (3,)),
    "matrix": Box(0, 0.001, (2, 3)),
    "float16": Box(-100, 100, (3,), np.float16),
    "float64": Box(1e12, 1e12 + 1, (2,), np.float64),
    "int16": Box(-300, 300, (3,), np.int16),
    "int64": Box(2**40, 2**40 + 9, (2,), np.int64),
    "uint8": Box(0, 255, (5,), np.uint8),
    "uint32": Box(2**31, 2**32 - 1, (2,), np.uint32),
    "bool": Box(0, 1, (4,), np.bool_),
    "discrete": Discrete(40),
    "multi_binary": MultiBinary([2, 3]),
    "grey image": Box(0, 255, (9, 7), np.uint8),
    "channels last": Box(0, 255, (12, 10, 3), np.uint8),
    "channels first": Box(0, 255, (2, 48, 50), np.uint8),
}
# The keys include names that torch's exporter gives to values of its own.
OBSERVATIONS["dict"] = Dict(
    {"view": OBSERVATIONS["channels last"], "linear": Box(-1, 1, (2,)), "état 2": Discrete(3), "cat": MultiBinary(3)}
)
ACTIONS = {
    "discrete": Discrete(3),
    "many choices": Discrete(11),
    "box": Box(np.float32([0.1, -5000, 7]), np.float32([0.3, 20_000, 7])),
    "float64 matrix": Box(1e9, 1e9 + 1, (2, 2), np.float64),
    "scalar": Box(-2, 0, ()),
}
