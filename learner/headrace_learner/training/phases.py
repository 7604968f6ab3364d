"""Where the training thread's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

PHASES = {
    "update": "gradient updates and their targets",
    "sample": "drawing batches, priorities and normalisation",
    "admit": "moving steps from the store to the training device",
    "ingest": "reading Kafka, checking steps and storing them",
    "release": "exporting and checking versions, and the guard",
    "checkpoint": "copying state for a checkpoint",
    "watch": "returns, conditions and the heartbeat",
    "idle": "waiting for steps",
    "other": "all else",
}


class Phases:
    """Each moment counts once, for the innermost phase."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._current, self._since = "other", time.perf_counter()

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        outer = self._enter(name)
        try:
            yield
        finally:
            self._enter(outer)

    def _enter(self, name: str) -> str:
        outer, now = self._current, time.perf_counter()
        self.seconds[outer] += now - self._since
        self._current, self._since = name, now
        return outer
