"""Feeds a trainer from the store, a journalled round at a time."""

import math
import time
from collections.abc import Callable, Iterable

import numpy as np
from opentelemetry.trace import INVALID_SPAN_CONTEXT, SpanContext

from headrace_infra import telemetry
from headrace_learner.replay.blocks import Cursor, merged
from headrace_learner.replay.store import ReplayStore
from headrace_learner.training.trainer import Trainer
from headrace_schemas.records import JournalRound, OffsetRange, Position

# A slow stream gets a short round this often, instead of waiting for a full one.
_PATIENCE_SECONDS = 1.0
# These bound one round's admission, and with it the size of its journal record.
_MAX_READS = 32
_MAX_RANGES = 8192


class Rounds:
    def __init__(
        self,
        trainer: Trainer,
        store: ReplayStore,
        cursor: Cursor,
        branch: int,
        journal: Callable[[JournalRound], None],
    ) -> None:
        self._trainer, self._store, self._journal = trainer, store, journal
        self.cursor = cursor
        self.position = Position(branch, 0)
        self.loss: float | None = None
        self.span = INVALID_SPAN_CONTEXT
        self._ran_at, self._trained_at = time.monotonic(), -math.inf

    @property
    def owed(self) -> int:
        return self._trainer.owed(self._store.totals.head.steps)

    @property
    def caught_up(self) -> bool:
        return self.cursor == self._store.totals.head and not self.owed

    @property
    def trained_lately(self) -> bool:
        return time.monotonic() - self._trained_at < 2 * _PATIENCE_SECONDS

    def due(self, hurry: bool) -> bool:
        if self.owed >= self._trainer.recipe.training.round_updates:
            return True
        return not self.caught_up and (hurry or time.monotonic() - self._ran_at >= _PATIENCE_SECONDS)

    def run(self, links: Iterable[SpanContext]) -> None:
        trainer = self._trainer
        position = Position(self.position.branch, self.position.round + 1)
        attributes = {"headrace.branch": position.branch, "headrace.round": position.round}
        with telemetry.span("round", attributes, links) as span:
            with trainer.phases("admit"):
                admitted = self._admit()
            updates = min(trainer.owed(trainer.steps), trainer.recipe.training.round_updates)
            if updates:
                with trainer.phases("sample"):
                    self.loss, self._trained_at = trainer.train(updates), time.monotonic()
            span.set_attribute("headrace.updates", updates)
        self._journal(JournalRound(position.branch, position.round, admitted, trainer.steps, updates, trainer.kernel))
        self.position, self.span, self._ran_at = position, span.get_span_context(), time.monotonic()

    def _admit(self) -> tuple[OffsetRange, ...]:
        admitted: tuple[OffsetRange, ...] = ()
        for _ in range(_MAX_READS):
            if self.cursor == self._store.totals.head or len(admitted) >= _MAX_RANGES:
                break
            blocks = self._store.blocks_after(self.cursor)
            rows = b"".join([block.rows for block in blocks])
            self._trainer.admit(np.frombuffer(rows, self._store.dtype))
            self.cursor = blocks[-1].end
            admitted += merged(blocks)
        return admitted
