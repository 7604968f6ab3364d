"""Creates a loop's topics, and describes them."""

from concurrent.futures import Future
from contextlib import closing
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from headrace_infra.kafka import TIMEOUT_SECONDS, Cluster, UnavailableError
from headrace_schemas.decisions import SHARDS
from headrace_schemas.errors import HeadraceError
from headrace_schemas.topics import Topics
from headrace_schemas.transitions import MAX_MESSAGE_BYTES

_DAY_MS, _HOUR_MS = 86_400_000, "3600000"


class TopicFacts(NamedTuple):
    id: str
    partitions: int


def create_topics(
    cluster: Cluster, topics: Topics, partitions: int, retention_days: float, joining: bool = False
) -> TopicFacts:
    """Create those that are missing, and describe the transitions topic. Late rewards need those for `joining`."""
    timed = {"cleanup.policy": "delete", "retention.ms": str(round(retention_days * _DAY_MS))}
    kept = {"cleanup.policy": "compact", "retention.ms": "-1"}
    # Compaction skips the active segment, so topics where only the newest record matters roll early.
    newest = kept | {"segment.bytes": str(2**20)}
    wanted = {
        topics.transitions: (partitions, timed),
        topics.rejected: (1, timed),
        topics.journal: (1, timed),
        topics.returns: (1, timed),
        topics.agents: (1, {"cleanup.policy": "delete", "retention.ms": _HOUR_MS, "segment.ms": _HOUR_MS}),
        # Pruned versions leave the disk once their segment has rolled.
        topics.policies: (1, kept | {"segment.bytes": str(64 * 2**20), "segment.ms": _HOUR_MS}),
        topics.control: (1, newest),
        topics.guard: (1, newest),
        topics.history: (1, {"cleanup.policy": "delete", "retention.ms": "-1"}),
        topics.rollout: (1, newest),
        topics.status: (1, newest),
    }
    if joining:
        wanted |= {topics.decisions: (SHARDS, timed), topics.unjoined: (1, timed), topics.joins: (1, newest)}
    # The broker's clock stamps records, so an agent with a wrong one cannot get its steps expired early.
    always = {"message.timestamp.type": "LogAppendTime", "retention.bytes": "-1"}
    always["max.message.bytes"] = str(MAX_MESSAGE_BYTES)
    admin = cluster.admin()
    try:
        metadata = admin.list_topics(timeout=TIMEOUT_SECONDS)
    except KafkaException as error:
        raise cluster.unreachable(error) from error
    replicas = min(3, len(metadata.brokers))
    missing = [
        NewTopic(name, count, replicas, config=config | always)
        for name, (count, config) in wanted.items()
        if name not in metadata.topics
    ]
    futures = admin.create_topics(missing, request_timeout=TIMEOUT_SECONDS) if missing else {}
    for name, future in futures.items():
        try:
            future.result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise HeadraceError(f"cannot create topic {name}: {error.args[0].str()}") from error
    return {name: describe_topic(admin, name) for name in wanted}[topics.transitions]


def ask_about(admin: AdminClient, topic: str) -> Future[Any]:
    """Does not wait. `facts_from` reads the answer."""
    return admin.describe_topics(TopicCollection([topic]), request_timeout=TIMEOUT_SECONDS)[topic]


def facts_from(answer: Future[Any], topic: str) -> TopicFacts:
    try:
        description = answer.result()
    except KafkaException as error:
        raise UnavailableError(f"cannot describe topic {topic}: {error.args[0].str()}") from error
    if any(partition.leader is None for partition in description.partitions):
        raise UnavailableError(f"a partition of {topic} has no leader")
    return TopicFacts(str(description.topic_id), len(description.partitions))


def partition_bounds(cluster: Cluster, topic: str) -> dict[int, tuple[int, int]]:
    """For each partition, its first offset and the one after its last."""
    with closing(cluster.consumer()) as consumer:
        try:
            partitions = consumer.list_topics(topic, timeout=TIMEOUT_SECONDS).topics[topic].partitions
        except KafkaException as error:
            raise cluster.unreachable(error) from error
        return {number: cluster.bounds(consumer, topic, number) for number in partitions or [0]}


@retry(
    retry=retry_if_exception_type(UnavailableError),
    stop=stop_after_delay(TIMEOUT_SECONDS),
    wait=wait_fixed(0.02),
    reraise=True,
)
def describe_topic(admin: AdminClient, topic: str) -> TopicFacts:
    """Patient, since brokers learn of a new topic a moment after the controller has confirmed it."""
    return facts_from(ask_about(admin, topic), topic)
