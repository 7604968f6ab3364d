"""Sends the learner's status, and watches what its process uses."""

import logging
import time
from contextlib import suppress

import psutil
from confluent_kafka import KafkaException
from msgspec import Struct
from msgspec.structs import replace

from headrace_infra import logs, probes
from headrace_infra.kafka import Cluster
from headrace_learner.alerts import Alerts
from headrace_learner.watch.health import conditions_of
from headrace_learner.watch.memory import least_room
from headrace_schemas.records import Status, encode, now_micros
from headrace_schemas.topics import Topics

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 1.0
_LOG_SECONDS = 10.0
_LOW_MEMORY_SHARE = 0.05


class Heartbeat:
    def __init__(self, cluster: Cluster, topics: Topics, alerts: Alerts) -> None:
        self._topic, self._alerts = topics.status, alerts
        # Not transactional, and soon dropped: only the newest status is of use.
        self._producer = cluster.producer({"enable.idempotence": False, "acks": 1, "message.timeout.ms": 2000})
        self._process = psutil.Process()
        self._sent_at = self._logged_at = self._measured_at = -_LOG_SECONDS
        self.rss_bytes, self.cpu_percent = 0, 0.0
        self.last: Status | None = None

    @property
    def due(self) -> bool:
        return time.monotonic() - self._sent_at >= _BEAT_SECONDS

    def measure(self) -> None:
        if time.monotonic() - self._measured_at < _BEAT_SECONDS:
            return
        self._measured_at = time.monotonic()
        self.rss_bytes, self.cpu_percent = self._process.memory_info().rss, self._process.cpu_percent()
        if (room := least_room()).share < _LOW_MEMORY_SHARE:
            self._alerts.set("memory", f"{room.place} is nearly out of memory; lower replay.memory_mb")
        else:
            self._alerts.clear("memory")

    def send(self, status: Status) -> None:
        self.last, self._sent_at = status, time.monotonic()
        probes.beat(ready=True)
        logs.note_episodes(status.episodes)
        self.produce(self._topic, status)
        if self._sent_at - self._logged_at >= _LOG_SECONDS:
            self._logged_at = self._sent_at
            logger.info(
                "%s; stored %d, updates %d, epsilon %.3f, lag %d, version %d",
                *(
                    status.reason,
                    status.stored,
                    status.updates,
                    status.epsilon,
                    status.lag,
                    status.live_version,
                ),
            )

    def produce(self, topic: str, record: Struct) -> None:
        with suppress(KafkaException, BufferError):  # A missed heartbeat shows as the age of the last one.
            self._producer.produce(topic, encode(record), b"status", 0)
            self._producer.poll(0)

    def send_pause(self, reason: str, stopped: bool = False) -> None:
        """Repeat the last figures while no learner is there to give new ones."""
        probes.beat()
        if self.last:
            state = "stopped" if stopped else "waiting"
            changes = {"state": state, "reason": reason, "wanted": 0, "alerts": self._alerts.messages}
            changes["conditions"] = conditions_of(self._alerts)
            self.send(replace(self.last, created_at=now_micros(), **changes))
            self._producer.flush(2.0)
