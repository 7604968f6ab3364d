"""Stitches one shard's episodes from decisions that any replica may have made.

What comes out depends only on when each piece arrived in the log, and not on when it is looked at.
"""

import heapq
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from msgspec import Struct, field

from headrace_learner.join.cache import JoinCache, Names, Queue, Table
from headrace_learner.join.output import Output
from headrace_learner.join.rows import Rows
from headrace_learner.join.timing import period, slack
from headrace_schemas.decisions import SHARDS, Piece, Rules, Tick, Unjoined, shard_of

# Stitching moves in steps of this many milliseconds, so that a steady stream makes few entries in the queues.
_BEAT = 100


class _Episode(Struct, array_like=True):
    waiting: list[Piece]
    held: Piece | None = None
    """The newest decision in order, which lacks its next observation."""
    index: int = 0
    began: int = 0
    heard: int = 0
    trace: str = ""


class _Pieces(Struct, array_like=True):
    time: int
    pieces: list[Piece]
    trace: str


class StitcherState(Struct):
    stitched: int = 0
    forwarded: list[int] = field(default_factory=lambda: [0] * SHARDS)
    """For each shard, the time through which it has forwarded."""
    arriving: list[list[int]] = field(default_factory=lambda: [[0, 0] for _ in range(SHARDS)])
    ripening: list[list[int]] = field(default_factory=lambda: [[0, 0] for _ in range(SHARDS)])
    quietening: list[int] = field(default_factory=lambda: [0, 0])


