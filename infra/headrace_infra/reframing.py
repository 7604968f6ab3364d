"""Kafka clients that write and read Confluent's framing, so that the rest of Headrace knows only its own."""

import struct
import time
from typing import Any

from confluent_kafka import Consumer, KafkaError, Message, Producer, TopicPartition

from headrace_infra.refusals import UnavailableError
from headrace_infra.registry import Registry, UnknownSchemaError
from headrace_schemas.errors import MalformedError
from headrace_schemas.framing import HEADER_BYTES, Unreadable, record_names

HELD_UP = KafkaError._VALUE_DESERIALIZATION
"""The code of an event which says that the next record waits for the registry."""

# It holds the header that the id replaced. With it, Headrace reads its own records without any registry.
_SCHEMA_HEADER = "headrace.schema"
_PREFIX = struct.Struct(">BI")
_REMIND_SECONDS, _RETRY_SECONDS = 5.0, 0.25
# A registry's replica can hear of a schema after the first record that uses it has arrived.
_NEW_SCHEMA_SECONDS = 5.0


class ReframingProducer(Producer):
    def __init__(self, settings: dict[str, Any], registry: Registry) -> None:
        super().__init__(settings)
        self._registry = registry

    def produce(self, topic: str, value: Any = None, *arguments: Any, **options: Any) -> None:
        """Raises `UnavailableError`, and sends nothing, if the record's id cannot be had."""
        if value and (name := record_names().get(header := value[:HEADER_BYTES])):
            value = _PREFIX.pack(0, self._registry.id_for(topic, name)) + value[HEADER_BYTES:]
            options["headers"] = {**dict(options.get("headers") or {}), _SCHEMA_HEADER: header}
        super().produce(topic, value, *arguments, **options)


class ReframingConsumer(Consumer):
    """A record whose schema cannot be fetched is held, with all behind it, and `HELD_UP` events say why."""

    def __init__(self, settings: dict[str, Any], registry: Registry | None) -> None:
        super().__init__(settings)
        self._registry = registry
        self._held: Message | None = None
        self._retry_at = self._remind_at = 0.0

    def poll(self, timeout: float = -1) -> Message | None:
        if self._held is not None:
            wait_seconds = max(0.0, self._retry_at - time.monotonic())
            time.sleep(wait_seconds if timeout < 0 else min(timeout, wait_seconds))
            return self._release(self._held) if time.monotonic() >= self._retry_at else None
        message = Consumer.poll(self, timeout)
        if message is None or not (value := message.value()) or value[0] or message.error():
            return message
        self._remind_at = 0.0
        return self._release(message)

    def consume(self, num_messages: int = 1, timeout: float = -1) -> list[Message]:
        """Waits only for the first."""
        messages: list[Message] = []
        while len(messages) < num_messages and (message := self.poll(0 if messages else timeout)) is not None:
            messages.append(message)
        return messages

    def assign(self, partitions: list[TopicPartition]) -> None:
        self._held = None
        super().assign(partitions)

    def unassign(self) -> None:
        self._held = None
        super().unassign()

    def incremental_unassign(self, partitions: list[TopicPartition]) -> None:
        if self._held is not None and self._held.partition() in [place.partition for place in partitions]:
            self._held = None
        super().incremental_unassign(partitions)

    def _release(self, message: Message) -> Message | None:
        value, now = message.value() or b"", time.monotonic()
        self._held, self._retry_at = message, now + _RETRY_SECONDS
        try:
            value = self._translate(message, value)
        except UnavailableError as error:
            if now < self._remind_at:
                return None
            self._remind_at = now + _REMIND_SECONDS
            return Message(message.topic(), message.partition(), error=KafkaError(HELD_UP, str(error)))
        except MalformedError as error:
            age_seconds = time.time() - message.timestamp()[1] / 1000
            if isinstance(error, UnknownSchemaError) and abs(age_seconds) < _NEW_SCHEMA_SECONDS:
                return None
            value = Unreadable(value)
            value.reason = str(error)
        self._held = None
        message.set_value(value)
        return message

    def _translate(self, message: Message, value: bytes) -> bytes:
        if len(value) < _PREFIX.size or not 0 < (schema_id := _PREFIX.unpack_from(value)[1]) < 2**31:
            return value
        header = dict(message.headers() or ()).get(_SCHEMA_HEADER)
        if isinstance(header, bytes) and header in record_names():
            return header + value[_PREFIX.size :]
        if self._registry is None:
            raise MalformedError(f"schema {schema_id} in Confluent's framing needs kafka.schema_registry_url")
        return self._registry.writer(schema_id).translate(value, _PREFIX.size)
