"""Keeps a simulation going when its environments fail or hang."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from headrace_agents.agent import Agent
from headrace_agents.environments import Environments
from headrace_agents.simulation import Simulation
from headrace_infra import probes
from headrace_schemas.errors import HeadraceError

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.05
# A thread that hangs cannot be killed, only left behind.
_MAX_HUNG = 32


class Patience(NamedTuple):
    timeout_seconds: float = 30.0
    """For one call to the environments: making them, `reset` or `step`."""
    alert_after: int = 3
    """Failures in a row at which warnings become errors."""
    backoff_seconds: float = 0.1
    """The wait after a first failure. It doubles with each one that follows."""
    max_backoff_seconds: float = 30.0


class Runner:
    """A step that fails may have happened all the same, so it is never repeated.

    Its episodes end where their last known step did, as truncated, and new environments are made.
    `allowance` says how many steps may be taken now, and may wait a moment before it says none.
    """

    def __init__(
        self,
        agent: Agent,
        make: Callable[[], Environments],
        allowance: Callable[[], int],
        patience: Patience = Patience(),  # noqa: B008 (a tuple)
        seed: int | None = None,
    ) -> None:
        self._agent, self._make, self._allowance, self._patience = agent, make, allowance, patience
        self._seed = seed
        self._hung: list[threading.Thread] = []
        self._in_a_row = 0
        self.steps = self.failures = 0

    def run(self, stop: threading.Event, max_steps: int | None = None) -> None:
        while not stop.is_set() and (problem := self._attempt(stop, max_steps)):
            self.failures, self._in_a_row = self.failures + 1, self._in_a_row + 1
            patience = self._patience
            wait = min(patience.backoff_seconds * 2 ** min(self._in_a_row - 1, 30), patience.max_backoff_seconds)
            level = logging.ERROR if self._in_a_row >= patience.alert_after else logging.WARNING
            logger.log(level, "environment failure %d in a row: %s; next try in %g s", self._in_a_row, problem, wait)
            self._agent.note_environment(self.failures, problem if level == logging.ERROR else None)
            self._hung = [thread for thread in self._hung if thread.is_alive()]
            if len(self._hung) >= _MAX_HUNG:
                raise HeadraceError(f"{len(self._hung)} environment calls have never returned")
            stop.wait(wait)

    def _attempt(self, stop: threading.Event, max_steps: int | None) -> str | None:
        """Run one set of environments on a thread, and watch it. Returns what went wrong, if anything."""
        attempt = _Attempt()
        thread = threading.Thread(target=self._work, args=[attempt, stop, max_steps], daemon=True)
        thread.start()
        while thread.is_alive():
            thread.join(_WATCH_SECONDS)
            probes.beat(ready=True)
            limit = self._patience.timeout_seconds
            since, limit = attempt.calling_since, min(limit, 1.0) if stop.is_set() else limit
            if since is not None and time.monotonic() - since > limit:
                attempt.abandoned = True
                self._hung.append(thread)
                return attempt.problem if attempt.closing or stop.is_set() else f"no answer in {limit:g} s"
        return attempt.problem

    def _work(self, attempt: "_Attempt", stop: threading.Event, max_steps: int | None) -> None:
        environments = None
        try:
            environments = self._make()
            # A failure that follows from the seed must not come back for ever.
            seed = None if self._seed is None else self._seed + self.failures * environments.num_envs
            simulation = Simulation(self._agent, environments, seed)
            allowed = 0
            while not (attempt.abandoned or stop.is_set() or (max_steps is not None and self.steps >= max_steps)):
                if allowed <= 0:
                    attempt.calling_since = None
                    allowed = self._allowance()
                    continue
                attempt.calling_since = time.monotonic()
                taken = simulation.step()
                allowed, self.steps = allowed - taken, self.steps + taken
                if self._in_a_row and not attempt.abandoned:
                    self._in_a_row = 0
                    self._agent.note_environment(self.failures, None)
        except BaseException as error:  # Environments are users' code, and some call `sys.exit`.
            attempt.problem = f"{type(error).__name__}: {error}"
        attempt.calling_since, attempt.closing = time.monotonic(), True
        if environments is not None:
            with suppress(Exception):
                environments.close()


class _Attempt:
    def __init__(self) -> None:
        self.calling_since: float | None = time.monotonic()
        self.abandoned = self.closing = False
        self.problem: str | None = None
