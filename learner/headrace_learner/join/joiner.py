"""One member of the joiners' consumer group: a bounded `step` over the shards that it owns."""

import logging
import math
import time
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import Self

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Message, TopicPartition
from msgspec.structs import replace

from headrace_infra import telemetry
from headrace_infra.kafka import TIMEOUT_SECONDS
from headrace_infra.provision import create_topics, describe_topic
from headrace_infra.reading import newest_record, offset_of
from headrace_learner.join.cache import JoinCache
from headrace_learner.join.commit import Committer
from headrace_learner.join.progress import committed_progress
from headrace_learner.join.rows import Rows
from headrace_learner.join.shard import Shard, prefix_of
from headrace_learner.join.timing import IDLE_TICK_INTERVAL, tick_interval
from headrace_learner.settings import Settings
from headrace_learner.training.topic_watch import TopicWatch
from headrace_schemas.decisions import SHARDS, Place, ShardProgress
from headrace_schemas.records import Rollout
from headrace_schemas.topics import Topics

logger = logging.getLogger(__name__)

_COMMIT_SECONDS = 0.1
_BUSY_COMMIT_SECONDS = 0.5
# One transaction holds about this many events, and fewer if they are large.
_WORK, _WORK_BYTES = 20_000, 16 * 2**20


class Joiner:
    """`member` names it in the group, so that after a restart it has its shards back at once."""

    def __init__(self, settings: Settings, folder: Path, member: str, hurry: bool = False) -> None:
        self._cluster, self._topics = settings.kafka.cluster, settings.topics
        self._rules, self._hurry = settings.rewards.rules(), hurry
        self._shards: dict[int, Shard] = {}
        self._work, self._ticked_at, self._assigned = 0, -math.inf, False
        self._ends: dict[int, int] = {}
        self._started_at: int | None = None
        with ExitStack() as stack:
            self._cache = stack.enter_context(closing(JoinCache(folder)))
            create_topics(self._cluster, self._topics, settings.kafka.partitions, settings.kafka.retention_days, True)
            # Agents go by the published spaces. Those in the file may be an edit that the learner has refused.
            rollout = newest_record(self._cluster, self._topics.rollout, Rollout)
            spaces = rollout.spaces if rollout else settings.spaces.resolve()
            self._rows = Rows(spaces)
            self._most_work = min(_WORK, _WORK_BYTES // self._rows.step_bytes)
            self._topic_id = describe_topic(self._cluster.admin(), self._topics.decisions).id
            self._topic_watch = TopicWatch(self._cluster, [self._topics.decisions, self._topics.joins])
            committer = Committer(self._cluster, self._topics, spaces, member, self._topic_id)
            self._committer = stack.enter_context(closing(committer))
            self._consumer = stack.enter_context(closing(self._cluster.consumer(_group(self._topics, member))))
            self._consumer.subscribe([self._topics.decisions], on_assign=self._take_over, on_revoke=self._let_go)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def caught_up(self) -> bool:
        """Whether every window that was due when the shards were taken over has been closed, stitched and committed."""
        if not self._shards or self._started_at is None:
            return self._assigned and not self._shards
        due = self._started_at - self._rules.window - 1
        return not self._work and all(shard.forwarded_through >= due for shard in self._shards.values())

    def step(self) -> None:
        """Read for a moment, and commit what came of it."""
        self._topic_watch.check()
        started = time.monotonic()
        while (elapsed := time.monotonic() - started) < _BUSY_COMMIT_SECONDS:
            if (message := self._consumer.poll(max(0.0, _COMMIT_SECONDS - elapsed))) is None:
                break
            self._handle(message)
        idle = all(shard.idle for shard in self._shards.values())
        interval = IDLE_TICK_INTERVAL if idle else tick_interval(self._rules)
        tick = self._hurry or time.monotonic() - self._ticked_at >= interval / 1000
        if tick or any(shard.output.waiting for shard in self._shards.values()):
            self._commit(tick)

    def _handle(self, message: Message) -> None:
        if error := message.error():
            if error.fatal() or error.code() == error._AUTO_OFFSET_RESET:
                raise KafkaException(error)
            logger.warning("reading %s: %s", self._topics.decisions, error.str())
            return
        if (shard := self._shards.get(message.partition() or 0)) is None:
            return
        offset, arrived = offset_of(message), message.timestamp()[1]
        if self._started_at is None and offset >= self._ends[shard.number]:
            self._started_at = arrived
        for work in shard.handle(offset, arrived, message.value(), telemetry.trace_of(message)):
            self._work += work
            if self._work >= self._most_work:
                self._commit(False)

    def _commit(self, tick: bool) -> None:
        if shards := list(self._shards.values()):
            attributes = {"headrace.events": self._work, "messaging.consumer.group.name": f"{self._topics.name}.joiner"}
            traces = islice(chain.from_iterable(shard.output.traces for shard in shards), telemetry.MAX_LINKS)
            links = map(telemetry.context_from, traces)
            span = telemetry.kafka_span("join", "process", self._topics.decisions, attributes, links)
            # A tick alone is not worth a span.
            with span if any(shard.output.waiting for shard in shards) else ExitStack():
                progress = self._committer.commit(self._consumer, shards, tick)
            # Only now, so that the cache is never ahead of Kafka.
            self._cache.write(chain.from_iterable(map(Shard.take_changes, shards, progress)))
        self._work = 0
        self._ticked_at = time.monotonic() if tick else self._ticked_at

    def _let_go(self, _: Consumer, __: list[TopicPartition]) -> None:
        """What was not committed is the next owner's to do."""
        self._shards, self._assigned, self._work = {}, False, 0

    def _take_over(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        numbers = [partition.partition for partition in partitions if partition.partition < SHARDS]
        committed = self._committed(consumer, numbers) if numbers else []
        self._shards = {p.shard: Shard(self._cache, self._rows, self._topic_id, p, self._rules) for p in committed}
        for number in set(range(SHARDS)) - set(numbers):
            self._cache.wipe(prefix_of(number))
        consumer.assign([self._start_of(consumer, shard) for shard in self._shards.values()])
        self._assigned, self._started_at, self._ticked_at = True, None, -math.inf
        rebuilt = sum(shard.replaying and not shard.cached for shard in self._shards.values())
        logger.info(
            "joining %d of %d shards; %d are rebuilt from %s", len(numbers), SHARDS, rebuilt, self._topics.decisions
        )

    def _committed(self, consumer: Consumer, numbers: list[int]) -> list[ShardProgress]:
        """The group's offsets wait for the last owner's transaction to end, and say which record must be seen."""
        partitions = [TopicPartition(self._topics.decisions, number) for number in numbers]
        offsets = consumer.committed(partitions, timeout=6 * TIMEOUT_SECONDS)
        if error := next((entry.error for entry in offsets if entry.error), None):
            raise KafkaException(error)
        places = {entry.partition: Place(*map(int, (entry.metadata or "").split())) for entry in offsets}
        return committed_progress(self._cluster, self._topics, self._topic_id, places)

    def _start_of(self, consumer: Consumer, shard: Shard) -> TopicPartition:
        topic, committed = self._topics.decisions, shard.committed
        first, self._ends[shard.number] = self._cluster.bounds(consumer, topic, shard.number)
        if first > committed.place.offset:
            logger.error(
                "offsets %d to %d of %s[%d] were deleted before they were joined",
                committed.place.offset,
                first - 1,
                topic,
                shard.number,
            )
            missed = committed.counts.get("missed", 0) + first - committed.place.offset
            shard.committed = replace(committed, counts=committed.counts | {"missed": missed})
        if shard.cached:
            return TopicPartition(topic, shard.number, max(first, shard.place.offset))
        if not committed.replay_from:
            return TopicPartition(topic, shard.number, OFFSET_BEGINNING)
        [start] = consumer.offsets_for_times(
            [TopicPartition(topic, shard.number, committed.replay_from)], TIMEOUT_SECONDS
        )
        offset = committed.place.offset if start.offset < 0 else min(start.offset, committed.place.offset)
        return TopicPartition(topic, shard.number, max(first, offset))


def _group(topics: Topics, member: str) -> dict[str, object]:
    return {
        "group.id": f"{topics.name}.joiner",
        "group.instance.id": member,
        "session.timeout.ms": 10_000,
        "heartbeat.interval.ms": 1000,
        "fetch.wait.max.ms": 50,
        "queued.max.messages.kbytes": 16 * 1024,
        "fetch.max.bytes": 8 * 2**20,
    }
