"""Writes checkpoints to one location, sending only what it does not hold already."""

import hashlib
import logging
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from headrace_learner.checkpoints import contents
from headrace_learner.checkpoints.contents import Priorities
from headrace_learner.checkpoints.location import Location, Stamp
from headrace_learner.checkpoints.manifest import Checkpoint, CheckpointId, Ref, Segment, Summary
from headrace_learner.checkpoints.retention import to_keep
from headrace_learner.loop_settings import CheckpointSettings
from headrace_learner.replay.blocks import pack
from headrace_learner.replay.store import ReplayStore, StoreError
from headrace_learner.training.snapshot import Snapshot
from headrace_schemas.errors import MalformedError

logger = logging.getLogger(__name__)

# A last segment below this size is written again with the new blocks, so a trickle makes few objects.
_SMALL_SEGMENT_BYTES = 2**20
_MAX_PRIORITY_OBJECTS = 100


class Capture(NamedTuple):
    """A checkpoint in memory, but for its blocks, which never change and are read from the store."""

    summary: Summary
    snapshot: Snapshot
    marks: list[bytes]
    protected: Sequence[CheckpointId] = ()
    """Older ones that must not be pruned."""


class Writer:
    def __init__(self, location: Location, store: ReplayStore, settings: CheckpointSettings) -> None:
        self._location, self._store, self._settings = location, store, settings
        self._stamps: dict[str, Stamp] = {}
        # Objects that this process has read back, longest ago first.
        self._verified: dict[Ref, None] = {}
        self._segments: list[Segment] | None = None
        self._priorities: Priorities | None = None
        self._priority_refs: list[Ref] = []
        self.retired = False
        """Set when another writer may follow, whose new objects would look like strays."""
        self.known: dict[CheckpointId, Checkpoint] = {}

    def survey(self) -> list[CheckpointId]:
        """Bring `known` up to date, and return the checkpoints whose manifest is damaged."""
        known, damaged = {}, []
        for name in self._location.ids():
            try:
                known[name] = self.known.get(name) or self._location.read(name)
            except MalformedError:
                damaged.append(name)
        self.known = known
        return damaged

    def write(self, capture: Capture) -> None:
        """Returns once every object and the manifest have been read back; only then is anything pruned."""
        self.survey()
        self._choose_what_to_verify()
        checkpoint = Checkpoint(
            summary=capture.summary,
            segments=self._write_segments(capture.summary),
            state=self._put(contents.encode_state(capture.snapshot)),
            priorities=self._write_priorities(capture.snapshot),
            marks=tuple(map(self._put, capture.marks)),
        )
        self._location.write(checkpoint)
        self._verified = dict.fromkeys(filter(set(checkpoint.refs).__contains__, self._verified))
        self._stamps = self._location.objects()
        if not self.retired:
            self._prune({capture.summary.id, *capture.protected})

    def _choose_what_to_verify(self) -> None:
        """Objects that have been touched are read again, and so is one old one, for damage that leaves no trace."""
        before, self._stamps = self._stamps, self._location.objects()
        trusted = [
            ref
            for ref in self._verified
            if (stamp := self._stamps.get(ref.sha256))
            and stamp.size == ref.size
            and before.get(ref.sha256, stamp) == stamp
        ]
        self._verified = dict.fromkeys(trusted[1:])

    def _write_segments(self, summary: Summary) -> tuple[Segment, ...]:
        first, head = summary.progress.first_step, summary.totals.head
        if self._segments is None:
            self._segments = list(self.known[max(self.known)].segments) if self.known else []
        wanted = [s for s in self._segments if s.end.steps >= first and s.end.blocks <= head.blocks]
        if wanted and (wanted[0].first_step > first or not self._store.holds(wanted[-1].end)):
            wanted = []
        self._segments = segments = list(takewhile(lambda segment: self._intact(segment.ref), wanted))
        while (end := segments[-1].end if segments else None) != head and head.blocks:
            found = self._store.blocks_after(end) if end else self._store.blocks_from(first)
            blocks = [block for block in found if block.end.blocks <= head.blocks]
            if not blocks or self._store.start_of(blocks[0]) > (end.steps if end else first):
                raise StoreError(f"the store has already evicted the steps of checkpoint {summary.id}")
            merge = bool(segments) and self._small(segments[-1])
            if merge:
                blocks = contents.decode_blocks(self._location.get(segments[-1].ref)) + blocks
            segment = Segment(self._put(pack(blocks)), self._store.start_of(blocks[0]), blocks[-1].end)
            segments[len(segments) - merge :] = [segment]
        return tuple(segments)

    def _small(self, segment: Segment) -> bool:
        rows_bytes = (segment.end.steps - segment.first_step) * self._store.dtype.itemsize
        return max(rows_bytes, segment.ref.size) < _SMALL_SEGMENT_BYTES

    def _write_priorities(self, snapshot: Snapshot) -> tuple[Ref, ...]:
        if "priorities" not in snapshot.replay:
            return ()
        now, refs = Priorities(snapshot.progress.steps, snapshot.replay["priorities"]), self._priority_refs
        too_long = len(refs) >= _MAX_PRIORITY_OBJECTS or sum(ref.size for ref in refs) > 3 * now.values.nbytes
        if too_long or not all(map(self._intact, refs)):
            refs = []
        self._priority_refs = [
            *refs,
            self._put(contents.encode_priorities(now, self._priorities if refs else None)),
        ]
        self._priorities = now
        return tuple(self._priority_refs)

    def _put(self, data: bytes) -> Ref:
        ref = Ref(hashlib.sha256(data).hexdigest(), len(data))
        if ref not in self._verified and not (ref.sha256 in self._stamps and self._intact(ref)):
            self._location.put(ref, data)
            self._verified[ref] = None
        return ref

    def _intact(self, ref: Ref) -> bool:
        if ref not in self._verified:
            try:
                self._location.get(ref)
            except MalformedError as error:
                logger.error("%s; the new checkpoint gets its own copy", error)
                return False
            self._verified[ref] = None
        return True

    def _prune(self, spared: set[CheckpointId]) -> None:
        damaged = self.survey()
        created_at = {name: checkpoint.summary.created_at for name, checkpoint in self.known.items()}
        kept = to_keep(created_at, self._settings) | spared
        for name in [*damaged, *(self.known.keys() - kept)]:
            self._location.delete(name)
        self.known = {name: checkpoint for name, checkpoint in self.known.items() if name in kept}
        needed = {ref.sha256 for checkpoint in self.known.values() for ref in checkpoint.refs}
        for stray in self._stamps.keys() - needed:
            self._location.discard(stray)
