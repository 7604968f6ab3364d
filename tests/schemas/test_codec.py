import io
import json
from importlib.resources import files
from unittest.mock import patch

import fastavro
import numpy as np
import pytest
from fastavro.schema import fingerprint, to_parsing_canonical_form
from gymnasium.spaces import Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace_agents.environments import from_gymnasium
from headrace_schemas import transitions
from headrace_schemas.errors import MalformedError
from headrace_schemas.framing import frame, unframe
from headrace_schemas.plain import episode_number
from headrace_schemas.spaces import MAX_OBSERVATION_BYTES, Space, Spaces
from headrace_schemas.steps import ARMS, find_faults, step_dtype
from headrace_schemas.transitions import MAX_MESSAGE_BYTES, TransitionCodec
from tests.support.kinds import ACTIONS, OBSERVATIONS
from tests.support.made_steps import SPACES, make_steps, numbered
from tests.support.plain_steps import plain

CODEC = TransitionCodec(SPACES)
BATCH = next(CODEC.encode(numbered(0, 2), bytes(16), 0, "a"))[0]
FLOATS = st.floats(width=32, allow_nan=False)
ANY_SPACES = st.builds(from_gymnasium, *(st.sampled_from(list(kinds.values())) for kinds in (OBSERVATIONS, ACTIONS)))


@given(ANY_SPACES, st.integers(0, 40), st.integers(1, 2000), st.integers(0, 2**32))
def test_any_rows_survive_being_split_into_messages(spaces, count, batch_bytes, seed):
    dtype = step_dtype(spaces)
    steps = np.frombuffer(bytearray(np.random.default_rng(seed).bytes(count * dtype.itemsize)), dtype)
    with patch.object(transitions, "BATCH_BYTES", batch_bytes):
        codec = TransitionCodec(spaces)
    messages = list(codec.encode(steps, b"p" * 16, 5, "å"))
    received = [codec.decode(message) for message, _ in messages]
    assert b"".join(part.rows for part in received) == steps.tobytes()
    assert [part[:3] for part in received] == [(b"p" * 16, 5 + n, "å") for n in range(len(messages))]
    assert [len(part.rows) for part in received] == [size * dtype.itemsize for _, size in messages]
    assert all(size == 1 or size * dtype.itemsize <= batch_bytes for _, size in messages)


@pytest.mark.parametrize(("values", "count"), [(1, 30_000), (MAX_OBSERVATION_BYTES // 4, 3)])
def test_full_messages_fit_kafkas_limit(values, count):
    spaces = Spaces.of((values,), 2)
    messages = list(TransitionCodec(spaces).encode(make_steps(count, spaces, applied=1), bytes(16), 0, "a" * 200))
    assert len(messages) == 3
    assert max(len(message) for message, _ in messages) < MAX_MESSAGE_BYTES


@given(
    st.fixed_dictionaries(
        {
            "episode": st.text(),
            **dict.fromkeys(["index", "event_time", "version", "rollout"], st.integers(-(2**63), 2**63 - 1)),
            **dict.fromkeys(["observation", "next_observation"], st.lists(FLOATS, min_size=2, max_size=2)),
            **dict.fromkeys(["terminated", "truncated"], st.booleans()),
            "action": st.integers(0, 2),
            "applied": st.none() | st.integers(0, 2),
            "arm": st.sampled_from(ARMS),
            "reward": st.floats(allow_nan=False),
            "probability": st.none() | FLOATS,
            "exploration": FLOATS,
        }
    )
)
def test_plain_and_packed_records_give_equal_rows(values):
    columns = values | {
        "episode": episode_number(values["episode"]),
        "arm": ARMS.index(values["arm"]),
        "applied": values["action"] if values["applied"] is None else values["applied"],
        "probability": np.nan if values["probability"] is None else values["probability"],
    }
    [(packed, _)] = CODEC.encode(make_steps(1, **columns), bytes(range(16)), 1, "a")
    assert CODEC.decode(frame("Transition", plain(**values))) == CODEC.decode(packed)


def test_an_episode_number_is_the_start_of_its_names_sha256():
    assert episode_number("abc").to_bytes(8, "little", signed=True).hex() == "ba7816bf8f01cfea"


@pytest.mark.parametrize("message", [BATCH, frame("Transition", plain())], ids=["packed", "plain"])
class TestDamage:
    def test_every_truncation_is_malformed(self, message):
        for length in range(len(message)):
            with pytest.raises(MalformedError):
                CODEC.decode(message[:length])

    @settings(max_examples=300)
    @given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 11), st.binary(max_size=11)), min_size=1, max_size=3))
    def test_mutations_give_whole_rows_or_malformed_error(self, message, edits):
        data = bytearray(message)
        for fraction, removed, added in edits:
            place = 10 + int(fraction * (len(data) - 10))
            data[place : place + removed] = added
        try:
            rows = CODEC.decode(bytes(data)).rows
        except MalformedError:
            return
        assert len(rows) % CODEC.dtype.itemsize == 0
        assert all(len(bad) for _, _, bad, _ in find_faults(np.frombuffer(rows, CODEC.dtype), SPACES))


