"""Reading one partition: a range of it, its newest record, or whatever comes next."""

import logging
import time
from collections.abc import Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, NamedTuple, Self

from confluent_kafka import OFFSET_BEGINNING, KafkaError, Message, TopicPartition

from headrace_infra.kafka import TIMEOUT_SECONDS, Cluster, UnavailableError
from headrace_infra.provision import ask_about, facts_from
from headrace_infra.reframing import HELD_UP
from headrace_infra.refusals import denial
from headrace_schemas.errors import HeadraceError, MalformedError
from headrace_schemas.records import RecordT, decode

logger = logging.getLogger(__name__)

_IDENTIFY_SECONDS = _START_SECONDS = 2.0
FIRST_STRIDE = 4
_DERAILING = (KafkaError._AUTO_OFFSET_RESET, KafkaError.TOPIC_AUTHORIZATION_FAILED, HELD_UP)


class OffsetGoneError(HeadraceError):
    """The partition does not hold the offset that was asked for."""


def offset_of(message: Message) -> int:
    offset = message.offset()
    assert offset is not None
    return offset


def place_of(message: Message) -> tuple[int, int]:
    return message.partition() or 0, offset_of(message)


def raise_if_blocked(error: KafkaError, topic: str) -> None:
    """For a reader's events that say why no record will come."""
    if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
        raise denial(error, f"read {topic}")
    if error.code() == HELD_UP:
        raise UnavailableError(error.str())


def decode_or_skip(message: Message, *kinds: type[RecordT]) -> RecordT | None:
    """One stray message on a topic must not stop its readers."""
    if message.value() is None:  # A tombstone.
        return None
    try:
        return decode(message.value(), *kinds)
    except MalformedError as error:
        logger.warning("skipped offset %s of %s: %s", message.offset(), message.topic(), error)
        return None


