"""What a baseline does before its agent knows the loop's spaces. It cannot be packed yet, so it waits in memory."""

import copy
import logging
import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from headrace_agents.checks import InputError
from headrace_agents.packing import Packer
from headrace_schemas.decisions import Event

logger = logging.getLogger(__name__)

MAX_BYTES = 256 * 2**20
# About what the objects of one step take, besides its observation.
STEP_BYTES = 2048
# Callers wait while these are packed.
PACKED_AT_ONCE = 1000
_REMEDY = "this agent has never learned the loop's spaces. Give it `spaces`, and it spools them instead"

# Part of a row: bytes, or a `Later`. A union would need a cast wherever the spaces are known.
Piece: TypeAlias = Any


class Later(NamedTuple):
    pack: Callable[[Packer], bytes]
    value: Any


def packed_now(piece: Piece, packer: Packer) -> bytes:
    packed: bytes = piece.pack(packer) if isinstance(piece, Later) else piece
    return packed


class LaterPacker:
    """Stands in for a `Packer`."""

    no_mask: Piece = Later(lambda packer: packer.no_mask, None)

    def reading(self, value: Any) -> tuple[Piece, bool]:
        value = copy.deepcopy(value)
        return Later(lambda packer: packer.reading(value)[0], value), False

    def action(self, field: str, value: Any) -> Piece:
        value = copy.deepcopy(value)
        return Later(lambda packer: packer.action(field, value), value)

    def mask(self, field: str, value: Any, ended: bool = False) -> Piece:
        value = copy.deepcopy(value)
        return Later(lambda packer: packer.mask(field, value, ended), value)


class Pending(NamedTuple):
    pieces: list[Piece]
    event: Callable[[bytes], Event] | None = None
    """Without it, the pieces are a step."""


def _bytes_of(value: Any) -> int:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return max(sys.getsizeof(value), getattr(value, "nbytes", 0)) + sum(map(_bytes_of, parts))


class Deferred:
    def __init__(self) -> None:
        self._pending: deque[Pending] = deque()
        self._bytes = 0
        self._overflowed = False
        self.unfit = 0

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, pending: Pending) -> bool:
        """Returns whether there was room."""
        if room := self._bytes < MAX_BYTES:
            self._pending.append(pending)
            # Neighbouring steps share an observation, so each counts only one.
            sizes = (_bytes_of(piece.value) for piece in pending.pieces if isinstance(piece, Later))
            self._bytes += STEP_BYTES + max(sizes, default=0)
        elif not self._overflowed:
            self._overflowed = True
            logger.error("steps after the first %d are being lost: %s", len(self._pending), _REMEDY)
        return room

    def pack(self, packer: Packer) -> tuple[bytes, list[Event], int]:
        """The rows and the events of the oldest few, and how many there are of both."""
        rows, events, problem = [], [], None
        for _ in range(min(len(self._pending), PACKED_AT_ONCE)):
            pieces, event = self._pending.popleft()
            try:
                packed = b"".join([packed_now(piece, packer) for piece in pieces])
            except InputError as error:
                problem, self.unfit = error, self.unfit + 1
                continue
            if event:
                events.append(event(packed))
            else:
                rows.append(packed)
        if problem:
            logger.error("%d early steps are lost, since they do not fit the loop's spaces: %s", self.unfit, problem)
        return b"".join(rows), events, len(rows) + len(events)

    def drop(self) -> int:
        count, self._pending = len(self._pending), deque()
        if count:
            logger.error("%d steps are lost: %s", count, _REMEDY)
        return count