def foreign(name, record):
    """Written with fastavro and the .avsc file alone."""
    schema = fastavro.parse_schema(json.loads(files("headrace_schemas").joinpath(f"avro/{name}.avsc").read_text()))
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, record)
    return b"\xc3\x01" + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO")) + body.getvalue()


def test_a_foreign_producer_may_leave_out_fields_with_defaults():
    required = dict(list(plain().items())[:12])
    [step] = np.frombuffer(CODEC.decode(foreign("Transition", required)).rows, CODEC.dtype)
    assert (step["applied"], step["version"], ARMS[step["arm"]]) == (1, 0, "baseline")
    assert np.isnan(step["probability"])


def tensor(key, dtype, shape):
    return {"key": key, "dtype": dtype, "shape": shape, "data": bytes(2 * np.zeros(shape, dtype).nbytes)}


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("Transition", "observation", {"camera": b"\0\1", "speed": [1.0]}),
        ("Transition", "next_observation", b"\0\1"),
        ("Transition", "observation", [1.0]),
        ("Transition", "mask", [True, False]),
        ("Transition", "action", [0.5]),
        ("Transition", "applied", [0.5]),
        ("Transition", "sequence", -1),
        ("TransitionBatch", "observation", [tensor("camera", "uint8", [4, 4]), tensor("speed", "float32", [1])]),
        ("TransitionBatch", "next_observation", [tensor(None, "uint8", [4, 4, 3])]),
        ("TransitionBatch", "mask", bytes(6)),
        ("TransitionBatch", "action", tensor(None, "float32", [1])),
        ("TransitionBatch", "reward", bytes(8)),
    ],
)
def test_what_the_schema_allows_and_this_loop_does_not_is_refused_by_field(name, field, value):
    record = plain() if name == "Transition" else unframe(BATCH, name)[1]
    message = foreign(name, record | {field: value})
    assert unframe(message, name)[1][field] == value
    with pytest.raises(MalformedError, match=f"^{field}: expected"):
        CODEC.decode(message)


@given(st.integers(1, 200), st.integers(1, 5000), st.integers(0, 2**32))
def test_interleaved_episodes_survive_with_their_observations_sent_once(count, batch_bytes, seed):
    steps = numbered(0, count)
    # Episodes are mixed at random, each keeping its own order, and some steps do not chain after all.
    random = np.random.default_rng(seed)
    steps[np.argsort(random.permutation(steps["episode"]), kind="stable")] = steps.copy()
    steps["next_observation"][random.random(count) < 0.2, 1] = -0.0
    with patch.object(transitions, "BATCH_BYTES", batch_bytes):
        codec = TransitionCodec(SPACES)
    messages = [message for message, _ in codec.encode(steps, bytes(16), 0, "a")]
    assert b"".join(codec.decode(message).rows for message in messages) == steps.tobytes()


def test_a_batch_carries_only_the_next_observations_that_no_other_step_has():
    steps = numbered(0, 20)[np.arange(20).reshape(2, 10).T.ravel()]
    record = unframe(next(TransitionCodec(SPACES).encode(steps, bytes(16), 0, "a"))[0], "TransitionBatch")[1]
    assert np.frombuffer(record["next_step"], "<i4").tolist() == [*range(2, 20), 1, -1]
    assert record["next_observation"][0]["data"] == steps["next_observation"][-1].tobytes()


def test_next_step_may_be_null_and_must_not_point_outside_the_message():
    steps, codec = numbered(0, 2), TransitionCodec(SPACES)
    record = unframe(next(codec.encode(steps, bytes(16), 0, "a"))[0], "TransitionBatch")[1]
    whole = [record["next_observation"][0] | {"data": steps["next_observation"].tobytes()}]
    in_full = frame("TransitionBatch", record | {"next_step": None, "next_observation": whole})
    assert codec.decode(in_full).rows == steps.tobytes()
    with pytest.raises(MalformedError, match="next_step: expected -1 to 1, got 2"):
        codec.decode(frame("TransitionBatch", record | {"next_step": np.array([2, -1], "<i4").tobytes()}))


@pytest.mark.parametrize("count", [-1, 2**31 - 1])
def test_a_false_count_is_refused(count):
    with pytest.raises(MalformedError, match=f"for {count} steps"):
        CODEC.decode(foreign("TransitionBatch", unframe(BATCH, "TransitionBatch")[1] | {"count": count}))


def test_an_oversized_message_is_refused_unread():
    with pytest.raises(MalformedError, match="expected at most 1048588 bytes"):
        CODEC.decode(bytes(MAX_MESSAGE_BYTES + 1))


