"""Notices when one of the loop's topics is deleted under a running learner."""

import time

from confluent_kafka import KafkaError, KafkaException

from headrace_infra.kafka import Cluster, UnavailableError
from headrace_infra.provision import ask_about
from headrace_schemas.topics import Topics

_CHECK_SECONDS = 2.0
# Time for an administrator to make the topic again with settings of their own.
_GRACE_SECONDS = 10.0


class TopicWatch:
    def __init__(self, cluster: Cluster, topics: Topics) -> None:
        self._admin = cluster.admin()
        self._transitions = topics.transitions
        names = [topics.transitions, topics.rejected, topics.journal, topics.policies, topics.rollout, topics.status]
        self._answers = {name: ask_about(self._admin, name) for name in names}
        self._ids: dict[str, str] = {}
        self._missing_since: dict[str, float] = {}
        self._check_at = 0.0

    def check(self) -> None:
        """Never waits. Raises `UnavailableError` if the learner must start again, which makes what is missing."""
        if (now := time.monotonic()) < self._check_at:
            return
        self._check_at = now + _CHECK_SECONDS
        for name, answer in self._answers.items():
            if not answer.done():
                continue
            self._answers[name] = ask_about(self._admin, name)
            try:
                topic_id = str(answer.result().topic_id)
            except KafkaException as error:
                gone = error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART
                if gone and now - self._missing_since.setdefault(name, now) >= _GRACE_SECONDS:
                    raise UnavailableError(f"{name} was deleted") from None
                continue
            self._missing_since.pop(name, None)
            # Ingest sees a new transitions topic for itself, and lets the learner checkpoint first.
            if self._ids.setdefault(name, topic_id) != topic_id and name != self._transitions:
                raise UnavailableError(f"{name} was deleted and created again")
