"""Moves steps from the transitions topic into the store, and bad ones to the rejected topic."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from headrace_infra import telemetry
from headrace_infra.kafka import TIMEOUT_SECONDS, Cluster, UnavailableError
from headrace_infra.provision import TopicFacts, ask_about, describe_topic, facts_from
from headrace_infra.reading import offset_of
from headrace_infra.reframing import HELD_UP
from headrace_learner.alerts import Alerts
from headrace_learner.ranks.seat import ALONE, Seat
from headrace_learner.replay.blocks import Bookmark, Entry
from headrace_learner.replay.group_offsets import GroupOffsets
from headrace_learner.replay.intake import Intake
from headrace_learner.replay.seen import Seen
from headrace_learner.replay.store import ReplayStore
from headrace_learner.training.phases import Phases
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import Rejection, encode
from headrace_schemas.topics import Topics

logger = logging.getLogger(__name__)

_BATCH_BYTES = 2**20
_BATCH_MESSAGES = 4096
_CHECK_SECONDS = 2.0
_UNREADABLE = (KafkaError._BAD_MSG, KafkaError._BAD_COMPRESSION, KafkaError._NOT_IMPLEMENTED)


class TopicReplacedError(HeadraceError):
    """The transitions topic is another one than at the start."""


class Reach(NamedTuple):
    """How far into the topic the store is."""

    positions: dict[int, int]
    lag: int
    """Messages not yet stored."""
    near_the_end: bool
    """Whether all that Kafka held at the start has been stored."""
    behind: int | None
    """The log's time, in milliseconds, through which the partitions that lag are stored."""
    newest: int

    @classmethod
    def of(cls, ranks: "list[Reach]") -> "Reach":
        return cls(
            {partition: offset for one in ranks for partition, offset in one.positions.items()},
            sum(one.lag for one in ranks),
            all(one.near_the_end for one in ranks),
            min((one.behind for one in ranks if one.behind is not None), default=None),
            max(one.newest for one in ranks),
        )

    @property
    def clock(self) -> int:
        """The log's time through which every partition is stored."""
        return self.newest if self.behind is None else self.behind


