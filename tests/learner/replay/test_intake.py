import math

import numpy as np
import pytest
from confluent_kafka import Message
from hypothesis import given
from hypothesis import strategies as st

from headrace_learner.replay.intake import Intake
from headrace_learner.replay.seen import Seen
from headrace_schemas.framing import frame
from headrace_schemas.records import OffsetRange
from headrace_schemas.transitions import TransitionCodec
from tests.support.made_steps import SPACES, make_trainer, numbered
from tests.support.plain_steps import plain


def sort(values):
    messages = [Message(topic="t", partition=2, offset=50 + n, value=value) for n, value in enumerate(values)]
    entry, rejections = Intake(SPACES).sort(2, messages, Seen(lambda _: None))
    return entry, np.frombuffer(entry.rows, TransitionCodec(SPACES).dtype), rejections


def packed(steps, sequence=0):
    return next(TransitionCodec(SPACES).encode(steps, bytes(16), sequence, "robot"))[0]


@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_one_nan_ruins_the_network(kind):
    if kind == "plain":
        bad = {10: {"observation": [math.nan, 0]}, 500: {"reward": math.inf}, 900: {"next_observation": [0, 1e300]}}
        values = [frame("Transition", plain(sequence=n, index=n, **bad.get(n, {}))) for n in range(1003)]
        expected = [(60, (0,), "observation"), (550, (0,), "reward"), (950, (0,), "next_observation")]
    else:
        steps = numbered(0, 1003)
        steps["observation"][10, 0], steps["reward"][[500, 900]] = math.nan, [math.inf, 1e300]
        values = [packed(steps[:600]), packed(steps[600:], 1)]
        expected = [(50, (10,), "observation"), (50, (500,), "reward"), (51, (300,), "reward")]
    entry, stored, rejections = sort(values)
    assert sorted((r.offset, r.steps, r.reason.partition(": expected finite")[0]) for r in rejections) == expected
    assert (len(stored), entry.rejected) == (1000, 3)
    trainer = make_trainer(None)
    trainer.admit(stored)
    assert math.isfinite(trainer.train(32))
    assert np.isfinite(trainer.working_set.links.recent_returns).all()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("action", 3),
        ("applied", -1),
        ("terminated", 2),
        ("probability", 0),
        ("exploration", 2),
        ("index", -1),
        ("arm", 4),
    ],
)
def test_a_value_out_of_range_costs_only_its_step(field, value):
    steps = numbered(0, 3)
    steps[field][1] = value
    _, stored, [rejection] = sort([packed(steps)])
    assert stored.tobytes() == steps[[0, 2]].tobytes()
    assert (rejection.reason.split(":")[0], rejection.steps, rejection.agent) == (field, (1,), "robot")


def test_garbage_and_duplicates_are_counted_and_their_offsets_passed():
    message = packed(numbered(0, 20))
    entry, stored, rejections = sort([None, message, b"{}", message])
    assert (entry.source, entry.rejected, entry.duplicates, entry.episodes) == (OffsetRange(2, 50, 54), 2, 1, 2)
    assert len(stored) == 20
    assert [(rejection.offset, rejection.payload) for rejection in rejections] == [(50, b""), (52, b"{}")]


@given(st.lists(st.lists(st.tuples(st.sampled_from([b"a", b"b"]), st.integers(0, 15)))))
def test_seen_agrees_with_a_set_across_batches(batches):
    marks, twin = {}, set()
    for batch in batches:
        seen = Seen(marks.get)
        for identity in batch:
            assert seen.add(*identity) == (identity not in twin)
            twin.add(identity)
        marks |= seen.marks()
    intervals = sum((producer, sequence - 1) not in twin for producer, sequence in twin)
    assert sum(map(len, marks.values())) == 16 * intervals
