"""Works out docs/wire-vectors.json with the Python SDK's own code. `python -m tests.support.wire_vectors` writes it."""

import io
import json
import math
from importlib.resources import files
from pathlib import Path

import fastavro
import msgspec
import numpy as np

from headrace_agents.exploration import bounded_noise, epsilon_greedy
from headrace_schemas.arms import draw_arm
from headrace_schemas.control import Control, obeying
from headrace_schemas.decisions import shard_of
from headrace_schemas.framing import frame, unframe
from headrace_schemas.plain import episode_number, plain_row
from headrace_schemas.records import Rollout, VersionRef, encode
from headrace_schemas.spaces import Space, Spaces
from headrace_schemas.steps import ARMS
from headrace_schemas.transitions import TransitionCodec
from tests.schemas.test_records import RECORDS
from tests.support.plain_steps import plain

PATH = Path(__file__).parents[2] / "docs" / "wire-vectors.json"
VECTOR = Spaces.of((2,), 10)
BOX = Space("box", "float32", (3,), low=(0.1, -5.0, 7.0), high=(0.3, 20.0, 7.0))
DICT = Spaces.checked(
    [Space("box", "uint8", (2, 2), key="camera"), Space.discrete(4, "état"), Space("box", "float64", key="watts")], BOX
)
SEEN = {"camera": [0, 1, 128, 255], "watts": [1e12 + 0.5], "état": [3]}
ROLLOUT = Rollout(1, 2, VersionRef(3, 4), 0.5, 5, 6, VECTOR, VersionRef(7, 8), 0.25, control=2)


class Draws:
    """Stands in for `random.Random`, with given uniform numbers."""

    def __init__(self, draws):
        self.random = iter(draws).__next__

    def choice(self, options):
        return options[int(self.random() * len(options))]

    def uniform(self, low, high):
        return low + (high - low) * self.random()


def schema(name):
    return json.loads(files("headrace_schemas").joinpath("avro", f"{name}.avsc").read_text())


def record(name, message):
    text = io.StringIO()
    fastavro.json_writer(text, fastavro.parse_schema(schema(name)), [unframe(message, name)[1]])
    return {"record": name, "fields": json.loads(text.getvalue()), "hex": message.hex()}


def records():
    steps = [
        plain(),
        plain(observation=np.float32([1, 2]).tobytes(), applied=2, mask=[False, True, True], probability=None),
        plain(observation={"watts": [0.5]}, next_observation={"watts": [1.5]}, action=[0.25], applied=[0.5]),
    ]
    messages = [("Transition", frame("Transition", step)) for step in steps]
    messages.append(("TransitionBatch", bytes.fromhex(batches()[0]["hex"])))
    return [record(*message) for message in messages + [(type(one).__name__, encode(one)) for one in RECORDS]]


def batch(spaces, steps):
    codec = TransitionCodec(spaces)
    rows = np.frombuffer(b"".join(plain_row(step, spaces) for step in steps), codec.dtype)
    shared = {key: steps[0][key] for key in ("producer_id", "sequence", "agent")}
    [(message, _)] = codec.encode(rows, *shared.values())
    listed = [
        {key: value for key, value in step.items() if key not in shared} | {"episode": str(row["episode"])}
        for step, row in zip(steps, rows, strict=True)
    ]
    shared["producer_id"] = shared["producer_id"].hex()
    return {"spaces": msgspec.to_builtins(spaces), **shared, "steps": listed, "hex": message.hex()}


def batches():
    odd = [bool(action % 2) for action in range(10)]
    discrete = [
        plain(terminated=False, mask=odd, action=9, arm="compared"),
        plain(episode="f", observation=[3, 4], next_observation=[5, 6], applied=2, probability=None, arm="baseline"),
        plain(index=3, observation=[-2, 0], next_observation=[7, 8], terminated=False, truncated=True, next_mask=odd),
    ]
    box = plain(observation=SEEN, next_observation=SEEN | {"état": [0]}, action=[0.2, -5, 7], probability=12.5)
    return [batch(VECTOR, discrete), batch(DICT, [box | {"arm": "live"}])]


def unreadable_rollouts():
    good = encode(ROLLOUT)
    cases = {
        "empty": b"",
        "a schema registry's framing": b"\0\0\0\0\1" + good[10:],
        "another record": encode(Control()),
        "cut short": good[:-1],
        "a byte follows": good + b"\0",
    }
    return [{"why": why, "hex": message.hex()} for why, message in cases.items()]


def arms():
    episodes = [0, 1, -1, 2**63 - 1, -(2**63), episode_number("e")]
    return [
        {"candidate": candidate, "share": share, "episode": str(episode), "segment": segment}
        | {"arm": ARMS[draw_arm(candidate, share, episode, segment)]}
        for candidate, share, segment in [(7, 0.05, 0), (7, 0.5, 0), (7, 0.25, 1), (2**40, 0.25, 3)]
        for episode in episodes
    ]


def orders():
    older = VersionRef(1, 0)
    controls = [
        Control(3),
        Control(3, None, paused=True),
        Control(2, older),
        Control(3, older),
        Control(2, older, paused=True),
        Control(3, VersionRef(0, 0), proven=False),
    ]
    return [
        {"rollout": encode(ROLLOUT).hex(), "control": encode(control).hex()}
        | {"live": run.live.version, "proven": run.proven, "candidate": run.candidate and run.candidate.version}
        for control in controls
        for run in [obeying(ROLLOUT, control)]
    ]


def discrete_exploration():
    cases = []
    for mask in (None, [False, True, False, True]):
        for level, draws in [(0.0, [0.0]), (0.2, [0.5]), (0.2, [0.1, 0.3]), (0.2, [0.1, 0.9]), (1.0, [0.9, 0.6])]:
            action, chance = epsilon_greedy(1, [n for n in range(4) if not mask or mask[n]], level, Draws(draws))
            given = {"n": 4, "mask": mask, "greedy": 1, "level": level, "draws": draws}
            cases.append(given | {"action": action, "probability": chance})
    return cases


def box_exploration():
    cases = []
    for level, draws in [(0.0, []), (0.1, [0.25, 0.5]), (1.0, [0.0, 0.75]), (1.0, [1 - 2**-40, 0.0])]:
        greedy = [0.25, 19.0, 7.0]
        action, density = bounded_noise(greedy, BOX, level, Draws(draws))
        given = {"space": msgspec.to_builtins(BOX), "greedy": greedy, "level": level, "draws": draws}
        cases.append(
            given | {"action": np.float32(action).tolist(), "probability": None if math.isnan(density) else density}
        )
    return cases


def text():
    """A line for each case."""
    listed = records()
    ids = ["", "e", "3f2b8c1e-0a4d-4e57-9b1c-6d7e8f901234", "état 🙂"]
    sections = {
        "records": listed,
        "batches": batches(),
        "unreadable_rollouts": unreadable_rollouts(),
        "ids": [{"id": id, "episode": str(episode_number(id)), "decisions_partition": shard_of(id)} for id in ids],
        "orders": orders(),
        "arms": arms(),
        "discrete_exploration": discrete_exploration(),
        "box_exploration": box_exploration(),
    }
    headers = json.dumps(dict(sorted((one["record"], one["hex"][:20]) for one in listed)), indent=2)
    parts = [f'"headers": {headers}']
    parts += [f'"{name}": [\n  ' + ",\n  ".join(map(json.dumps, cases)) + "\n]" for name, cases in sections.items()]
    return "{\n" + ",\n".join(parts) + "\n}\n"


if __name__ == "__main__":
    PATH.write_text(text())
