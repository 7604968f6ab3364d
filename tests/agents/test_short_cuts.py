"""Each quick way through the SDK gives what the full way gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_agents import HeadraceError, InputError
from headrace_agents.packing import _Part
from headrace_schemas.spaces import Space
from headrace_schemas.steps import MAX_MAGNITUDE


def outcome(pack, value):
    try:
        return pack("observation", value)
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_are_taken_or_refused_alike_whatever_their_top_bits(dtype):
    part, size = _Part(Space("box", dtype, (2, 2))), np.dtype(dtype).itemsize
    outcomes = set()
    for top in range(256):
        for rest in (b"\x00", b"\x7f", b"\xff"):
            values = np.ones((2, 2), dtype)
            values.T.flat[top % 4] = np.frombuffer(rest * (size - 1) + bytes([top]), dtype)[0]
            with np.errstate(invalid="ignore"):
                quick = outcome(part.pack, values.T)
                assert quick == outcome(part.pack_checked, values.T)
            outcomes.add(type(quick))
    assert outcomes == {bytes, str}


@given(
    st.sampled_from(
        [
            *(Space("box", dtype, shape) for dtype in ("float32", "float64", "int8") for shape in ((), (1,), (2,))),
            Space.discrete(3),
            Space("multi_binary", "int8", (1,)),
        ]
    ),
    st.floats() | st.integers(-2, 4) | st.booleans() | st.sampled_from([MAX_MAGNITUDE, -MAX_MAGNITUDE - 1]),
)
def test_a_bare_number_is_taken_or_refused_alike(space, value):
    part = _Part(space)
    assert outcome(part.pack, value) == outcome(part.pack_checked, value)


def test_a_plain_record_gives_the_row_of_one_that_names_its_applied_action(stand_in, agent):
    seen = np.arange(20, dtype=np.float32).reshape(5, 4)
    for ending in ((True, False), (False, True)):
        for applied in (None, 1):
            episode = agent.episode(seen[0])
            episode.record(1, seen[1], 0.5, applied=applied)
            for wrong in ((9, seen[2], 1.0), (1, seen[2] * np.nan, 1.0), (1, seen[2], np.inf), (1, seen[2], 1.0, 2)):
                with pytest.raises(InputError):
                    episode.record(*wrong, applied=applied)
            episode.record(1, seen[2], -1, next_mask=[0, 1, 1])
            episode.record(1, seen[3], 2.0, applied=applied)
            episode.record(1, seen[4], 3.0, *ending, applied=applied)
            assert (episode.steps, episode.done) == (4, True)
    left_open = agent.episode(seen[0])
    agent.close()
    with pytest.raises(HeadraceError, match="closed"):
        left_open.record(1, seen[1], 0.5)
    steps = stand_in.steps().copy().reshape(2, 2, 4)
    assert steps["event_time"].all()
    steps["episode"] = steps["event_time"] = 0
    assert steps[:, 0].tobytes() == steps[:, 1].tobytes()
    assert steps["mask"][0, 0].ravel().tolist() == [0, 0, 0b110, 0]


def test_one_action_through_bound_buffers_is_that_of_a_batch_from_any_thread(agent):
    policy = agent.serving.policy
    size = policy.spaces.observation[0].size
    rows = np.random.default_rng(0).standard_normal((2000, size), np.float32)
    with ThreadPoolExecutor(4) as pool:
        singly = list(pool.map(lambda row: policy.best(row.tobytes(), None), rows))

    assert singly == policy.greedy(rows.tobytes()).tolist()
    assert len(set(singly)) > 1
