"""Holds a simulator to the learner's pace. Left alone it would spend its steps before any were learned from."""

import time
from typing import Self

from headrace_agents import checks
from headrace_agents.agent import Agent
from headrace_agents.sender import DeliveryError
from headrace_infra.kafka import UnavailableError
from headrace_infra.reading import Tail
from headrace_schemas.records import Status

_WAIT_SECONDS = 0.2


class Pacer:
    """For one thread of one process."""

    def __init__(self, agent: Agent) -> None:
        self._agent, options = agent, agent._connection.options
        self._statuses = Tail(options.cluster, options.topics.status, Status)
        self._left = 0
        self._status: Status | None = None
        self._topic_id: str | None = None
        self._stale: dict[int, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self, timeout_seconds: float = 120.0) -> None:
        """Call before each step. Returns once the learner wants it, which is mostly at once."""
        deadline = None if self._left else time.monotonic() + checks.seconds(timeout_seconds)
        while not self._left:
            self._left = self.allowance()
            if not self._left and deadline and time.monotonic() > deadline:
                reason = self._status.reason if self._status else "it has not reported"
                raise UnavailableError(f"the learner has asked for no steps in {timeout_seconds:g} s: {reason}")
        self._left -= 1

    def close(self) -> None:
        self._statuses.close()

    def allowance(self) -> int:
        """How many steps to take now. Waits a moment for news if the answer is none."""
        deadline = time.monotonic() + _WAIT_SECONDS
        try:
            self._agent.flush(_WAIT_SECONDS)
            for wait_seconds in (0, _WAIT_SECONDS):
                self._listen(wait_seconds)
                if steps := self._granted():
                    return steps
        except (DeliveryError, UnavailableError):
            time.sleep(max(0.0, deadline - time.monotonic()))
        return 0

    def _listen(self, wait_seconds: float) -> None:
        arrivals = self._statuses.poll(wait_seconds)
        if self._topic_id not in (None, self._statuses.topic_id):
            # A new loop will never store the offsets of the old one's topics.
            self._status, self._stale = None, self._agent.offsets
        self._topic_id = self._statuses.topic_id
        if arrivals:
            self._status = arrivals[-1].record

    def _granted(self) -> int:
        if self._status is None or self._status.state == "stopped" or not self._agent.serving.can_act:
            return 0
        # A status from before this agent's last message was stored would grant the same steps again.
        ingested = {entry.partition: entry.offset for entry in self._status.offsets}
        sent = self._agent.offsets.items() - self._stale.items()
        if any(ingested.get(partition, 0) < offset for partition, offset in sent):
            return 0
        return max(0, self._status.wanted - self._status.stored)