class PartitionReader:
    """Reads committed records on demand, and costs the broker nothing in between."""

    def __init__(
        self, cluster: Cluster, topic: str, partition: int = 0, timeout_seconds: float = TIMEOUT_SECONDS
    ) -> None:
        self._cluster, self._topic, self._partition = cluster, topic, partition
        self._timeout_seconds = timeout_seconds
        self._reading: object = None
        self._located = False
        # A seek waits out the fetch in flight, so fetches must return at once.
        self._consumer = cluster.consumer(
            {"enable.partition.eof": True, "fetch.wait.max.ms": 2, "queued.max.messages.kbytes": 4096}
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._reading = None
        self._consumer.close()

    def bounds(self) -> tuple[int, int]:
        """The first offset, and the one after the last."""
        bounds = self._cluster.bounds(self._consumer, self._topic, self._partition, self._timeout_seconds)
        self._located = True
        return bounds

    def read(self, start: int = OFFSET_BEGINNING, end: int | None = None) -> Generator[Message, None, None]:
        """Messages from `start` to before `end`, or to the end of what is committed."""
        if not self._located:  # Assigned a topic that it has not asked about, a client can take a second to find it.
            self.bounds()
        self._reading = token = object()
        self._consumer.assign([TopicPartition(self._topic, self._partition, start)])
        try:
            while (message := self._next(start)) is not None and (end is None or offset_of(message) < end):
                yield message
                if offset_of(message) + 1 == end:
                    return
        finally:
            # A reader that was left unfinished can be collected after `close`, or after a later `read`.
            if self._reading is token:
                self._consumer.unassign()

    def _next(self, start: int) -> Message | None:
        deadline = time.monotonic() + self._timeout_seconds
        while (remaining := deadline - time.monotonic()) > 0:
            if (message := self._consumer.poll(remaining)) is None:
                continue
            if (error := message.error()) is None:
                return message
            if error.code() == KafkaError._PARTITION_EOF:
                return None
            if error.code() == KafkaError._AUTO_OFFSET_RESET:
                raise OffsetGoneError(f"{self._topic}[{self._partition}] does not hold offset {start}")
            raise_if_blocked(error, self._topic)
        raise UnavailableError(f"no answer from Kafka at {self._cluster.bootstrap_servers} for {self._topic}")

    def newest(self, *kinds: type[RecordT]) -> tuple[RecordT, Message] | None:
        return next(self.backwards(*kinds), None)

    def backwards(
        self, *kinds: type[RecordT], before: int | None = None
    ) -> Generator[tuple[RecordT, Message], None, None]:
        """Transaction markers and aborted records use offsets too, so this looks back in growing strides."""
        first, end = self.bounds()
        end, stride = end if before is None else before, FIRST_STRIDE
        while end > first:
            start = max(first, end - stride)
            for message in reversed(list(self.read(start, end))):
                if (record := decode_or_skip(message, *kinds)) is not None:
                    yield record, message
            end, stride = start, min(stride * 4, 1024)


def newest_record(cluster: Cluster, topic: str, *kinds: type[RecordT]) -> RecordT | None:
    with PartitionReader(cluster, topic) as reader:
        found = reader.newest(*kinds)
    return found[0] if found else None


class Arrival(NamedTuple, Generic[RecordT]):
    record: RecordT
    message: Message


class Tail(Generic[RecordT]):
    """Follows a one-partition topic where only the newest record matters."""

    def __init__(self, cluster: Cluster, topic: str, kind: type[RecordT]) -> None:
        self._cluster, self._topic, self._kind = cluster, topic, kind
        self._consumer = cluster.consumer()
        self._admin = cluster.admin()
        self._assigned = False
        self._question: Future[Any] | None = None
        self._ask_at = 0.0
        self.topic_id: str | None = None
        """Of the topic that the last arrivals came from. It changes if the topic is deleted and made again."""

    def close(self) -> None:
        self._consumer.close()
        # An admin client has no `close`: its threads end with its last reference.
        with suppress(AttributeError):
            del self._admin

    def poll(self, timeout_seconds: float) -> list[Arrival[RecordT]]:
        """What arrived since the last call; at first, the newest record. Raises `UnavailableError`."""
        if not self._assigned or self._replaced():
            return self._start()
        if (first := self._consumer.poll(timeout_seconds)) is None:
            return []
        arrivals: list[Arrival[RecordT]] = []
        for message in [first, *self._consumer.consume(1000, 0)]:
            if error := message.error():
                # Starting again either finds the place, or raises the reason.
                self._assigned &= error.code() not in _DERAILING
            elif (record := decode_or_skip(message, self._kind)) is not None:
                arrivals.append(Arrival(record, message))
        return arrivals

    def newest(self, known: RecordT | None) -> RecordT | None:
        """Never waits. `known` is what this gave last time."""
        topic_id, arrivals = self.topic_id, self.poll(0)
        return arrivals[-1].record if arrivals else known if topic_id == self.topic_id else None

    def _replaced(self) -> bool:
        """A consumer keeps its offset when its topic is made again, and so skips records or stalls."""
        if self._question is None and time.monotonic() >= self._ask_at:
            self._question = ask_about(self._admin, self._topic)
        if self._question is None or not self._question.done():
            return False
        answer, self._question, self._ask_at = self._question, None, time.monotonic() + _IDENTIFY_SECONDS
        try:
            return facts_from(answer, self._topic).id != self.topic_id
        except UnavailableError:
            return False

    def _start(self) -> list[Arrival[RecordT]]:
        self._assigned, self._question = False, None
        with PartitionReader(self._cluster, self._topic, timeout_seconds=_START_SECONDS) as reader:
            # This says best what is wrong with the address or the name.
            reader.bounds()
            topic_id = facts_from(ask_about(self._admin, self._topic), self._topic).id
            found = reader.newest(self._kind)
        if self.topic_id not in (None, topic_id):
            logger.warning("%s was deleted and made again: following the new topic", self._topic)
            stale, self._consumer = self._consumer, self._cluster.consumer()
            stale.close()
        self._cluster.bounds(self._consumer, self._topic, 0, _START_SECONDS)  # As in `PartitionReader.read`.
        self.topic_id, self._ask_at = topic_id, time.monotonic() + _IDENTIFY_SECONDS
        start = offset_of(found[1]) + 1 if found else OFFSET_BEGINNING
        self._consumer.assign([TopicPartition(self._topic, 0, start)])
        self._assigned = True
        return [Arrival(*found)] if found else []
