"""A schema registry, through Confluent's client. That is imported only when a registry is named."""

import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from headrace_infra.client_settings import without_secrets
from headrace_infra.refusals import DeniedError, UnavailableError
from headrace_schemas.errors import HeadraceError, MalformedError
from headrace_schemas.evolution import WriterSchema
from headrace_schemas.framing import schema_text

if TYPE_CHECKING:
    from confluent_kafka.schema_registry import SchemaRegistryClient

_TIMEOUT_SECONDS, _RETRY_SECONDS, _OUTAGE_SECONDS = 3.0, 1.0, 10.0
_MOST_ANSWERS = 1000
_USER_INFO = "basic.auth.user.info"


class UnknownSchemaError(MalformedError):
    """The registry answered that it has no such id."""


class _Failure(NamedTuple):
    kind: type[UnavailableError]
    message: str
    tried_at: float


def split_url(url: object) -> tuple[str, str | None]:
    """The URL without `user:password@`, and those. The HTTP library logs each URL that it is given."""
    match = re.fullmatch(r"(https?://)(?:(.*)@)?([^\s@]+)", url) if isinstance(url, str) else None
    if not match or "://" in (match[2] or ""):
        raise ValueError("expected a URL such as https://host:8081 or https://user:password@host:8081")
    return match[1] + match[3], match[2] and unquote(match[2])


def registry_at(settings: Mapping[str, Any]) -> "Registry":
    """One for the process, so that what it has learned outlasts a restart. Raises `ValueError` for wrong settings."""
    try:
        return _shared(frozenset(settings.items()))
    except TypeError:  # A value such as a dict, which cannot be a key.
        return Registry(settings)


@cache
def _shared(settings: frozenset[tuple[str, Any]]) -> "Registry":
    return Registry(dict(settings))


class Registry:
    """Answers are kept, so only a schema that is new to this process needs the registry to be up."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.url, user_info = split_url(settings.get("url"))
        self.settings = {**settings, "url": self.url, **({_USER_INFO: user_info} if user_info else {})}
        """They hold secrets."""
        self._clients: dict[int, SchemaRegistryClient] = {}
        self._answers: dict[object, Any] = {}
        self._failure: _Failure | None = None
        try:
            self._client()
        except ModuleNotFoundError as error:
            raise HeadraceError(f"a schema registry needs {error.name}; install Headrace's [registry] extra") from error
        except (ValueError, TypeError, OSError) as error:
            raise ValueError(self._safe(error)) from None

    def __repr__(self) -> str:
        return f"Registry({self.url!r})"

    def id_for(self, topic: str, name: str) -> int:
        """Of one of the contract's records. Each has a subject of its own, since some topics hold several."""
        subject = f"{topic}-headrace.{name}"
        return int(self._answer(subject, partial(self._register, subject, name)))

    def writer(self, schema_id: int) -> WriterSchema:
        """Raises `MalformedError` if no record with this id can be read, and `UnavailableError` if it cannot tell."""
        if isinstance(found := self._answer(schema_id, partial(self._fetch, schema_id)), WriterSchema):
            return found
        if found is None:
            raise UnknownSchemaError(f"the schema registry at {self.url} has no schema {schema_id}")
        raise MalformedError(f"schema {schema_id} is refused: {found}")

    def _register(self, subject: str, name: str) -> int | None:
        from confluent_kafka.schema_registry import Schema, SchemaRegistryError

        schema = Schema(schema_text(name), "AVRO")
        try:
            # Looking first lets a user who may only read the registry write records.
            return self._client().lookup_schema(subject, schema).schema_id
        except SchemaRegistryError as error:
            if error.http_status_code != 404:
                raise
        return self._client().register_schema(subject, schema)

    def _fetch(self, schema_id: int) -> WriterSchema | str | None:
        from confluent_kafka.schema_registry import SchemaRegistryError

        try:
            schema = self._client().get_schema(schema_id)
        except SchemaRegistryError as error:
            # A bare 404 may be a proxy's, and says nothing about the schema.
            if isinstance(error.error_code, int) and error.error_code // 100 == 404:
                return None
            raise
        if schema.schema_str is None:
            raise ValueError("its answer holds no schema")
        if schema.schema_type not in (None, "AVRO") or schema.references:
            return "expected Avro, with no references to other schemas"
        try:
            return WriterSchema(schema.schema_str)
        except MalformedError as error:
            return str(error)

    def _answer(self, key: object, question: Callable[[], Any]) -> Any:
        """In an outage, callers have other work: they get the last error at once, and a thread tries again."""
        if (known := self._answers.get(key)) is not None:
            return known
        failure, now = self._failure, time.monotonic()
        if failure is None or now - failure.tried_at > _OUTAGE_SECONDS:
            return self._ask(key, question)
        if now - failure.tried_at > _RETRY_SECONDS:
            self._failure = failure._replace(tried_at=now)
            threading.Thread(target=self._retry, args=(key, question), name="headrace-registry", daemon=True).start()
        raise failure.kind(failure.message)

    def _retry(self, key: object, question: Callable[[], Any]) -> None:
        with suppress(UnavailableError):
            self._ask(key, question)

    def _ask(self, key: object, question: Callable[[], Any]) -> Any:
        try:
            answer = question()
        except Exception as error:  # The client passes on whatever its HTTP and JSON libraries raise.
            self._failure = failure = self._failure_for(error)
            raise failure.kind(failure.message) from None
        self._failure = None
        if answer is not None:
            # Ids are chosen by producers, so there is no end to them.
            if len(self._answers) >= _MOST_ANSWERS:
                self._answers = {key: value for key, value in self._answers.copy().items() if isinstance(key, str)}
            self._answers[key] = answer
        return answer

    def _failure_for(self, error: Exception) -> _Failure:
        status, place = getattr(error, "http_status_code", None), f"the schema registry at {self.url}"
        if status in (401, 403):
            message = f"{place} refuses this user (HTTP {status}). Check its credentials and permissions."
            return _Failure(DeniedError, message, time.monotonic())
        problem = f"{place} reports an error" if status else f"no answer from {place}"
        return _Failure(UnavailableError, f"{problem} ({self._safe(error)})", time.monotonic())

    def _safe(self, error: Exception) -> str:
        return " ".join(without_secrets(str(error) or type(error).__name__, self.settings).split())[:300]

    def _client(self) -> "SchemaRegistryClient":
        """A forked child must not share its parent's connections."""
        if (pid := os.getpid()) not in self._clients:
            from confluent_kafka.schema_registry import SchemaRegistryClient

            self._clients[pid] = SchemaRegistryClient({"timeout": _TIMEOUT_SECONDS, "max.retries": 0} | self.settings)
        return self._clients[pid]
