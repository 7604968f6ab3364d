"""Commits ingest's progress to a consumer group, only so that lag tools work. The store's offsets are what counts."""

from contextlib import suppress
from functools import partial

from confluent_kafka import KafkaException, TopicPartition

from headrace_infra.kafka import Cluster
from headrace_learner.worker import Worker
from headrace_schemas.topics import Topics


class GroupOffsets:
    """Has a client and a thread of its own.

    With the broker away, a pending commit holds up its consumer's `close` for 45 s. The admin client's
    group calls are no way round that: librdkafka aborts the process if the connection drops during one.
    """

    def __init__(self, cluster: Cluster, topics: Topics) -> None:
        self._topic = topics.transitions
        self._consumer = cluster.consumer({"group.id": f"{topics.name}.learner"})
        self._worker = Worker(retry_seconds=0)

    def commit(self, positions: dict[int, int]) -> None:
        self._worker.give(partial(self._commit, [TopicPartition(self._topic, *item) for item in positions.items()]))

    def close(self) -> None:
        self._worker.close()

    def _commit(self, offsets: list[TopicPartition]) -> bool:
        with suppress(KafkaException):
            self._consumer.commit(offsets=offsets, asynchronous=False)
            self._consumer.poll(0)  # Connection errors would pile up in its queue.
        return True
