"""Holds a simulator to the learner's pace. Left alone it would spend its steps before any were learned from."""

import time

from headrace_agents.agent import Agent
from headrace_agents.sender import DeliveryError
from headrace_infra.kafka import Cluster, UnavailableError
from headrace_infra.reading import Tail
from headrace_schemas.records import Status
from headrace_schemas.topics import Topics

_WAIT_SECONDS = 0.2


class Pacer:
    def __init__(self, cluster: Cluster, topics: Topics, agent: Agent) -> None:
        self._agent = agent
        self._statuses = Tail(cluster, topics.status, Status)
        self._status: Status | None = None
        self._topic_id: str | None = None
        self._stale: dict[int, int] = {}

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
        if self._status is None or self._status.state == "stopped":
            return 0
        # A status from before this agent's last message was stored would grant the same steps again.
        ingested = {entry.partition: entry.offset for entry in self._status.offsets}
        sent = self._agent.offsets.items() - self._stale.items()
        if any(ingested.get(partition, 0) < offset for partition, offset in sent):
            return 0
        return max(0, self._status.wanted - self._status.stored)
