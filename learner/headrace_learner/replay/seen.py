"""Which messages have come before. Spooled ones can arrive after newer ones, so a maximum is not enough."""

import struct
from bisect import bisect_right
from collections.abc import Callable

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
            mark = self._load(producer_id) or b""
            edges = self._edges[producer_id] = list(struct.unpack(f"<{len(mark) // 8}q", mark))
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
        return {key: struct.pack(f"<{len(edges)}q", *edges) for key, edges in self._edges.items()}