class Stitcher:
    def __init__(self, cache: JoinCache, prefix: bytes, state: StitcherState, rows: Rows, output: Output) -> None:
        self._state, self._rows, self._output = state, rows, output
        self._episodes = Table(cache, prefix + b"e", _Episode)
        # One for each shard that forwards, so that each is in the order of time.
        self._arriving = [Queue(cache, prefix + b"p%c" % n, _Pieces, ends) for n, ends in enumerate(state.arriving)]
        self._ripening = [Queue(cache, prefix + b"r%c" % n, Names, ends) for n, ends in enumerate(state.ripening)]
        self._quietening = Queue(cache, prefix + b"q", Names, state.quietening)
        self._queues: list[Queue[Any]] = [*self._arriving, *self._ripening]
        self.tables: list[Table[Any]] = [self._episodes, *(queue.table for queue in (*self._queues, self._quietening))]

    @property
    def has_episodes(self) -> bool:
        return any(end for _, end in self._state.arriving)

    @property
    def idle(self) -> bool:
        return all(queue.empty for queue in (*self._queues, self._quietening))

    def take(self, pieces: list[Piece], trace: str) -> None:
        groups: dict[tuple[int, int], list[Piece]] = {}
        for piece in pieces:
            if len(piece.data) in ((self._rows.step_bytes,) if piece.id else (0, self._rows.observation_bytes)):
                groups.setdefault((shard_of(piece.id or piece.episode), _beat(piece.arrived)), []).append(piece)
            else:
                self._output.refuse(
                    Unjoined("malformed", "a piece does not fit this loop's spaces", self._output.shard)
                )
        for (source, time), group in groups.items():
            self._arriving[source].push(_Pieces(time, group, trace))

    def _admit(self, through: int) -> None:
        """An episode gets its pieces only as they come near, so a backlog never piles up in one value."""
        for arriving, ripening in zip(self._arriving, self._ripening, strict=True):
            while arriving.first_time <= through:
                group = arriving.pop()
                for piece in group.pieces:
                    episode = self._episodes.changed[piece.episode] = self._episodes.get(piece.episode) or _Episode([])
                    episode.waiting.append(piece)
                    episode.trace = group.trace
                ripening.push(Names(group.time, list(dict.fromkeys(piece.episode for piece in group.pieces))))

    def advance(self, tick: Tick, now: int, rules: Rules) -> Iterator[int]:
        """Stitch as far as every shard has forwarded. Yields how much work was done, wherever a commit may come."""
        state = self._state
        for closed in tick.closed:
            if 0 <= closed.shard < SHARDS:
                state.forwarded[closed.shard] = max(state.forwarded[closed.shard], min(closed.through, now))
        return self.stitch_through((min(state.forwarded) - slack(rules)) // _BEAT * _BEAT, rules)

    def stitch_through(self, through: int, rules: Rules) -> Iterator[int]:
        """At each yield, all that is due by `stitched` has been done, and nothing else."""
        state, quiet = self._state, _beat(rules.quiet)
        while True:
            due = min(self._quietening.first_time + quiet, *(queue.first_time for queue in self._queues))
            if (time := max(state.stitched + _BEAT, due)) > through:
                break
            state.stitched = time = int(time)
            self._admit(time + _beat(slack(rules)))
            ripe = dict.fromkeys(name for queue in self._ripening for name in _names_due(queue, time))
            if held := [name for name in ripe if self._stitch(name, time, rules)]:
                self._quietening.push(Names(time, held))
            for name in (silent := _names_due(self._quietening, time - quiet)):
                self._stitch(name, time, rules)
            yield len(ripe) + len(silent)
        state.stitched = max(state.stitched, through)

    def _stitch(self, name: str, through: int, rules: Rules) -> bool:
        """Returns whether the episode still holds a decision."""
        if (episode := self._episodes.get(name)) is None:
            return False
        ripe = _take_in_order(episode, through, slack(rules))
        for piece in ripe:
            if episode.held and piece.arrived - episode.heard > rules.quiet:
                self._go_quiet(episode)
            self._follow(episode, piece, rules)
        if quiet := bool(episode.held) and through >= _beat(episode.heard) + _beat(rules.quiet):
            self._go_quiet(episode)
        if ripe or quiet:
            self._output.link(episode.trace)
            self._episodes.changed[name] = episode if episode.held or episode.waiting else None
        return episode.held is not None

    def _go_quiet(self, episode: _Episode) -> None:
        assert episode.held
        row = self._rows.ended(episode.held.data, episode.index, b"", False, True)
        self._output.stitched.append((row, episode.held.origin))
        self._output.counts["quiet"] += 1
        episode.held = None

    def _follow(self, episode: _Episode, piece: Piece, rules: Rules) -> None:
        held, output = episode.held, self._output
        if not piece.id and (not held or piece.time < held.time):
            reason = f"episode {piece.episode[:200]!r} was not open at the time of its ending"
            return output.refuse(Unjoined("stray", reason, output.shard, time=piece.time))
        if held and piece.time < held.time:
            reason = f"later steps of episode {piece.episode[:200]!r} had been stitched already"
            return output.refuse(Unjoined("unordered", reason, output.shard, piece.id[:200], time=piece.time))
        if held and not piece.id:
            row = self._rows.ended(held.data, episode.index, piece.data, not piece.truncated, piece.truncated)
            output.stitched.append((row, held.origin))
        elif held:
            began, last, now = (time // period(rules) for time in (episode.began, episode.heard, piece.arrived))
            cut = began < last < now or self._rows.segment(held.data) != self._rows.segment(piece.data)
            output.stitched.append((self._rows.continued(held.data, episode.index, piece.data, cut), held.origin))
            episode.index = 0 if cut else episode.index + 1
        else:
            episode.index, episode.began = 0, piece.arrived
        episode.held, episode.heard = piece if piece.id else None, max(episode.heard, piece.arrived)
        return None


def _beat(time: int) -> int:
    return -(-time // _BEAT) * _BEAT


def _names_due(queue: Queue[Names], time: int) -> list[str]:
    names = []
    while queue.first_time <= time:
        names += queue.pop().names
    return names


def _take_in_order(episode: _Episode, through: int, slack: int) -> list[Piece]:
    """Remove each piece that arrived by `through`, and before it any earlier one that arrived within `slack` of it."""
    waiting = sorted(episode.waiting, key=attrgetter("arrived"))
    near: list[tuple[int, bool, str, int]] = []
    taken: dict[int, Piece] = {}
    seen = 0
    for place, piece in enumerate(waiting):
        if piece.arrived > through:
            break
        while seen < len(waiting) and waiting[seen].arrived <= piece.arrived + slack:
            heapq.heappush(near, (waiting[seen].time, not waiting[seen].id, waiting[seen].id, seen))
            seen += 1
        while place not in taken:
            earliest = heapq.heappop(near)[-1]
            taken[earliest] = waiting[earliest]
    episode.waiting = [piece for place, piece in enumerate(waiting) if place not in taken]
    return list(taken.values())
