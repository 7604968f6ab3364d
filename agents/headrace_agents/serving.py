"""What an agent acts on, and its copy on local disk for a start with Kafka away."""

import copy
import logging
import time
from pathlib import Path
from typing import Any, NamedTuple, Self

from msgspec import Struct
from opentelemetry.trace import INVALID_SPAN_CONTEXT, SpanContext

from headrace_agents.baseline import Baseline
from headrace_agents.deferred import LaterPacker, Piece
from headrace_agents.packing import Packer
from headrace_agents.policy import Policy
from headrace_infra import telemetry
from headrace_infra.folders import write_private
from headrace_infra.kafka import UnavailableError
from headrace_infra.policies import Model
from headrace_schemas.errors import HeadraceError, MalformedError
from headrace_schemas.records import Manifest, Rollout
from headrace_schemas.spaces import Spaces
from headrace_schemas.stored import StoredFormat

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 5.0
_LATER = LaterPacker()


class Sight(Struct, gc=False):
    """An observation, checked and copied."""

    packed: Piece
    sound: bool
    """Whether a model may be shown it."""
    given: Any
    """As the caller gave it, if there is a baseline to show it to."""


class Challenger(NamedTuple):
    policy: Policy
    share: float


class Serving(Struct, frozen=True):
    """Replaced whole, so that one read gives policies and exploration levels that belong together."""

    packer: Packer | None
    baseline: Baseline | None
    policy: Policy | None = None
    """With none, the baseline acts."""
    canary: Challenger | None = None
    rollout: int = 0
    exploration: float = 0.0
    decision_exploration: float | None = 0.0
    segment_steps: int = 1000
    segment_micros: int = 1
    span: SpanContext = INVALID_SPAN_CONTEXT
    """The one that applied it."""

    @classmethod
    def at_start(cls, spaces: Spaces | None, baseline: Baseline | None) -> Self:
        level = baseline.exploration if baseline and spaces else 0.0
        return cls(Packer(spaces) if spaces else None, baseline, exploration=level, decision_exploration=level)

    def following(self, rollout: Rollout, live: Policy | None, candidate: Policy | None) -> "Serving":
        """While the baseline is live, a candidate explores as little as it does, so that they can be compared."""
        rollout.spaces.require_supported()
        if (packer := self.packer or Packer(rollout.spaces)).spaces != rollout.spaces:
            raise MalformedError(f"rollout {rollout.number} is for other spaces ({rollout.spaces})")
        if foreign := [policy for policy in (live, candidate) if policy and policy.spaces != packer.spaces]:
            raise MalformedError(f"version {foreign[0].version} is for other spaces ({foreign[0].spaces})")
        if self.baseline and not (live and rollout.proven and live.model.manifest.updates):
            live = None
        most = self.baseline.exploration if self.baseline and not live else 1.0
        return Serving(
            packer,
            self.baseline,
            live,
            Challenger(candidate, rollout.candidate_share) if candidate and (live or self.baseline) else None,
            rollout.number,
            min(rollout.exploration, most),
            rollout.decision_exploration and min(rollout.decision_exploration, most),
            rollout.segment_steps,
            rollout.segment_micros,
            telemetry.current_context(),
        )

    @property
    def version(self) -> int:
        return self.policy.version if self.policy else 0

    @property
    def can_act(self) -> bool:
        return bool(self.policy or self.baseline)

    @property
    def packing(self) -> Packer | LaterPacker:
        return self.packer or _LATER

    def see(self, observation: Any) -> Sight:
        if self.packer and not self.baseline:
            return Sight(self.packer.observation(observation), True, None)
        packed, sound = self.packing.reading(observation)
        return Sight(packed, sound, copy.deepcopy(observation))

    def require_packer(self) -> Packer:
        if self.packer is None:
            raise UnavailableError("this needs the loop's spaces, and Kafka has not told them yet; give Agent `spaces`")
        return self.packer

    def require_actor(self) -> None:
        if not self.can_act:
            raise HeadraceError(
                "there is no version to act on: the learner is still learning from recorded steps, or the loop was "
                "rolled back to its baseline. Give the agent a baseline, or call record() while agent.version is 0."
            )


class Applied(NamedTuple):
    """A rollout record, operators' orders included, and its live version."""

    rollout: Rollout
    live: Policy | None


class _Cached(Struct, frozen=True):
    rollout: Rollout
    manifest: Manifest | None = None
    onnx: bytes = b""


_FORMAT = StoredFormat("policy-cache", 1, _Cached)


class PolicyCache:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved: Applied | None = None
        self._due_at = 0.0

    def load(self) -> Applied | None:
        try:
            cached = _FORMAT.decode(self._path.read_bytes(), self._path)
            live = Policy(Model(cached.manifest, cached.onnx)) if cached.manifest else None
        except FileNotFoundError:
            return None
        except (HeadraceError, OSError) as error:
            logger.error("cannot use the cached policy: %s", error)
            return None
        self._saved = Applied(cached.rollout, live)
        return self._saved

    def save(self, applied: Applied, now: bool = False) -> None:
        """Writes at most every few seconds, so call it again while nothing changes."""
        if applied is self._saved or (time.monotonic() < self._due_at and not now):
            return
        self._saved, self._due_at = applied, time.monotonic() + _SAVE_SECONDS
        try:
            cached = _Cached(applied.rollout, *applied.live.model) if applied.live else _Cached(applied.rollout)
            write_private(self._path, _FORMAT.encode(cached))
        except OSError as error:
            logger.error("cannot cache version %d: %s", applied.rollout.live.version, error)
