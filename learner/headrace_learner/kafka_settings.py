"""The [kafka] section, and the one place where settings become a `Cluster`.

The maths imports the settings, so Kafka's modules are imported here only when they are used.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from headrace_learner.section import Section
from headrace_schemas.errors import HeadraceError

if TYPE_CHECKING:
    from headrace_infra.kafka import Cluster

_OWN_KEYS = {
    "security.protocol": "security_protocol",
    "sasl.mechanism": "sasl_mechanism",
    "sasl.mechanisms": "sasl_mechanism",
    "sasl.username": "sasl_username",
    "sasl.password": "sasl_password",
    "ssl.ca.location": "ssl_ca_location",
}


class KafkaSettings(Section):
    bootstrap_servers: str = Field(default="localhost:9092", min_length=1)
    """Brokers to ask first, separated by commas."""
    partitions: int = Field(default=4, ge=1, le=10_000)
    """Partitions of the transitions topic, when the learner creates it."""
    retention_days: float = Field(default=30.0, gt=0, le=36_500)
    """How long new topics keep steps, rejections and the journal."""
    replicas: int | None = Field(default=None, ge=1, le=100, examples=[3])
    """Copies of each new topic. By default one for each broker, up to 3."""
    security_protocol: Literal["plaintext", "ssl", "sasl_plaintext", "sasl_ssl"] | None = Field(
        default=None, examples=["sasl_ssl"]
    )
    """By default `sasl_ssl` with a `sasl_` key, `ssl` with a CA, and otherwise `plaintext`. Or `sasl_plaintext`."""
    sasl_mechanism: Literal["SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN", "OAUTHBEARER", "GSSAPI"] | None = Field(
        default=None, examples=["SCRAM-SHA-512"]
    )
    """`SCRAM-SHA-512` by default. Or `SCRAM-SHA-256`, `PLAIN`, `OAUTHBEARER`, `GSSAPI`."""
    sasl_username: str | None = Field(default=None, examples=["learner"])
    """The user that this process signs in as."""
    sasl_password: SecretStr | None = Field(default=None, examples=["change me"])
    """Best given in HEADRACE_KAFKA__SASL_PASSWORD."""
    ssl_ca_location: Path | None = Field(default=None, examples=["ca.pem"])
    """The CA that signed the brokers' certificates, relative to the settings file. By default, the system's."""
    client: dict[str, SecretStr] = {}  # noqa: RUF012 (pydantic copies it)
    """Any other librdkafka settings, for every client."""
    schema_registry_url: SecretStr | None = Field(default=None, examples=["https://localhost:8081"])
    """With it, records are written in Confluent's framing. It may hold `user:password@`."""
    schema_registry_client: dict[str, SecretStr] = {}  # noqa: RUF012 (pydantic copies it)
    """Settings of Confluent's registry client, such as `ssl.ca.location`."""

    @field_validator("bootstrap_servers")
    @classmethod
    def _is_an_address(cls, servers: str) -> str:
        from headrace_infra.client_settings import check_servers

        return check_servers(servers)

    @field_validator("security_protocol", mode="before")
    @classmethod
    def _in_lower_case(cls, given: Any) -> Any:
        return given.lower() if isinstance(given, str) else given

    @field_validator("sasl_mechanism", mode="before")
    @classmethod
    def _in_upper_case(cls, given: Any) -> Any:
        return given.upper() if isinstance(given, str) else given

    @field_validator("client", "schema_registry_client", mode="before")
    @classmethod
    def _with_dotted_names(cls, given: Any) -> Any:
        return _dotted(given) if isinstance(given, dict) else given

    @field_validator("client")
    @classmethod
    def _known_to_librdkafka(cls, client: dict[str, SecretStr]) -> dict[str, SecretStr]:
        from headrace_infra.client_settings import check_client

        for name in sorted(client.keys() & _OWN_KEYS):
            raise ValueError(f"give {name} as kafka.{_OWN_KEYS[name]}")
        check_client(_revealed(client))
        return client

    @field_validator("schema_registry_url")
    @classmethod
    def _is_a_url(cls, url: SecretStr | None) -> SecretStr | None:
        from headrace_infra.registry import split_url

        if url:
            split_url(url.get_secret_value())
        return url

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self._signs_in and not self._protocol.startswith("sasl"):
            raise ValueError(f"the sasl_ keys need security_protocol sasl_ssl or sasl_plaintext, not {self._protocol}")
        if self.ssl_ca_location and not self._protocol.endswith("ssl"):
            raise ValueError(f"ssl_ca_location needs security_protocol ssl or sasl_ssl, not {self._protocol}")
        if self.schema_registry_client and not self.schema_registry_url:
            raise ValueError("schema_registry_client needs schema_registry_url")
        return self

    @property
    def _signs_in(self) -> bool:
        return bool(self.sasl_mechanism or self.sasl_username or self.sasl_password)

    @property
    def _protocol(self) -> str:
        tls = self.ssl_ca_location or any(name.startswith("ssl.") for name in self.client)
        return self.security_protocol or ("sasl_ssl" if self._signs_in else "ssl" if tls else "plaintext")

    @property
    def cluster(self) -> "Cluster":
        from headrace_infra.kafka import Cluster
        from headrace_infra.registry import registry_at

        named = {
            "security.protocol": self._protocol,
            "sasl.mechanism": self._protocol.startswith("sasl") and (self.sasl_mechanism or "SCRAM-SHA-512"),
            "sasl.username": self.sasl_username,
            "sasl.password": self.sasl_password and self.sasl_password.get_secret_value(),
            "ssl.ca.location": self.ssl_ca_location,
        }
        client = {name: str(value) for name, value in named.items() if value} | _revealed(self.client)
        try:
            url = self.schema_registry_url
            registry = registry_at(_revealed(self.schema_registry_client | {"url": url})) if url else None
        except ValueError as error:
            raise HeadraceError(f"kafka.schema_registry_client: {error}") from None
        return Cluster(self.bootstrap_servers, client, registry, self.replicas)

    def anchored(self, folder: Path) -> Self:
        """With relative paths starting at `folder`."""

        def within(table: dict[str, SecretStr]) -> dict[str, SecretStr]:
            paths = {name: path for name, path in _revealed(table).items() if name.endswith(".location")}
            return table | {name: SecretStr(str(folder / Path(path).expanduser())) for name, path in paths.items()}

        tables = {"client": within(self.client), "schema_registry_client": within(self.schema_registry_client)}
        ca = self.ssl_ca_location and folder / self.ssl_ca_location.expanduser()
        return self.model_copy(update=tables | {"ssl_ca_location": ca})

    def revealed(self) -> str:
        """As JSON with its secrets, for a child process's environment."""
        return json.dumps(self.model_dump(), default=lambda value: getattr(value, "get_secret_value", value.__str__)())


def _revealed(table: dict[str, SecretStr]) -> dict[str, str]:
    return {name: value.get_secret_value() for name, value in table.items()}


def _dotted(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML makes tables of a dotted name that is not quoted, and so do the environment's double underscores."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        if isinstance(value, dict):
            flat |= _dotted(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = json.dumps(value) if isinstance(value, int | float) else value
    return flat
