"""A checkpoint of some ranks, resumed by another number of them."""

import shutil
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_learner.alerts import Alerts
from headrace_learner.checkpoints import catalog, contents
from headrace_learner.checkpoints.location import locations
from headrace_learner.checkpoints.manifest import CheckpointId, Summary
from headrace_learner.checkpoints.recovery import recover, store_path
from headrace_learner.checkpoints.writer import Capture, Writer
from headrace_learner.ranks.seat import Seat
from headrace_learner.replay.blocks import Cursor
from headrace_learner.replay.seen import Seen, united
from headrace_learner.training.trainer import Trainer
from headrace_schemas.records import Position
from tests.support.made_steps import CPU, SPACES, append, numbered
from tests.support.saved_run import PRODUCER, settings_in

PARTITIONS, BLOCKS = 6, 30


def save(settings, seat, name, blocks=range(0), admitted=None):
    """Resume, store this rank's share of `blocks` of 10 steps, and write its part of a checkpoint."""
    store, resumed, snapshot, *_ = recover(settings, SPACES, Alerts(), seat=seat, at_most=CheckpointId(name[0] - 1, 9))
    with store:
        trainer, cursor = Trainer(SPACES, settings.recipe, CPU, store.rows), resumed.cursor if resumed else Cursor()
        if snapshot:
            trainer.restore(snapshot)
        for block in filter(lambda block: seat.owns(block % PARTITIONS), blocks):
            seen = Seen(store.mark)
            seen.add(PRODUCER, block)
            append(store, steps := numbered(10 * block, 10 * block + 10), block % PARTITIONS, seen.marks())
            if admitted is None or block < admitted:
                trainer.admit(steps)
                cursor = store.totals.head
        snapshot, recipe = trainer.snapshot(), settings.recipe.model_dump_json()
        facts = Position(*name), SPACES, recipe, snapshot.progress, cursor, store.totals, 1
        marks = contents.encode_marks(store.marks_now()())
        writer = Writer(locations(settings)[0].of_rank(seat), store, settings.checkpoints)
        writer.write(Capture(Summary(CheckpointId(*name), 0, *facts, seat=seat), snapshot, marks))


def resumed(settings, seat):
    """Its summary, the numbers of the steps that it holds, and whether it knows every message."""
    found = recover(settings, SPACES, Alerts(), seat=seat)
    with closing(found.store) as store:
        pieces = store.rows(range(found.summary.progress.first_step, store.totals.head.steps))
        numbers = [round(1024 * value) for steps in pieces for value in steps["observation"][:, 0]]
        return found.summary, numbers, not any(Seen(store.mark).add(PRODUCER, block) for block in range(BLOCKS))


@pytest.mark.parametrize("counts", [(2, 1), (1, 3), (3, 2, 1), (2, 8, 2)])
def test_every_step_offset_and_counter_reaches_the_rank_that_owns_it(tmp_path, counts):
    settings = settings_in(tmp_path)
    for branch, ranks in enumerate(counts[:-1], 1):
        for rank in range(ranks):
            save(settings, Seat(rank, ranks), (branch, 1), range(BLOCKS * (branch == 1)), admitted=21)
    seats = [Seat(rank, counts[-1]) for rank in range(counts[-1])]
    summaries, held, known = zip(*(resumed(settings, seat) for seat in seats), strict=True)

    for seat, summary, numbers in zip(seats, summaries, held, strict=True):
        assert sorted(numbers) == [n for n in range(10 * BLOCKS) if seat.owns(n // 10 % PARTITIONS)]
        assert all(number < 210 for number in numbers[: summary.cursor.steps])
        assert {n: mark.offset for n, mark in summary.totals.bookmarks.items()} == dict.fromkeys(
            filter(seat.owns, range(PARTITIONS)), BLOCKS // PARTITIONS
        )
    assert all(known)
    assert sum(summary.progress.steps for summary in summaries) == 210
    assert sum(summary.totals.episodes for summary in summaries) == BLOCKS
    assert sum(summary.progress.credit for summary in summaries) == pytest.approx(210 / 4)


def test_evicted_steps_stay_counted_and_the_oldest_of_all_ranks_come_first(tmp_path):
    settings = settings_in(tmp_path, replay={"capacity": 95})
    for rank in range(2):
        save(settings, Seat(rank, 2), (1, 1), range(BLOCKS))
    summary, numbers, _ = resumed(settings, Seat())

    assert (summary.totals.head.steps, summary.progress.first_step, len(numbers)) == (300, 110, 190)
    assert numbers[:10] == [105, 106, 107, 108, 109, 115, 116, 117, 118, 119]
    assert numbers[10:] == list(range(120, 300))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_lost_store_is_filled_again_for_a_rank_that_was_dealt_no_block(tmp_path, rank):
    settings, seat = settings_in(tmp_path, replay={"capacity": 10}), Seat(rank, 3)
    save(settings, Seat(), (1, 1), range(BLOCKS))
    for other in range(3):
        save(settings, Seat(other, 3), (2, 1))
    shutil.rmtree(store_path(settings, seat))
    summary, numbers, known = resumed(settings, seat)

    assert (numbers, known, list(summary.totals.bookmarks)) == ([], True, [rank, rank + 3])


def test_a_checkpoint_that_lacks_a_part_is_passed_over_and_a_rollback_takes_all_parts(tmp_path):
    settings = settings_in(tmp_path)
    for name, ranks, blocks in (((1, 1), [0, 1], range(10)), ((2, 1), [0, 1], range(10, 20)), ((3, 1), [1], range(0))):
        for rank in ranks:
            save(settings, Seat(rank, 2), name, blocks)

    assert [resumed(settings, seat)[0].id for seat in (Seat(0, 2), Seat(1, 2))] == [(2, 1), (2, 1)]
    assert catalog.restore(settings, None, 15, lambda _: None).progress.steps == 100
    assert resumed(settings, Seat())[1] == list(range(100))


@given(st.lists(st.sets(st.integers(0, 30)), min_size=1, max_size=4))
def test_united_marks_know_what_any_of_them_knew(sequences):
    marks = []
    for numbers in sequences:
        seen = Seen(lambda _: None)
        for number in numbers:
            seen.add(PRODUCER, number)
        marks.append(seen.marks().get(PRODUCER, b""))
    new = np.array([Seen(lambda _: united(marks)).add(PRODUCER, number) for number in range(32)])

    assert set(np.flatnonzero(~new)) == set().union(*sequences)
