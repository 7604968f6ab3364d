"""Kafka clients, with the settings that keep them from losing, reordering or skipping records."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from headrace_infra.client_settings import without_secrets
from headrace_infra.reframing import ReframingConsumer, ReframingProducer
from headrace_infra.refusals import DeniedError, denial, forbidden, gist, remedy_for
from headrace_infra.refusals import UnavailableError as UnavailableError
from headrace_infra.registry import Registry
from headrace_schemas.errors import HeadraceError

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10.0
_GLANCE_SECONDS, _PROBE_SECONDS, _WRONG_ADDRESS_SECONDS = 1.0, 3.0, 4.0
_NO_SUCH_TOPIC = (KafkaError._UNKNOWN_PARTITION, KafkaError.UNKNOWN_TOPIC_OR_PART)
_SILENCES = (KafkaError._TIMED_OUT, KafkaError._TRANSPORT, KafkaError._ALL_BROKERS_DOWN)

T = TypeVar("T")


@dataclass(frozen=True)
class Cluster:
    bootstrap_servers: str
    client: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    """The user's librdkafka settings, once `check_client` has passed them. They hold secrets."""
    registry: Registry | None = None
    replicas: int | None = None
    """For new topics. By default, as many as there are brokers, up to three."""
    _answered: threading.Event = field(default_factory=threading.Event, init=False, repr=False, compare=False)

    def producer(self, overrides: dict[str, Any] | None = None) -> Producer:
        settings: dict[str, Any] = {
            "enable.idempotence": True,
            # Java's partitioner, so that clients in any language put a key in the same place.
            "partitioner": "murmur2_random",
            # Callers batch for themselves.
            "linger.ms": 0,
        }
        if "transactional.id" not in (overrides or {}):
            settings["on_delivery"] = partial(_log_denial, set())
        kind = partial(ReframingProducer, registry=self.registry) if self.registry else Producer
        return self._make(kind, settings, overrides)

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
        return self._make(partial(ReframingConsumer, registry=self.registry), settings, overrides)

    def admin(self, overrides: dict[str, Any] | None = None) -> AdminClient:
        return self._make(AdminClient, {}, overrides)

    def bounds(
        self, consumer: Consumer, topic: str, partition: int, timeout_seconds: float = TIMEOUT_SECONDS
    ) -> tuple[int, int]:
        """A partition's first offset, and the one after its last."""

        def described(seconds: float) -> tuple[int, int]:
            # Only its metadata tells a topic that ACLs hide from one that is missing. Left to ask for that itself,
            # a new client can lose the answer with its first connection, and then waits 0.7 s to ask again.
            if (fault := consumer.list_topics(topic, seconds).topics[topic].error) and forbidden(fault):
                raise denial(fault, f"describe {topic}")
            return consumer.get_watermark_offsets(TopicPartition(topic, partition), seconds)

        return self.ask(described, topic, timeout_seconds)

    def watermarks(self, consumer: Consumer, topic: str, partition: int) -> tuple[int, int]:
        """`bounds`, for a client that has the topic's metadata, which grows with its partitions."""
        return self.ask(partial(consumer.get_watermark_offsets, TopicPartition(topic, partition)), topic)

    def ask(self, question: Callable[[float], T], topic: str, timeout_seconds: float = TIMEOUT_SECONDS) -> T:
        """Repeat a call that takes a timeout. The first is short, so that a wrong password is found out early."""
        started, seconds = time.monotonic(), min(_GLANCE_SECONDS, timeout_seconds)
        probed, cause = False, None
        while True:
            try:
                answer = question(seconds)
            except KafkaException as error:
                fault: KafkaError = error.args[0]
            else:
                self._answered.set()
                return answer
            if fault.code() in _NO_SUCH_TOPIC:
                raise UnavailableError(
                    f"Kafka at {self.bootstrap_servers} has no topic {topic}. "
                    "Check the name, or start the learner with `headrace learn`."
                )
            if forbidden(fault):
                raise denial(fault, f"describe {topic}")
            if not probed and fault.code() in _SILENCES:
                probed, cause = True, self._probe()
                timeout_seconds = min(timeout_seconds, self._patience_for(cause))
            if (seconds := started + timeout_seconds - time.monotonic()) <= 0:
                raise self.explain(cause or fault)
            # Just after a topic is made or a broker starts, the partition's leader does not know its role yet.
            time.sleep(0.02)

    def _patience_for(self, cause: KafkaError | None) -> float:
        """A cluster that has answered before is more likely restarting than misnamed."""
        if cause and remedy_for(cause):
            return 0.0
        return _WRONG_ADDRESS_SECONDS if cause and not self._answered.is_set() else math.inf

    def unreachable(self, error: KafkaException) -> UnavailableError:
        fault = error.args[0]
        return self.explain((fault.code() in _SILENCES and self._probe()) or fault)

    def explain(self, error: KafkaError) -> UnavailableError:
        cause = without_secrets(gist(error), self.client)
        if remedy := remedy_for(error):
            return DeniedError(f"cannot connect to Kafka at {self.bootstrap_servers} ({cause}). {remedy}")
        if forbidden(error):
            return denial(error, "do its work")
        return UnavailableError(
            f"no answer from Kafka at {self.bootstrap_servers} ({cause}). "
            "Check the address and the security protocol, or start a local broker with `headrace kafka`."
        )

    def _probe(self) -> KafkaError | None:
        """Why connections fail, if they do. A call only times out: the cause goes to a callback, served by `poll`."""
        errors: list[KafkaError] = []
        admin, deadline = self.admin({"error_cb": errors.append}), time.monotonic() + _PROBE_SECONDS
        while time.monotonic() < deadline:
            with suppress(KafkaException):
                admin.list_topics(timeout=0.2)
                return None
            admin.poll(0)
            if any(remedy_for(error) or error.code() == KafkaError._ALL_BROKERS_DOWN for error in errors):
                break
        return next(filter(remedy_for, errors), errors[0] if errors else None)

    def _make(
        self, kind: Callable[[dict[str, Any]], T], defaults: dict[str, Any], overrides: dict[str, Any] | None
    ) -> T:
        common = {
            "bootstrap.servers": self.bootstrap_servers,
            "client.id": "headrace",
            "allow.auto.create.topics": False,
            "socket.keepalive.enable": True,
            "socket.nagle.disable": True,
            # A new client waits for half of this between its first connection and the one that it works with.
            "reconnect.backoff.ms": 20,
            "reconnect.backoff.max.ms": 1000,
            "retry.backoff.ms": 20,
            # librdkafka would print every refused connection. Callers report what an outage means.
            "log_level": 2,
        }
        try:
            return kind({**common, **defaults, **self.client, **(overrides or {})})
        except KafkaException as error:
            cause = without_secrets(error.args[0].str(), self.client)
            for name, path in self.client.items():
                if name.endswith(".location") and name in cause and not Path(path).exists():
                    cause = f"{name}: there is no file {path}"
            raise HeadraceError(f"cannot use these Kafka settings: {cause}") from None


def _log_denial(logged: set[str | None], error: KafkaError | None, message: Message) -> None:
    """For heartbeats, whose fate nobody waits for."""
    if error and forbidden(error) and message.topic() not in logged:
        logged.add(message.topic())
        logger.error("%s", denial(error, f"write to {message.topic()}"))
