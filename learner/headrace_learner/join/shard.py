"""One partition of the decisions topic, joined. What it gives is a function of the log and nothing else.

So its state needs no backup. A new owner reads the log again from a time that the last commit names, and discards
what that gives until it reaches the committed place.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from headrace_learner.join.cache import JoinCache, Table
from headrace_learner.join.output import Output
from headrace_learner.join.rows import Rows
from headrace_learner.join.stitching import Stitcher, StitcherState
from headrace_learner.join.timing import needed_from
from headrace_learner.join.windows import Windows, WindowsState
from headrace_schemas.decisions import Events, Forwarded, Place, Recent, Rules, ShardProgress, Tick, Unjoined
from headrace_schemas.errors import MalformedError
from headrace_schemas.records import decode

_RECENT_REWARDS, _RECENT_MILLISECONDS = 200, 1_800_000
_RECENT_COUNTS = ("rewards", "late", "unmatched", "malformed")
_KINDS: tuple[type[Events | Forwarded | Tick], ...] = Events, Forwarded, Tick


class _State(Struct):
    topic_id: str
    offset: int = 0
    clock: int = 0
    windows: WindowsState = field(default_factory=WindowsState)
    stitcher: StitcherState = field(default_factory=StitcherState)

    @property
    def place(self) -> Place:
        return Place(self.offset, self.windows.closed, self.stitcher.stitched)


def prefix_of(shard: int) -> bytes:
    return bytes([shard])


class Shard:
    def __init__(self, cache: JoinCache, rows: Rows, topic_id: str, committed: ShardProgress, rules: Rules) -> None:
        """`rules` apply from the next message on. What came before is replayed under those that it had."""
        self.number, self.committed, prefix = committed.shard, committed, prefix_of(committed.shard)
        self._saved = Table(cache, prefix + b"s", _State)
        state = self._saved.get("")
        usable = state and state.topic_id == topic_id and state.place <= committed.place
        self.cached = bool(state and usable and state.clock >= committed.replay_from)
        """Whether reading goes on from `offset`. If not, it starts at the time `committed.replay_from`."""
        if not (state and self.cached):
            cache.wipe(prefix)
            state = _State(topic_id)
        self._state, self.output = state, Output(self.number)
        self._windows = Windows(cache, prefix, state.windows, rows, self.output)
        self._stitcher = Stitcher(cache, prefix, state.stitcher, rows, self.output)
        self.replaying = state.place < committed.place
        self._rules = committed.rules
        if not self._rules or astuple(self._rules[-1])[2:] != astuple(rules)[2:]:
            offset, since = committed.place.offset + bool(self._rules), committed.place.closed
            self._rules += (replace(rules, offset=offset, since=since),)
            self.committed = replace(committed, recent=())

    @property
    def place(self) -> Place:
        return self._state.place

    @property
    def idle(self) -> bool:
        """Whether nothing here waits for time to pass."""
        return self._windows.idle and self._stitcher.idle

    @property
    def forwarded_through(self) -> int:
        """By the shard that is furthest behind."""
        return min(self._state.stitcher.forwarded)

    def handle(self, offset: int, time: int, value: bytes | None, trace: str = "") -> Iterator[int]:
        """Yields how much work was done, wherever a commit may come. One message can close a great many windows."""
        rules = next((rules for rules in reversed(self._rules) if rules.offset <= offset), self._rules[0])
        if self.replaying and offset >= (place := self.committed.place).offset:
            # The oldest events of a replay lack their past, so it may not have got as far as the commit had.
            closing = self._windows.close_through(place.closed, rules)
            for work in chain(closing, self._stitcher.stitch_through(place.stitched, rules)):
                self.output.clear()
                yield work
            self._state.offset = offset
            self.replaying = False
        for work in self._handle(offset, time, value, rules, trace):
            if self.replaying:
                self.output.clear()
                self.replaying = self.place != self.committed.place
            yield work

    def _handle(self, offset: int, time: int, value: bytes | None, rules: Rules, trace: str) -> Iterator[int]:
        state, work = self._state, 1
        if time > state.clock:
            self._windows.move_clock(state.clock, time, rules)
        state.offset, state.clock = offset, max(state.clock, time)
        yield from self._windows.advance(rules)
        try:
            record = decode(value, *_KINDS)
        except MalformedError as error:
            self.output.refuse(Unjoined("malformed", f"offset {offset}: {error}", self.number))
        else:
            if isinstance(record, Events):
                self._windows.take(record, state.clock, rules, trace)
                work += len(record.decisions) + len(record.outcomes) + len(record.endings)
            elif isinstance(record, Forwarded):
                self._stitcher.take(record.pieces, trace)
                work += len(record.pieces)
            else:
                yield from self._stitcher.advance(record, state.clock, rules)
        state.offset = offset + 1
        yield work

    def progress(self) -> ShardProgress:
        """To be committed with `output`."""
        before, output = self.committed, self.output
        if self.replaying:
            return before
        counts = Counter(before.counts) + output.counts
        counts["transitions"] += len(output.stitched) + len(output.alone)
        has_episodes = self._stitcher.has_episodes
        replay_from = max(
            before.replay_from, min(needed_from(self.place, rules, has_episodes) for rules in self._rules)
        )
        # Rules are dropped once later ones have been in force since before anything that a rebuild reads.
        first = max((n for n, rules in enumerate(self._rules) if rules.since + rules.window < replay_from), default=0)
        return ShardProgress(self.number, self.place, replay_from, self._rules[first:], dict(counts), self._recent())

    def take_changes(self, committed: ShardProgress) -> Iterator[tuple[bytes, Any]]:
        """For the cache, once `committed` is."""
        if not self.replaying:
            self.committed, self._rules = committed, committed.rules
        self.output.clear()
        self._saved.changed[""] = self._state
        tables: list[Table[Any]] = [self._saved, *self._windows.tables, *self._stitcher.tables]
        return chain.from_iterable([table.take_changes() for table in tables])

    def _recent(self) -> tuple[Recent, ...]:
        now = self._state.clock
        *older, newest = self.committed.recent or (Recent(now),)
        if newest.rewards >= _RECENT_REWARDS or now - newest.since >= _RECENT_MILLISECONDS:
            older, newest = [newest], Recent(now)
        added = {name: getattr(newest, name) + self.output.counts[name] for name in _RECENT_COUNTS}
        return *older, replace(newest, **added, longest_delay=max(newest.longest_delay, self.output.longest_delay))
