"""Copies steps into another loop, to try other settings on them."""

import hashlib
from collections.abc import Iterable

from confluent_kafka import KafkaError

from headrace_infra.kafka import TIMEOUT_SECONDS, UnavailableError
from headrace_infra.provision import create_topics
from headrace_learner.debug.search import Found, Search
from headrace_learner.settings import Settings
from headrace_schemas.errors import HeadraceError
from headrace_schemas.steps import BASELINE
from headrace_schemas.transitions import TransitionCodec

_QUEUED_MESSAGES = 256


def copy_steps(found: Iterable[Found], source: Search, target: Settings) -> int:
    """Gives the count. Forgotten steps stay behind, and the same copy made twice is stored once."""
    if (theirs := target.spaces.resolve()) != (spaces := source.spaces):
        raise HeadraceError(f"--copy-to: {target.name!r} has {theirs}, but these steps have {spaces}")
    cluster, codec, kafka = target.kafka.cluster, TransitionCodec(spaces), target.kafka
    joining = bool(target.rewards.window_seconds)
    if create_topics(cluster, target.topics, kafka.partitions, kafka.retention_days, joining).id == source.topic_id():
        raise HeadraceError("--copy-to: expected another loop, or these steps would count twice")
    producer, errors, count = cluster.producer({"linger.ms": 5}), list[KafkaError](), 0

    def delivered(error: KafkaError | None, _: object) -> None:
        errors.extend(filter(None, [error]))

    def settle() -> None:
        if producer.flush(3 * TIMEOUT_SECONDS) or errors:
            cause = errors[0].str() if errors else "no answer from Kafka"
            raise UnavailableError(f"cannot write to {target.topics.transitions}: {cause}. It is safe to run again.")

    for whole in found:
        if not len((one := whole.only(~whole.forgotten)).steps):
            continue
        steps, received, key = one.steps.copy(), one.received, str(one.message.partition()).encode()
        # There they are recorded steps: no version or canary of that loop chose them.
        steps["version"], steps["rollout"], steps["arm"] = 0, 0, BASELINE
        part = b"" if one.chosen.all() else one.chosen.tobytes()
        for start in range(0, len(steps), codec.steps_per_batch):
            identity = hashlib.sha256(b"%b/%d/%b" % (received.producer_id, start, part)).digest()[:16]
            rows = slice(start, start + codec.steps_per_batch)
            origins = received.origins and one.origins._replace(places=one.origins.places[rows])
            [(value, _)] = codec.encode(steps[rows], identity, received.sequence, received.agent, origins)
            producer.produce(target.topics.transitions, value, key, on_delivery=delivered)
        count += len(steps)
        if len(producer) >= _QUEUED_MESSAGES:
            settle()
    settle()
    return count
