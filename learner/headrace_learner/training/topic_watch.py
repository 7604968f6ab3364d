"""Notices when one of the loop's topics is deleted under a running learner or joiner."""

import time

from confluent_kafka import KafkaError, KafkaException

from headrace_infra.kafka import Cluster, UnavailableError
from headrace_infra.provision import ask_about

_CHECK_SECONDS = 2.0
# Time for an administrator to make the topic again with settings of their own.
_GRACE_SECONDS = 10.0


class TopicWatch:
    def __init__(self, cluster: Cluster, names: list[str], replaceable: str | None = None) -> None:
        """The caller sees for itself when the `replaceable` topic is made again."""
        self._admin, self._replaceable = cluster.admin(), replaceable
        self._answers = {name: ask_about(self._admin, name) for name in names}
        self._ids: dict[str, str] = {}
        self._missing_since: dict[str, float] = {}
        self._check_at = 0.0

    def check(self) -> None:
        """Never waits. Raises `UnavailableError` if the caller must start again, which makes what is missing."""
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
            if self._ids.setdefault(name, topic_id) != topic_id and name != self._replaceable:
                raise UnavailableError(f"{name} was deleted and created again")
