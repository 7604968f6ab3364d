"""The next commit of rollout record, guard state and history, while it is being decided."""

import logging
from typing import Any

from msgspec.structs import replace

from headrace_schemas.control import Change, GuardState, Kind
from headrace_schemas.records import Rollout, VersionRef

logger = logging.getLogger(__name__)

# The offset of a version that goes out with the draft. The publisher fills it in.
UNSENT = -1


class Draft:
    def __init__(self, rollout: Rollout, state: GuardState) -> None:
        self.rollout, self.state = rollout, state
        self.changes: list[Change] = []

    @property
    def served(self) -> int:
        """The live version, or 0 while that has not beaten the baseline."""
        return self.rollout.live.version if self.rollout.proven else 0

    def move(self, **fields: Any) -> None:
        self.rollout = replace(self.rollout, **fields)

    def remember(self, **fields: Any) -> None:
        self.state = replace(self.state, **fields)

    def note(self, kind: Kind, version: int, by: str, reason: str, evidence: object = None) -> None:
        self.changes.append(Change.of(kind, version, self.rollout, by, reason, evidence))
        if by != "immediate":
            logger.info("version %d: %s: %s", version, kind.replace("_", " "), reason)

    def make_live(
        self, ref: VersionRef, proven: bool, kind: Kind, by: str, reason: str, evidence: object = None
    ) -> None:
        self.move(live=ref, proven=proven)
        self.note(kind, ref.version, by, reason, evidence)

    def end_canary(self) -> None:
        self.move(candidate=None, candidate_share=0.0)
        self.remember(canary=None)

    def cancel(self, by: str, reason: str) -> None:
        """End a canary, if there is one, with no verdict."""
        candidate = self.rollout.candidate
        if candidate or self.state.canary:
            self.end_canary()
        if candidate:
            self.note("cancelled", candidate.version, by, reason)
