"""The records of late rewards: what services send, and what joiners tell each other. Their .avsc files explain them."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias, TypeVar

from msgspec import Struct

from headrace_schemas.records import encode
from headrace_schemas.transitions import BATCH_BYTES

# The partitions of the decisions topic. The number is fixed, so that no sender has to ask a broker where an id goes.
SHARDS = 16


class Decided(Struct, frozen=True, gc=False):
    id: str
    episode: str | None
    step: bytes


class Outcome(Struct, frozen=True, gc=False):
    decision: str
    id: str
    time: int
    reward: float | None
    applied: int | list[float] | None = None
    sender: str | None = None


class Ending(Struct, frozen=True, gc=False):
    episode: str
    time: int
    truncated: bool
    observation: bytes


class Events(Struct, frozen=True):
    agent: str
    decisions: list[Decided]
    outcomes: list[Outcome]
    endings: list[Ending]


class Piece(Struct, frozen=True, gc=False):
    episode: str
    id: str
    arrived: int
    time: int
    data: bytes
    truncated: bool = False
    origin: str = ""


class Forwarded(Struct, frozen=True):
    pieces: list[Piece]


class Closed(Struct, frozen=True):
    shard: int
    through: int


class Tick(Struct, frozen=True):
    closed: list[Closed]


class Unjoined(Struct, frozen=True):
    kind: Literal["late", "unmatched", "unordered", "stray", "malformed"]
    reason: str
    shard: int
    decision: str | None = None
    reward_id: str | None = None
    reward: float | None = None
    sender: str | None = None
    time: int | None = None
    delay_seconds: float | None = None


class Place(Struct, frozen=True, order=True):
    offset: int = 0
    closed: int = 0
    stitched: int = 0


class Rules(Struct, frozen=True):
    offset: int
    since: int
    window: int
    memory: int
    quiet: int
    combine: Literal["sum", "first", "max"]
    default: float


class Recent(Struct, frozen=True):
    since: int = 0
    rewards: int = 0
    late: int = 0
    unmatched: int = 0
    malformed: int = 0
    longest_delay: int = 0


class ShardProgress(Struct, frozen=True):
    shard: int
    place: Place = Place()
    replay_from: int = 0
    rules: tuple[Rules, ...] = ()
    counts: dict[str, int] = {}
    recent: tuple[Recent, ...] = ()


class JoinProgress(Struct, frozen=True):
    topic_id: str
    created_at: int
    shards: list[ShardProgress]


Event: TypeAlias = Decided | Outcome | Ending
SizedT = TypeVar("SizedT", bound=Event | Piece)


def shard_of(name: str) -> int:
    """Of a decision's id or an episode's."""
    return zlib.crc32(name.encode()) % SHARDS


def size_of(item: Event | Piece) -> int:
    """No less than it takes in a message. A character takes at most four bytes."""
    if isinstance(item, Decided):
        return 16 + len(item.step) + 4 * (len(item.id) + len(item.episode or ""))
    if isinstance(item, Outcome):
        values = len(item.applied) if isinstance(item.applied, list) else 0
        return 48 + 8 * values + 4 * (len(item.decision) + len(item.id) + len(item.sender or ""))
    if isinstance(item, Ending):
        return 24 + len(item.observation) + 4 * len(item.episode)
    return 40 + len(item.data) + 4 * (len(item.id) + len(item.episode) + len(item.origin))


def by_shard(items: Iterable[SizedT]) -> Iterator[tuple[int, list[SizedT]]]:
    """In their order, and cut into lists that each fit a message."""
    groups: dict[int, list[SizedT]] = defaultdict(list)
    sizes = [0] * SHARDS
    for item in items:
        name = item.id if isinstance(item, Decided) else item.decision if isinstance(item, Outcome) else item.episode
        shard, size = shard_of(name), size_of(item)
        if groups[shard] and sizes[shard] + size > BATCH_BYTES:
            yield shard, groups.pop(shard)
            sizes[shard] = 0
        groups[shard].append(item)
        sizes[shard] += size
    yield from groups.items()


def encode_events(events: list[Event], agent: str) -> Iterator[tuple[bytes, int, int]]:
    """Yield `Events` messages, each with its count of events and its shard."""
    for shard, group in by_shard(events):
        decisions = [event for event in group if isinstance(event, Decided)]
        outcomes = [event for event in group if isinstance(event, Outcome)]
        endings = [event for event in group if isinstance(event, Ending)]
        yield encode(Events(agent, decisions, outcomes, endings)), len(group), shard
