"""Training as a sequence of journalled rounds."""

import math
import time
from collections.abc import Callable

from opentelemetry.trace import INVALID_SPAN_CONTEXT

from headrace_infra import telemetry
from headrace_learner.ranks.team import Team
from headrace_schemas.records import JournalRound, Position

# A slow stream gets a short round this often, instead of waiting for a full one.
_PATIENCE_SECONDS = 1.0


class Rounds:
    def __init__(self, team: Team, branch: int, journal: Callable[[JournalRound], None]) -> None:
        self._team, self._trainer, self._journal = team, team.share.trainer, journal
        self.position = Position(branch, 0)
        self.loss: float | None = None
        self.span = INVALID_SPAN_CONTEXT
        self._ran_at, self._trained_at = time.monotonic(), -math.inf

    @property
    def owed(self) -> int:
        return self._trainer.owed(self._team.totals.head.steps)

    @property
    def caught_up(self) -> bool:
        return self._team.all_admitted and not self.owed

    @property
    def trained_lately(self) -> bool:
        return time.monotonic() - self._trained_at < 2 * _PATIENCE_SECONDS

    def due(self, hurry: bool) -> bool:
        if self.owed >= self._trainer.recipe.training.round_updates:
            return True
        return not self.caught_up and (hurry or time.monotonic() - self._ran_at >= _PATIENCE_SECONDS)

    def run(self) -> None:
        team, trainer = self._team, self._trainer
        position = Position(self.position.branch, self.position.round + 1)
        attributes = {"headrace.branch": position.branch, "headrace.round": position.round}
        with telemetry.span("round", attributes, map(telemetry.context_from, team.spans)) as span:
            team.spans.clear()
            with trainer.phases("admit"):
                admitted = team.admit()
            steps = trainer.overall.steps
            if updates := min(trainer.owed(steps), trainer.recipe.training.round_updates):
                with trainer.phases("sample"):
                    self.loss, self._trained_at = team.train(updates), time.monotonic()
            span.set_attribute("headrace.updates", updates)
        self._journal(JournalRound(position.branch, position.round, admitted, steps, updates, trainer.kernel))
        self.position, self.span, self._ran_at = position, span.get_span_context(), time.monotonic()
