"""Kafka clients, with the settings that keep them from losing, reordering or skipping records."""

from dataclasses import dataclass
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from headrace_schemas.errors import HeadraceError

TIMEOUT_SECONDS = 10.0
_NO_SUCH_TOPIC = (KafkaError._UNKNOWN_PARTITION, KafkaError.UNKNOWN_TOPIC_OR_PART)


class UnavailableError(HeadraceError):
    """Kafka did not answer in time, or does not hold what was asked for yet. Trying again may work."""


def _code(error: BaseException) -> int | None:
    return error.args[0].code() if isinstance(error, KafkaException) else None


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

    def bounds(
        self, consumer: Consumer, topic: str, partition: int, timeout_seconds: float = TIMEOUT_SECONDS
    ) -> tuple[int, int]:
        """A partition's first offset, and the one after its last."""
        # Just after a topic is made or a broker starts, the partition's leader does not know its role yet.
        patiently = Retrying(
            retry=retry_if_exception(lambda error: _code(error) not in (None, *_NO_SUCH_TOPIC)),
            stop=stop_after_delay(timeout_seconds),
            wait=wait_fixed(0.02),
            reraise=True,
        )
        try:
            return patiently(consumer.get_watermark_offsets, TopicPartition(topic, partition), timeout_seconds)
        except KafkaException as error:
            if _code(error) in _NO_SUCH_TOPIC:
                raise UnavailableError(
                    f"Kafka at {self.bootstrap_servers} has no topic {topic}. "
                    "Check the name, or start the learner with `headrace learn`."
                ) from error
            raise self.unreachable(error) from error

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
