"""The records that decide what the fleet runs: operators' orders, the guard's state, and the history of both."""

from typing import Literal, Self, TypeAlias

from msgspec import Struct, json
from msgspec.structs import replace

from headrace_schemas.records import Exclusion, PartitionOffset, Rollout, VersionRef, now_micros

Kind: TypeAlias = Literal[
    "started",
    "canary",
    "widened",
    "promoted",
    "rolled_back",
    "rejected",
    "inconclusive",
    "cancelled",
    "held",
    "released",
    "paused",
    "resumed",
    "labelled",
    "unlabelled",
    "forgot",
    "lifted",
    "unforgot",
]


class Control(Struct, frozen=True):
    number: int = 0
    live: VersionRef | None = None
    proven: bool = True
    paused: bool = False
    labels: dict[str, int] = {}
    exclusions: tuple[Exclusion, ...] = ()
    last_exclusion: int = 0
    resumed: int = 0


class Change(Struct, frozen=True):
    kind: Kind
    version: int
    live: int
    proven: bool
    by: str
    reason: str
    created_at: int
    evidence: str = "{}"

    @classmethod
    def of(cls, kind: Kind, version: int, after: Rollout, by: str, reason: str, evidence: object) -> Self:
        facts = json.encode(evidence or {}).decode()
        return cls(kind, version, after.live.version, after.proven, by, reason, now_micros(), facts)

    @property
    def is_rollback(self) -> bool:
        """Whether it took the fleet off what was live, as against ending a canary."""
        return self.kind in ("rolled_back", "forgot") and self.version == self.live


class Terms(Struct, frozen=True):
    low: float
    high: float
    margin: float
    review_episodes: int
    max_episodes: int


class Canary(Struct, frozen=True):
    version: int
    rollout: int
    offsets: tuple[PartitionOffset, ...]
    topic_id: str
    terms: Terms


class Shift(Struct, frozen=True):
    version: int
    before: float
    after: float
    episodes: int


class Usual(Struct, frozen=True):
    version: int = 0
    returns: bytes = b""
    steady: int = 0
    exploration: float = 0.0
    ruled: bool = False


class Keeping(Struct, frozen=True):
    first: int = 1
    spared: tuple[int, ...] = ()
    swept: int = 1
    retiring: tuple[int, ...] = ()
    former: tuple[int, ...] = ()
    former_at: int = 0

    def holds(self, version: int) -> bool:
        return version >= self.first or version in self.spared


class GuardState(Struct, frozen=True):
    judged: int = 0
    debt: float = 0.0
    canary: Canary | None = None
    shift: Shift | None = None
    usual: Usual = Usual()
    keeping: Keeping = Keeping()


def obeying(rollout: Rollout, control: Control | None) -> Rollout:
    """An order holds by itself, learner or no learner, until a rollout record has taken it in."""
    if control and control.live and (control.paused or control.number > rollout.control):
        return replace(rollout, live=control.live, proven=control.proven, candidate=None, candidate_share=0.0)
    return rollout
