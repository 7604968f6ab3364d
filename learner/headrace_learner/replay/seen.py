"""Which messages have come before. Spooled ones can arrive after newer ones, so a maximum is not enough."""

import struct
from bisect import bisect_right
from collections.abc import Callable
from itertools import chain

# A producer that counts as it should has one interval. Past this many, its oldest are forgotten.
_MAX_INTERVALS = 16_384


class Seen:
    """For each producer, the sorted edges of the half-open intervals of sequence numbers seen."""

    def __init__(self, load: Callable[[bytes], bytes | None]) -> None:
        self._load = load
        self._edges: dict[bytes, list[int]] = {}

    def add(self, producer_id: bytes, sequence: int) -> bool:
        """Note a message, and say whether it is new."""
        if (edges := self._edges.get(producer_id)) is None:
            edges = self._edges[producer_id] = _edges_of(self._load(producer_id) or b"")
        place = bisect_right(edges, sequence)
        if place % 2:
            return False
        joins_before = place > 0 and edges[place - 1] == sequence
        joins_after = place < len(edges) and edges[place] == sequence + 1
        new_edges = [sequence, sequence + 1][joins_before : 2 - joins_after]
        edges[place - joins_before : place + joins_after] = new_edges
        del edges[: -2 * _MAX_INTERVALS]
        return True

    def marks(self) -> dict[bytes, bytes]:
        """What `load` must give from now on."""
        return {key: _mark_of(edges) for key, edges in self._edges.items()}


def united(marks: list[bytes]) -> bytes:
    """One producer's mark, from those of several stores."""
    edges: list[int] = []
    intervals = (zip(own[::2], own[1::2], strict=True) for own in map(_edges_of, marks))
    for start, end in sorted(chain.from_iterable(intervals)):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], end)
        else:
            edges += start, end
    return _mark_of(edges)


def _edges_of(mark: bytes) -> list[int]:
    return list(struct.unpack(f"<{len(mark) // 8}q", mark))


def _mark_of(edges: list[int]) -> bytes:
    return struct.pack(f"<{len(edges)}q", *edges)
