"""Tells Kafka's refusals from its silences, and says what to do about each."""

import re

from confluent_kafka import KafkaError, KafkaException

from headrace_schemas.errors import HeadraceError

_FORBIDDEN = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
)
ACL_HINT = "docs/kafka.md lists the ACLs that each role needs."


class UnavailableError(HeadraceError):
    """Kafka did not answer in time, or does not hold what was asked for yet. Trying again may work."""


class DeniedError(UnavailableError):
    """Kafka answered, and said no. Trying again works only once credentials or ACLs have been mended."""


def worded(error: Exception) -> str:
    return f"Kafka: {error.args[0].str()}" if isinstance(error, KafkaException) else str(error)


def forbidden(error: KafkaError) -> bool:
    return error.code() in _FORBIDDEN


def denial(error: KafkaError, action: str) -> DeniedError:
    return DeniedError(f"Kafka does not let this user {action} ({error.name()}). {ACL_HINT}")


def remedy_for(error: KafkaError) -> str | None:
    """For a connection's error, if waiting will not mend it."""
    if error.code() == KafkaError._AUTHENTICATION:
        return "Check the SASL user name, password and mechanism."
    if error.code() == KafkaError._SSL and re.search("certificate|wrong version", error.str()):
        return "Check the CA certificate, the broker's host name and the security protocol."
    return None


def gist(error: KafkaError) -> str:
    """Without the broker's name and the timings, so that the same fault always reads the same."""
    if error.code() == KafkaError._ALL_BROKERS_DOWN:  # librdkafka gives no other error for a connection that is closed.
        return "connections are dropped, as by a broker that is down or that expects TLS or SASL"
    text = re.sub(r"^\S+/(bootstrap|\d+): | \(after \d+ms in state .*", "", error.str())
    return " ".join(text.split())
