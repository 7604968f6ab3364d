"""Kafka clients, with the settings that keep them from losing, reordering or skipping records."""

from dataclasses import dataclass
from typing import Any

from confluent_kafka import Consumer, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from headrace_schemas.errors import HeadraceError

TIMEOUT_SECONDS = 10.0


class UnavailableError(HeadraceError):
    """Kafka did not answer in time, or does not hold what was asked for yet. Trying again may work."""


@dataclass(frozen=True)
class Cluster:
    bootstrap_servers: str

    def producer(self, overrides: dict[str, Any] | None = None) -> Producer:
        settings = {
            "enable.idempotence": True,
            # Java's partitioner, so that clients in any language put a key in the same place.
            "partitioner": "murmur2_random",
            # Callers batch for themselves.
            "linger.ms": 0,
        }
        return Producer(self._common() | settings | (overrides or {}))

    def consumer(self, overrides: dict[str, Any] | None = None) -> Consumer:
        """For `assign` only: the caller knows its offsets, and a missing one is an error, never a skip."""
        settings = {
            "group.id": "headrace",
            "enable.auto.commit": False,
            "enable.auto.offset.store": False,
            "auto.offset.reset": "error",
            "check.crcs": True,
            "fetch.queue.backoff.ms": 10,
            "fetch.error.backoff.ms": 100,
        }
        return Consumer(self._common() | settings | (overrides or {}))

    def admin(self, overrides: dict[str, Any] | None = None) -> AdminClient:
        return AdminClient(self._common() | (overrides or {}))

    def unreachable(self, error: KafkaException) -> UnavailableError:
        return UnavailableError(
            f"no answer from Kafka at {self.bootstrap_servers} ({error.args[0].str()}). "
            "Check the address, or start a local broker with `headrace kafka`."
        )

    def _common(self) -> dict[str, Any]:
        return {
            "bootstrap.servers": self.bootstrap_servers,
            "client.id": "headrace",
            "allow.auto.create.topics": False,
            "socket.keepalive.enable": True,
            "socket.nagle.disable": True,
            "reconnect.backoff.max.ms": 1000,
            "retry.backoff.ms": 20,
            # librdkafka would print every refused connection. Callers report what an outage means.
            "log_level": 2,
        }
