"""Checks the librdkafka settings that a user gives, and keeps their secrets out of messages."""

import re
from collections.abc import Mapping
from typing import Any

from confluent_kafka import KafkaException, Producer

_RESERVED = {
    "give bootstrap_servers instead": "bootstrap.servers metadata.broker.list",
    "records could be lost, doubled or reordered": (
        "acks request.required.acks enable.idempotence enable.gapless.guarantee retries message.send.max.retries "
        "message.timeout.ms delivery.timeout.ms delivery.report.only.error partitioner transactional.id "
        "transaction.timeout.ms message.max.bytes queue.buffering.max.messages queue.buffering.max.kbytes "
        "default.topic.config test.mock.num.brokers"
    ),
    "readers could skip records, or take wrong ones": (
        "auto.offset.reset enable.auto.commit auto.commit.enable enable.auto.offset.store isolation.level check.crcs "
        "enable.partition.eof group.id group.instance.id group.protocol partition.assignment.strategy"
    ),
    "topics would be made with the wrong settings": "allow.auto.create.topics",
}
_RISKS = {name: risk for risk, names in _RESERVED.items() for name in names.split()}
_SECRET = re.compile(r"password|passphrase|secret|token$|key\.pem|user\.info|oauthbearer\.config")
_LAST = "headrace.end.of.settings"


def check_servers(bootstrap_servers: str) -> str:
    if "@" in bootstrap_servers:  # Messages quote the address.
        raise ValueError("expected host:port, with no user name or password")
    return bootstrap_servers


def check_client(settings: Mapping[str, Any]) -> None:
    """Raises a `ValueError` that names the first setting which is reserved, unknown or has a wrong value."""
    for name in settings:
        # librdkafka also takes a topic's settings with this prefix.
        if risk := _RISKS.get(name.removeprefix("topic.")):
            raise ValueError(f"{name} is Headrace's to set: {risk}")
    try:
        # librdkafka stops at the first name that it does not know, so no client starts and no file is read.
        Producer({**settings, _LAST: ""})
    except (KafkaException, TypeError, ValueError) as error:
        if _LAST not in (text := error.args[0].str() if isinstance(error, KafkaException) else str(error)):
            raise ValueError(without_secrets(text, settings)) from None


def without_secrets(text: str, settings: Mapping[str, Any]) -> str:
    """For text from a library or a server, which may quote what it was given."""
    secrets = [str(value) for name, value in settings.items() if _SECRET.search(name)]
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
    return text
