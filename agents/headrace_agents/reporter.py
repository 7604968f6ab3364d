"""An agent's heartbeat, by which the learner and the dashboard see the fleet."""

import math
import time
from contextlib import suppress

from confluent_kafka import KafkaException, Producer

from headrace_agents.follower import Follower
from headrace_infra.kafka import Cluster, UnavailableError
from headrace_schemas.records import AgentReport, encode
from headrace_schemas.topics import Topics

BEAT_SECONDS = 10.0
# A script that is over in a moment never pays for the extra connection.
_FIRST_SECONDS = 1.0


class Reporter:
    """An agent with no follower has nothing to report."""

    def __init__(self, cluster: Cluster, topics: Topics, agent: str, follower: Follower | None) -> None:
        self._cluster, self._topic, self.agent, self._follower = cluster, topics.agents, agent, follower
        self._producer: Producer | None = None
        self._environment: tuple[int, str | None] = 0, None
        self._due_at = time.monotonic() + _FIRST_SECONDS if follower else math.inf

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due_at

    def note_environment(self, failures: int, problem: str | None) -> None:
        self._environment = failures, problem and problem[:500].encode(errors="replace").decode()
        self._due_at = min(self._due_at, time.monotonic() + _FIRST_SECONDS)

    def send(self, waiting: int, lost: int) -> None:
        assert self._follower
        self._due_at, serving = time.monotonic() + BEAT_SECONDS, self._follower.serving
        facts = serving.version, serving.rollout, self._follower.refusal, waiting, lost, *self._environment
        # Only the newest is of use, so none is kept through an outage.
        if self._producer is None:
            self._producer = self._cluster.producer(
                {"enable.idempotence": False, "acks": 1, "message.timeout.ms": 5000}
            )
        with suppress(KafkaException, BufferError, UnavailableError):
            self._producer.produce(self._topic, encode(AgentReport(self.agent, *facts)), partition=0)
            self._producer.poll(0)

    def close(self) -> None:
        if self._producer is not None:
            self._producer.purge(blocking=False)
        self._producer = None
