"""The records other than steps, as typed values. Each has an .avsc file of its name that explains it."""

import time
from typing import Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from headrace_schemas.errors import MalformedError
from headrace_schemas.framing import frame, unframe
from headrace_schemas.spaces import Spaces


class Position(Struct, frozen=True):
    """The state of training after a branch's first `round` rounds."""

    branch: int
    round: int

    def __str__(self) -> str:
        return f"branch {self.branch}, round {self.round}"


class OffsetRange(Struct, frozen=True):
    """Offsets `start` up to but not including `end` in one partition of the transitions topic."""

    partition: int
    start: int
    end: int


class PartitionOffset(Struct, frozen=True):
    partition: int
    offset: int


class Selection(Struct, frozen=True):
    since: int | None = None
    until: int | None = None
    agents: tuple[str, ...] = ()
    senders: tuple[str, ...] = ()
    episodes: tuple[int, ...] = ()
    versions: tuple[int, ...] = ()


class Exclusion(Struct, frozen=True):
    number: int
    selection: Selection
    topic_id: str
    offsets: tuple[PartitionOffset, ...]
    lifted: tuple[PartitionOffset, ...] = ()

    def lies_after(self, offsets: tuple[PartitionOffset, ...]) -> bool:
        """Whether it covers nothing that came before `offsets`."""
        return reaches_no_further(offsets, self.offsets)

    def holds_at(self, partition: int, offset: int) -> bool:
        return not self.lifted or reaches_no_further((PartitionOffset(partition, offset + 1),), self.lifted)


def reaches_no_further(offsets: tuple[PartitionOffset, ...], limits: tuple[PartitionOffset, ...]) -> bool:
    ends = {entry.partition: entry.offset for entry in limits}
    return all(entry.offset <= ends.get(entry.partition, 0) for entry in offsets)


class Manifest(Struct, frozen=True):
    version: int
    parent: int | None
    position: Position
    spaces: Spaces
    sha256: str
    steps: int
    episodes: int
    updates: int
    settings: str
    created_at: int
    reward_function: str | None = None
    git_commit: str | None = None
    offsets: tuple[PartitionOffset, ...] = ()
    exclusions: tuple[int, ...] = ()

    def is_under(self, exclusions: tuple[Exclusion, ...]) -> bool:
        return self.exclusions == tuple(one.number for one in exclusions)

    def trained_on(self, exclusions: tuple[Exclusion, ...]) -> list[int]:
        """The numbers of those whose steps it may have trained on."""
        others = (one for one in exclusions if self.steps and one.number not in self.exclusions)
        return [one.number for one in others if not one.lies_after(self.offsets)]


class PolicyVersion(Struct, frozen=True):
    manifest: Manifest
    part: int
    parts: int
    model: bytes


class VersionRef(Struct, frozen=True):
    version: int
    offset: int


NO_VERSION = VersionRef(0, 0)


class Rollout(Struct, frozen=True):
    epoch: int
    number: int
    live: VersionRef
    exploration: float
    steps: int
    created_at: int
    spaces: Spaces
    candidate: VersionRef | None = None
    candidate_share: float = 0.0
    latest: VersionRef = NO_VERSION
    proven: bool = True
    control: int = 0
    decision_exploration: float | None = None
    segment_steps: int = 1000
    segment_micros: int = 3_600_000_000
    live_since: int = 0


class JournalBranch(Struct, frozen=True):
    branch: int
    parent: Position | None
    spaces: Spaces
    settings: str
    topic_id: str
    device: str
    threads: int
    torch_version: str
    headrace_version: str
    created_at: int
    reward_function: str | None = None
    exclusions: tuple[Exclusion, ...] = ()
    ranks: int = 1


class JournalRound(Struct, frozen=True):
    branch: int
    round: int
    admitted: tuple[OffsetRange, ...]
    steps: int
    updates: int
    kernel: str


class JournalVersion(Struct, frozen=True):
    branch: int
    round: int
    version: int
    sha256: str


JournalEntry: TypeAlias = JournalBranch | JournalRound | JournalVersion
JOURNAL: tuple[type[JournalEntry], ...] = JournalBranch, JournalRound, JournalVersion


class Rejection(Struct, frozen=True):
    partition: int
    offset: int
    reason: str
    agent: str | None
    steps: tuple[int, ...]
    payload: bytes


class Status(Struct, frozen=True):
    state: Literal["training", "waiting", "stopped"]
    reason: str
    alerts: tuple[str, ...]
    branch: int
    device: str
    stored: int
    rejected: int
    duplicates: int
    missed: int
    episodes: int
    updates: int
    wanted: int
    epsilon: float
    loss: float | None
    mean_return: float | None
    reward_terms: dict[str, float]
    joined: dict[str, int]
    lag: int
    offsets: tuple[PartitionOffset, ...]
    live_version: int
    latest_version: int
    rollout: str
    canary: dict[str, float]
    checkpoint_at: int | None
    repair_from: int | None
    rss_bytes: int
    cpu_percent: float
    gpu_bytes: int | None
    created_at: int
    conditions: tuple[str, ...] = ()
    excluded: int = 0
    q_values: dict[str, float] = {}
    phases: dict[str, float] = {}
    agents: dict[str, int] = {}
    data_at: int | None = None
    live_since: int | None = None
    latest_at: int | None = None


class AgentReport(Struct, frozen=True):
    agent: str
    version: int
    rollout: int
    problem: str | None
    waiting: int
    lost: int
    environment_failures: int = 0
    environment_problem: str | None = None


class VersionReturns(Struct, frozen=True):
    version: int
    candidate: bool
    count: int
    mean: float


class ReturnSummary(Struct, frozen=True):
    time: int
    returns: list[VersionReturns]


RecordT = TypeVar("RecordT", bound=Struct)


def now_micros() -> int:
    """Every time in a record is microseconds since 1970, UTC."""
    return time.time_ns() // 1000


def encode(record: Struct) -> bytes:
    return frame(type(record).__name__, msgspec.to_builtins(record, builtin_types=(bytes,)))


def decode(data: bytes | None, *kinds: type[RecordT]) -> RecordT:
    """Read a message that must hold one of `kinds`."""
    by_name = {kind.__name__: kind for kind in kinds}
    name, fields = unframe(data, *by_name)
    try:
        return msgspec.convert(fields, by_name[name], builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise MalformedError(f"invalid {name}: {error}") from error