class Ingest:
    """Reads the partitions that belong to `seat`."""

    def __init__(
        self,
        cluster: Cluster,
        topics: Topics,
        facts: TopicFacts,
        store: ReplayStore,
        alerts: Alerts,
        phases: Phases | None = None,
        seat: Seat = ALONE,
    ) -> None:
        self._phases, self._seat, self._partitions = phases or Phases(), seat, 0
        self._cluster, self._topics, self._topic = cluster, topics, topics.transitions
        self._store, self._alerts = store, alerts
        self._intake = Intake(store.spaces, store.totals.exclusions)
        if store.totals.topic_id != facts.id:
            if store.totals.topic_id:
                alerts.event(
                    "topic",
                    f"{self._topic} was deleted and created again, so it is read from its start. Stored steps "
                    "are kept, but any that the old topic held unread are gone.",
                )
            store.amend(topic_id=facts.id, bookmarks={})
        self._consumer = cluster.consumer(
            {
                "enable.partition.eof": True,
                "max.partition.fetch.bytes": 4 * 2**20,
                "fetch.max.bytes": 16 * 2**20,
                "queued.max.messages.kbytes": 16 * 1024,
                "fetch.wait.max.ms": 100,
            }
        )
        self._rejected = cluster.producer({"message.timeout.ms": 0})
        self._admin = cluster.admin()
        self._answer = ask_about(self._admin, self._topic)
        self._check_at = 0.0
        self._first_ends: dict[int, int] = {}
        self._unverified: dict[int, Bookmark] = {}
        self.positions: dict[int, int] = {}
        """The next offset of each partition. It can pass the store's, over transaction markers."""
        self.earliest: dict[int, int] = {}
        self.spans: deque[str] = deque(maxlen=telemetry.MAX_LINKS)
        self.listener: Callable[[Entry], None] = lambda _: None
        """Is shown what has just been stored."""
        self._add_partitions(facts.partitions)
        self._group = GroupOffsets(cluster, topics)

    def close(self) -> None:
        self._group.close()
        self._rejected.purge()
        self._consumer.close()

    def step(self, wait_seconds: float) -> bool:
        """Store one batch of messages. Returns whether Kafka is known to have more."""
        if time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + _CHECK_SECONDS
            self._check_topic()
        batch: dict[int, list[Message]] = defaultdict(list)
        size = count = 0
        event = None
        while size < _BATCH_BYTES and count < _BATCH_MESSAGES:
            if (message := self._consumer.poll(0) if count else self._await(wait_seconds)) is None:
                break
            if message.error():
                event = message
                break
            if not self._unverified or self._verify(message):
                batch[message.partition() or 0].append(message)
            size, count = size + len(message), count + 1
        if batch:
            self._store_batch(batch)
            self._alerts.clear("held up")
        if event is not None:
            self._handle(event)
        return any(self._lags().values())

    def _await(self, seconds: float) -> Message | None:
        with self._phases("idle"):
            return self._consumer.poll(seconds)

    def reach(self, ask_broker: bool = False) -> Reach:
        """As of the last fetch, unless the broker is asked."""
        marks, positions, lags = self._store.totals.bookmarks, self.positions, self._lags(ask_broker)
        times = {number: marks[number].timestamp if number in marks else 0 for number in positions}
        return Reach(
            positions=dict(positions),
            lag=sum(lags.values()),
            near_the_end=all(positions[number] >= end for number, end in self._first_ends.items()),
            # One offset may be a transaction's marker.
            behind=min((times[number] for number, lag in lags.items() if lag > 1), default=None),
            newest=max(times.values(), default=0),
        )

    def _lags(self, ask_broker: bool = False) -> dict[int, int]:
        return {
            number: max(0, self._bounds(number, not ask_broker)[1] - offset)
            for number, offset in self.positions.items()
        }

    def _store_batch(self, batch: dict[int, list[Message]]) -> None:
        messages = [message for group in batch.values() for message in group]
        links = map(
            telemetry.context_from, islice(filter(None, map(telemetry.trace_of, messages)), telemetry.MAX_LINKS)
        )
        attributes = {
            "messaging.batch.message_count": len(messages),
            "messaging.consumer.group.name": f"{self._topics.name}.learner",
        }
        with telemetry.kafka_span("ingest", "process", self._topic, attributes, links) as span:
            seen = Seen(self._store.mark)
            results = [self._intake.sort(partition, batch[partition], seen) for partition in sorted(batch)]
            # Rejections go out first: a crash in between repeats one, and never loses one.
            self._reject([rejection for _, rejections in results for rejection in rejections])
            self._store.append([entry for entry, _ in results], seen.marks())
            self.positions |= {entry.source.partition: entry.source.end for entry, _ in results}
            if span.is_recording():
                self.spans.append(telemetry.current_headers().get("traceparent", ""))
            with self._phases("watch"):
                for entry, _ in results:
                    self.listener(entry)

    def _reject(self, rejections: list[Rejection]) -> None:
        if not rejections:
            return
        errors: list[KafkaError | None] = []
        for rejection in rejections:
            key = f"{rejection.partition}/{rejection.offset}".encode()
            self._rejected.produce(
                self._topics.rejected,
                encode(rejection),
                key,
                on_delivery=lambda error, _: errors.append(error),
            )
        if self._rejected.flush(TIMEOUT_SECONDS) or any(errors):
            cause = next((error.str() for error in errors if error), "no answer from Kafka")
            raise UnavailableError(f"cannot write to {self._topics.rejected}: {cause}")
        first = rejections[0]
        logger.warning(
            "%d rejections written to %s; the first, at partition %d offset %d: %s",
            *(len(rejections), self._topics.rejected, first.partition, first.offset, first.reason),
        )

    def _check_topic(self) -> None:
        if self._answer.done():
            answer, self._answer = self._answer, ask_about(self._admin, self._topic)
            try:
                facts = facts_from(answer, self._topic)
            except UnavailableError as error:
                self._alerts.set("kafka", f"{error}. Ingest goes on once Kafka has the topic again.")
                return
            self._alerts.clear("kafka")
            self._require_same_topic(facts)
            if facts.partitions > self._partitions:
                logger.info("%s has grown to %d partitions", self._topic, facts.partitions)
                self._add_partitions(facts.partitions)
            self.earliest |= {
                partition: low for partition in self.positions if (low := self._bounds(partition, True)[0]) >= 0
            }
            if self.positions:
                self._group.commit(self.positions)

    def _require_same_topic(self, facts: TopicFacts) -> None:
        if facts.id != self._store.totals.topic_id:
            raise TopicReplacedError(f"{self._topic} was deleted and created again")

    def _add_partitions(self, count: int) -> None:
        with suppress(KafkaException):  # It only refreshes the client's view, and `_seek` reports an outage.
            self._consumer.list_topics(self._topic, timeout=TIMEOUT_SECONDS)
        for partition in filter(self._seat.owns, range(self._partitions, count)):
            self._seek(partition)
        self._partitions = count

    def _seek(self, partition: int) -> None:
        """Go to the stored offset, or say why that is impossible and go to the oldest that Kafka has."""
        low, high = self._bounds(partition)
        self.earliest[partition] = low
        self._first_ends.setdefault(partition, high)
        bookmark = self._store.totals.bookmarks.get(partition, Bookmark(0, 0))
        if bookmark.offset > high:
            return self._rewind(partition)
        if bookmark.offset < low:
            self._alerts.event(
                f"missed {partition}",
                f"offsets {bookmark.offset} to {low - 1} of {self._topic}[{partition}] were deleted before "
                "they were stored. Ingest goes on after them; raise the topic's retention.ms to prevent this.",
            )
            totals = self._store.totals
            bookmarks = totals.bookmarks | {partition: Bookmark(low, 0)}
            self._store.amend(missed=totals.missed + low - bookmark.offset, bookmarks=bookmarks)
        start = max(low, bookmark.offset - 1)
        self._unverified.pop(partition, None)
        if start < bookmark.offset:
            self._unverified[partition] = bookmark
        assignment = [TopicPartition(self._topic, partition, start)]
        if partition in self.positions:
            self._consumer.incremental_unassign(assignment)
        self._consumer.incremental_assign(assignment)
        self.positions[partition] = max(low, bookmark.offset)
        return None

    def _verify(self, message: Message) -> bool:
        """After a seek, the first message is the last one stored. Returns whether this one is new."""
        partition = message.partition() or 0
        if (bookmark := self._unverified.pop(partition, None)) is None:
            return True
        if Bookmark(offset_of(message) + 1, message.timestamp()[1]) != bookmark:
            self._rewind(partition)
        return False

    def _rewind(self, partition: int) -> None:
        self._alerts.event(
            f"cut {partition}",
            f"Kafka has lost the end of {self._topic}[{partition}], so the partition is read again and steps "
            "already stored are dropped as duplicates. Replicate the topic to prevent this.",
        )
        start = Bookmark(self._bounds(partition)[0], 0)
        self._store.amend(bookmarks=self._store.totals.bookmarks | {partition: start})
        self._seek(partition)

    def _handle(self, event: Message) -> None:
        error, partition = event.error(), event.partition() or 0
        assert error is not None
        if error.code() == KafkaError._PARTITION_EOF:
            self.positions[partition] = max(self.positions[partition], offset_of(event))
        elif error.code() == KafkaError._AUTO_OFFSET_RESET:
            # A new topic under the old name looks like a cut log, so that is ruled out first.
            self._require_same_topic(describe_topic(self._admin, self._topic))
            self._seek(partition)
        elif error.code() in _UNREADABLE:
            self._alerts.event(
                f"unreadable {partition}",
                f"a batch of messages near offset {event.offset()} of {self._topic}[{partition}] cannot be read "
                f"({error.str()}), and its steps are not stored. Check the broker's disk.",
            )
        elif error.code() in (HELD_UP, KafkaError.TOPIC_AUTHORIZATION_FAILED):
            self._alerts.set("held up", f"steps wait in {self._topic}: {error.str()}")
        else:
            logger.warning("reading %s: %s", self._topic, error.str())

    def _bounds(self, partition: int, cached: bool = False) -> tuple[int, int]:
        if cached:
            return self._consumer.get_watermark_offsets(TopicPartition(self._topic, partition), cached=True)
        return self._cluster.watermarks(self._consumer, self._topic, partition)
