"""Steps, stores and trainers for tests that need no broker."""

import numpy as np
import torch

from headrace_learner.replay.blocks import Entry
from headrace_learner.settings import Recipe
from headrace_learner.training.trainer import Trainer
from headrace_schemas.records import OffsetRange
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import ends_episode, step_dtype

SPACES = Spaces.of((2,), 3)
CPU = torch.device("cpu")


def make_steps(count, spaces=SPACES, **columns):
    steps = np.zeros(count, step_dtype(spaces))
    for name, values in ({"probability": 1} | columns).items():
        steps[name] = values
    return steps


def numbered(first, end, spaces=SPACES):
    """Episodes of ten steps. An observation's first value is the step's number divided by 1,024."""
    numbers = np.arange(first, end)
    action = numbers % spaces.action.n
    columns = {"episode": numbers // 10, "index": numbers % 10, "terminated": numbers % 10 == 9}
    steps = make_steps(len(numbers), spaces, action=action, applied=action, reward=np.sin(numbers), **columns)
    steps["observation"][:, 0], steps["next_observation"][:, 0] = numbers / 1024, (numbers + 1) / 1024
    return steps


def numbers_in(working_set, slots):
    """Which `numbered` steps these slots hold."""
    observation = working_set.table.gather(slots, torch.ones(slots.shape), 1, 1.0).observation[0]
    return (observation[..., 0] * 1024).long().flatten().numpy()


def source_of(steps):
    return lambda span: [steps[span.start : span.stop]]


def append(store, steps, partition=0, marks=None):
    bookmark = store.totals.bookmarks.get(partition)
    offset = bookmark.offset if bookmark else 0
    entry = Entry(OffsetRange(partition, offset, offset + 1), 7, steps.tobytes(), int(ends_episode(steps).sum()))
    store.append([entry], marks or {})


def make_trainer(source, spaces=SPACES, **recipe):
    return Trainer(spaces, Recipe.model_validate(recipe), CPU, source)


def as_bytes(snapshot):
    """A form of a snapshot that compares bit for bit."""
    return snapshot.progress, {name: value.tobytes() for name, value in (snapshot.algorithm | snapshot.replay).items()}


def flip_byte(path, place=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if place is None else place] ^= 0xFF
    path.write_bytes(data)
