"""Reading ranges of every partition of a topic at once, as fast as Kafka gives them. No group sees it."""

import time
from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple, TypeAlias

from confluent_kafka import KafkaError, Message, TopicPartition

from headrace_infra.kafka import TIMEOUT_SECONDS, Cluster, UnavailableError
from headrace_infra.provision import partition_bounds
from headrace_infra.reading import OffsetGoneError, offset_of, raise_if_blocked
from headrace_schemas.errors import HeadraceError

Spans: TypeAlias = dict[int, tuple[int, int]]


class Place(NamedTuple):
    """A part of a topic. Its offsets count in every partition, unless one is named."""

    partition: int | None = None
    first_offset: int = 0
    last_offset: int | None = None


def spans_of(cluster: Cluster, topic: str, place: Place = Place(), since_ms: int = 0) -> Spans:  # noqa: B008 (a tuple)
    """For each partition, the first offset and the one after the last, as of now."""
    bounds = partition_bounds(cluster, topic)
    if place.partition is not None:
        if place.partition not in bounds:
            raise HeadraceError(f"--partition: {topic} has partitions 0 to {len(bounds) - 1}")
        bounds = {place.partition: bounds[place.partition]}
    if since_ms > 0:
        with closing(cluster.consumer()) as consumer:
            asked = [TopicPartition(topic, partition, since_ms) for partition in bounds]
            for found in consumer.offsets_for_times(asked, TIMEOUT_SECONDS):
                high = bounds[found.partition][1]
                bounds[found.partition] = high if found.offset < 0 else min(found.offset, high), high
    end = 2**62 if place.last_offset is None else place.last_offset + 1
    return {partition: (max(low, place.first_offset), min(high, end)) for partition, (low, high) in bounds.items()}


def scan(cluster: Cluster, topic: str, spans: Spans) -> Generator[Message, None, None]:
    """Each partition in order, and mixed with the others."""
    ends = {partition: end for partition, (start, end) in spans.items() if start < end}
    settings = {"enable.partition.eof": True, "max.partition.fetch.bytes": 4 * 2**20, "fetch.wait.max.ms": 10}
    with closing(cluster.consumer(settings)) as consumer:
        consumer.assign([TopicPartition(topic, partition, spans[partition][0]) for partition in ends])
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while ends:
            message = consumer.poll(0.5)
            error = message.error() if message is not None else None
            if error and error.code() == KafkaError._AUTO_OFFSET_RESET:
                raise OffsetGoneError(f"retention deleted part of {topic} while it was being read; try again")
            if error:
                raise_if_blocked(error, topic)
            if message is None or (error and error.code() != KafkaError._PARTITION_EOF):
                if time.monotonic() > deadline:
                    raise UnavailableError(f"no answer from Kafka at {cluster.bootstrap_servers} for {topic}")
                continue
            if (partition := message.partition() or 0) in ends:
                if not error and offset_of(message) < ends[partition]:
                    yield message
                if error or offset_of(message) + 1 >= ends[partition]:
                    del ends[partition]
                    consumer.pause([TopicPartition(topic, partition)])
            deadline = time.monotonic() + TIMEOUT_SECONDS
