"""Creates the topics of a loop that are missing, checks the others, and describes them."""

import logging
from concurrent.futures import Future
from contextlib import closing
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ClusterMetadata,
    ConfigResource,
    ResourceType,
)
from confluent_kafka.cimpl import NewTopic
from tenacity import retry, retry_if_exception, stop_after_delay, wait_fixed

from headrace_infra.kafka import TIMEOUT_SECONDS, Cluster, UnavailableError
from headrace_infra.refusals import DeniedError, denial, forbidden
from headrace_infra.topic_plan import MOST_REPLICAS, Misfit, TopicPlan, misfits, plan_topics
from headrace_schemas.errors import HeadraceError
from headrace_schemas.topics import Topics

logger = logging.getLogger(__name__)

_NAMED_MISFITS = 3
# Brokers learn of a new topic a moment after the controller has confirmed it.
_patiently = retry(
    retry=retry_if_exception(lambda error: type(error) is UnavailableError),
    stop=stop_after_delay(TIMEOUT_SECONDS),
    wait=wait_fixed(0.02),
    reraise=True,
)


class TopicFacts(NamedTuple):
    id: str
    partitions: int


def create_topics(
    cluster: Cluster, topics: Topics, partitions: int, retention_days: float, joining: bool = False
) -> TopicFacts:
    """Create those that are missing, check the others, and describe the transitions topic.

    Late rewards need those for `joining`.
    """
    admin = cluster.admin()
    metadata, plans = survey(cluster, admin, topics, partitions, retention_days, joining)
    found = find_misfits(admin, metadata, [plan for plan in plans if plan.name in metadata.topics])
    if faults := [str(misfit) for misfit in found if misfit.fatal]:
        # A running learner waits for the administrator, as it does for a broker.
        raise UnavailableError(f"{_some(faults)}. `headrace topics CONFIG --check` lists all that is wrong.")
    if found:
        logger.warning("%s", _some(list(map(str, found))))
    if missing := [plan for plan in plans if plan.name not in metadata.topics]:
        _create(admin, missing, len(metadata.brokers))
    if cluster.registry:
        # Now, so that a running process never needs the registry to write.
        for plan in plans:
            for record in plan.records:
                cluster.registry.id_for(plan.name, record)
    return {plan.name: describe_topic(admin, plan.name) for plan in plans}[topics.transitions]


def survey(
    cluster: Cluster, admin: AdminClient, topics: Topics, partitions: int, retention_days: float, joining: bool
) -> tuple[ClusterMetadata, list[TopicPlan]]:
    """What the cluster has, and what a loop needs in a cluster of that size."""
    metadata = cluster.ask(lambda seconds: admin.list_topics(timeout=seconds), topics.transitions)
    replicas = cluster.replicas or min(MOST_REPLICAS, len(metadata.brokers))
    return metadata, plan_topics(topics, partitions, retention_days, joining, replicas)


@_patiently
def find_misfits(admin: AdminClient, metadata: ClusterMetadata, plans: list[TopicPlan]) -> list[Misfit]:
    """For topics that exist."""
    resources = [ConfigResource(ResourceType.TOPIC, plan.name) for plan in plans]
    answers = admin.describe_configs(resources, request_timeout=TIMEOUT_SECONDS) if plans else {}
    found: list[Misfit] = []
    for plan, resource in zip(plans, resources, strict=True):
        entries = _result(answers[resource], f"read the settings of {plan.name}")
        # A topic that another process is just creating shows no partitions yet.
        if counts := [len(part.replicas) for part in metadata.topics[plan.name].partitions.values()]:
            found += misfits(plan, len(counts), min(counts), {key: entry.value for key, entry in entries.items()})
    return found


def _create(admin: AdminClient, plans: list[TopicPlan], brokers: int) -> None:
    if (replicas := plans[0].replicas) > brokers:
        raise UnavailableError(f"kafka.replicas is {replicas}, but the cluster has {brokers} running")
    new = [NewTopic(plan.name, plan.partitions, plan.replicas, config=plan.settings) for plan in plans]
    for name, future in admin.create_topics(new, request_timeout=TIMEOUT_SECONDS).items():
        try:
            future.result()
        except KafkaException as error:
            if forbidden(error.args[0]):
                raise DeniedError(
                    f"topic {name} is missing or hidden from this user, who may not create it. "
                    "`headrace topics CONFIG` shows an administrator what to make."
                ) from error
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise HeadraceError(f"cannot create topic {name}: {error.args[0].str()}") from error


def _some(lines: list[str]) -> str:
    more = len(lines) - _NAMED_MISFITS
    return "; ".join(lines[:_NAMED_MISFITS]) + (f"; and {more} more" if more > 0 else "")


def _result(answer: Future[Any], action: str) -> Any:
    try:
        return answer.result()
    except KafkaException as error:
        if forbidden(error.args[0]):
            raise denial(error.args[0], action) from error
        raise UnavailableError(f"cannot {action}: {error.args[0].str()}") from error


def ask_about(admin: AdminClient, topic: str) -> Future[Any]:
    """Does not wait. `facts_from` reads the answer."""
    return admin.describe_topics(TopicCollection([topic]), request_timeout=TIMEOUT_SECONDS)[topic]


def facts_from(answer: Future[Any], topic: str) -> TopicFacts:
    description = _result(answer, f"describe topic {topic}")
    if any(partition.leader is None for partition in description.partitions):
        raise UnavailableError(f"a partition of {topic} has no leader")
    return TopicFacts(str(description.topic_id), len(description.partitions))


def partition_bounds(cluster: Cluster, topic: str) -> dict[int, tuple[int, int]]:
    """For each partition, its first offset and the one after its last."""
    with closing(cluster.consumer()) as consumer:
        partitions = cluster.ask(lambda seconds: consumer.list_topics(topic, seconds), topic).topics[topic].partitions
        if not partitions:  # This raises the reason.
            return {0: cluster.bounds(consumer, topic, 0)}
        return {number: cluster.watermarks(consumer, topic, number) for number in partitions}


@_patiently
def describe_topic(admin: AdminClient, topic: str) -> TopicFacts:
    return facts_from(ask_about(admin, topic), topic)