RICH = from_gymnasium(OBSERVATIONS["dict"], ACTIONS["box"])
SEEN = {"view": bytes(range(120)) * 3, "linear": [0.5, -1.0], "état 2": [2.0], "cat": [1.0, 0.0, 1.0]}


def rich_step(**changes):
    record = plain(observation=SEEN, next_observation=SEEN, action=[0.2, 0.0, 7.0], probability=3.0) | changes
    codec = TransitionCodec(RICH)
    return np.frombuffer(codec.decode(frame("Transition", record)).rows, codec.dtype)


def test_a_plain_record_carries_a_dict_an_image_and_a_box_action():
    steps = rich_step(applied=[0.25, 1.0, 7.0])
    assert not list(find_faults(steps, RICH))
    assert (steps["observation"]["view"].tobytes(), steps["observation"]["état 2"]) == (SEEN["view"], [2])
    assert (steps["next_observation"]["cat"].tolist(), steps["applied"].tolist()) == ([[1, 0, 1]], [[0.25, 1, 7]])


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"observation": {"view": SEEN["view"]}}, "observation"),
        ({"observation": SEEN | {"view": b"\0"}}, r"observation\['view'\]"),
        ({"observation": SEEN | {"view": [256.0] * 360}}, r"observation\['view'\]"),
        ({"next_observation": SEEN | {"état 2": [0.5]}}, r"next_observation\['état 2'\]"),
        ({"action": 1}, "action"),
        ({"mask": [True]}, "mask"),
    ],
)
def test_a_plain_record_that_does_not_fit_is_refused_by_key(changes, field):
    with pytest.raises(MalformedError, match=f"^{field}: expected"):
        rich_step(**changes)


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"observation": SEEN | {"état 2": [3.0]}}, "observation['état 2']"),
        ({"next_observation": SEEN | {"cat": [0.0, 2.0, 0.0]}}, "next_observation['cat']"),
        ({"observation": SEEN | {"linear": [1e300, 0.0]}}, "observation['linear']"),
        ({"applied": [0.4, 0.0, 7.0]}, "applied"),
        ({"applied": [np.nan, 0.0, 7.0]}, "applied"),
    ],
)
def test_a_value_outside_its_space_is_a_fault_of_its_step(changes, field):
    assert [fault.field for fault in find_faults(rich_step(**changes), RICH)] == [field]


def test_masks_become_bits_and_must_allow_the_chosen_action():
    message = frame("Transition", plain(mask=[True, False, True], next_mask=[False] * 3))
    steps = np.frombuffer(CODEC.decode(message).rows, CODEC.dtype)
    assert (steps["mask"], steps["next_mask"]) == (0b101, 0)
    assert [fault.expected for fault in find_faults(steps, SPACES)] == ["one that the mask allows"]
    assert [fault.field for fault in find_faults(make_steps(1, next_mask=0b1000), SPACES)] == ["next_mask"]
    with pytest.raises(MalformedError, match="mask: expected at least one allowed action"):
        CODEC.decode(frame("Transition", plain(mask=[False] * 3)))


@given(st.integers(0, 2**32), st.integers(0, 3))
def test_a_dict_checked_at_once_has_the_faults_that_each_key_shows(seed, spoiled):
    random, kinds = np.random.default_rng(seed), [kind for key, kind in OBSERVATIONS.items() if key != "dict"]
    parts = [*(kind for kind in kinds if np.prod(kind.shape) < 9), Discrete(3), Discrete(300)]
    spaces = from_gymnasium(Dict({str(n): kind for n, kind in enumerate(parts)}), ACTIONS["discrete"])
    made = make_steps(3, spaces)
    for _ in range(spoiled):
        data = made.view(np.uint8).reshape(3, -1)
        place = random.integers(made.dtype.fields["observation"][1], made.itemsize)
        data[random.integers(3), place] = random.choice([1, 3, 0x7F, 0xFF])

    def faults():
        with np.errstate(invalid="ignore"):
            return [(fault.field, fault.rows.tolist()) for fault in find_faults(made, spaces)]

    with patch("headrace_schemas.steps._sound_dicts", return_value=False):
        expected = faults()
    assert faults() == expected


@given(st.sampled_from(["float32", "float64"]), st.lists(st.floats(allow_nan=False), min_size=2, max_size=2))
def test_a_plain_records_floats_are_rounded_as_numpy_rounds_them(dtype, values):
    codec = TransitionCodec(Spaces.checked([Space("box", dtype, (2,))], SPACES.action))
    [step] = np.frombuffer(codec.decode(frame("Transition", plain(observation=values))).rows, codec.dtype)
    with np.errstate(over="ignore"):
        assert step["observation"].tobytes() == np.array(values).astype(dtype).tobytes()
