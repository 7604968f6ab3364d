"""A checkpoint has a part for each rank. These put parts together, and deal them out to another number of ranks."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from headrace_learner.checkpoints import contents
from headrace_learner.checkpoints.location import Location
from headrace_learner.checkpoints.manifest import Checkpoint, Summary
from headrace_learner.ranks.seat import Seat
from headrace_learner.replay.blocks import Block, Cursor, Totals
from headrace_learner.replay.seen import united
from headrace_learner.replay.store import ReplayStore
from headrace_learner.training.snapshot import Progress, Snapshot


class Part(NamedTuple):
    location: Location
    checkpoint: Checkpoint

    @property
    def summary(self) -> Summary:
        return self.checkpoint.summary


def whole(summaries: list[Summary]) -> Summary:
    """As a lone learner would have had it, but for the cursor."""
    progress, totals = Progress.of([one.progress for one in summaries]), Totals.of([one.totals for one in summaries])
    return replace(summaries[0], progress=progress, totals=totals)


def fill(store: ReplayStore, parts: list[Part], seat: Seat) -> tuple[Summary, Snapshot]:
    """Fill an empty store from a rank's own part, or from all the parts of another number of ranks."""
    if parts[0].summary.seat != seat:
        return _deal(store, parts, seat)
    snapshot = contents.read_snapshot(*parts[0])
    store.fill(contents.read_blocks(*parts[0]), contents.read_marks(*parts[0]), parts[0].summary.totals)
    return parts[0].summary, snapshot


def _deal(store: ReplayStore, parts: list[Part], seat: Seat) -> tuple[Summary, Snapshot]:
    """The result depends only on the checkpoint. Rank 0 inherits the counters, and priorities start level."""
    summary = whole([part.summary for part in parts])
    totals, progress = summary.totals, summary.progress
    if seat.rank:
        totals = Totals(topic_id=totals.topic_id, exclusions=totals.exclusions)
        progress = replace(progress, first_step=0, episodes=0)
    bookmarks = {partition: mark for partition, mark in summary.totals.bookmarks.items() if seat.owns(partition)}
    cursor = head = Cursor(progress.first_step)

    def renumbered() -> Iterator[Block]:
        nonlocal cursor, head
        held = (_by_age(part, store.dtype.itemsize) for part in parts)
        for age, block in heapq.merge(*held, key=lambda pair: pair[0]):
            if seat.owns(block.source.partition):
                head = head.after(block.source, len(block.rows) // store.dtype.itemsize)
                cursor = head if age <= 1 else cursor
                yield replace(block, end=head)

    marks = defaultdict(list)
    for part in parts:
        for producer_id, mark in contents.read_marks(*part).items():
            marks[producer_id].append(mark)
    store.fill(renumbered(), {producer_id: united(several) for producer_id, several in marks.items()}, totals)
    store.amend(head=head, bookmarks=bookmarks)
    store.sync()
    held, all_held = cursor.steps - progress.first_step, summary.progress.steps - summary.progress.first_step
    progress = replace(progress, steps=cursor.steps, credit=progress.credit * held / max(all_held, 1))
    weights = contents.read_state(*parts[0])["algorithm"]
    return replace(summary, progress=progress, cursor=cursor, totals=store.totals), Snapshot(progress, weights, {})


def _by_age(part: Part, step_bytes: int) -> Iterator[tuple[float, Block]]:
    """Blocks that can still be drawn, each with its place from 0 to 1; and at 2 those that were not admitted yet."""
    first, cursor = part.summary.progress.first_step, part.summary.cursor
    for block in contents.read_blocks(*part):
        if block.end.blocks > cursor.blocks:
            yield 2.0, block
        elif (kept := block.end.steps - first) > 0:
            yield kept / (cursor.steps - first), replace(block, rows=block.rows[-kept * step_bytes :])
