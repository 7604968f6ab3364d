import json
import subprocess
import sys
import traceback

import pytest

from headrace_agents import Agent, InputError
from headrace_learner.kafka_settings import KafkaSettings
from headrace_learner.settings_file import differences, load_settings
from headrace_schemas.errors import HeadraceError

START = 'name = "pricing"\nspaces.env = "CartPole-v1"\n'
SECRETS = """
sasl_username = "me"
sasl_password = "hunter2"
client.ssl.key.password = "hunter2"
schema_registry_url = "https://me:hunter2%2F@localhost:8081"
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, table="[kafka]\n"):
        (tmp_path / "headrace.toml").write_text(START + table + text)
        return load_settings(tmp_path / "headrace.toml")

    return write_and_load


@pytest.mark.parametrize(
    ("text", "protocol"),
    [
        ("", "plaintext"),
        ('sasl_username = "me"', "sasl_ssl"),
        ('ssl_ca_location = "ca.pem"', "ssl"),
        ('client.ssl.key.location = "key.pem"', "ssl"),
        ('sasl_username = "me"\nsecurity_protocol = "SASL_PLAINTEXT"', "sasl_plaintext"),
    ],
)
def test_tls_is_on_unless_nothing_needs_it_or_it_is_turned_off(load, text, protocol):
    assert load(text).kafka.cluster.client["security.protocol"] == protocol


def test_the_file_and_the_environment_become_librdkafka_settings(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_KAFKA__SASL_PASSWORD", "1e5")
    monkeypatch.setenv("HEADRACE_KAFKA__CLIENT__SSL__KEY__PASSWORD", "1.50")
    monkeypatch.setenv("HEADRACE_KAFKA__CLIENT__LINGER__MS", "7")
    text = """
        sasl_username = "me"
        ssl_ca_location = "tls/ca.pem"
        replicas = 2
        [kafka.client]
        "linger.ms" = 3
        fetch.min.bytes = 5
        socket.nagle.disable = false
        "ssl.key.location" = "key.pem"
    """
    kafka = load(text).kafka
    assert kafka.cluster.replicas == 2
    assert kafka.cluster.client == {
        "security.protocol": "sasl_ssl",
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.username": "me",
        "sasl.password": "1e5",
        "ssl.ca.location": str(tmp_path / "tls" / "ca.pem"),
        "linger.ms": "7",
        "fetch.min.bytes": "5",
        "socket.nagle.disable": "false",
        "ssl.key.location": str(tmp_path / "key.pem"),
        "ssl.key.password": "1.50",
    }
    assert KafkaSettings(**json.loads(kafka.revealed())) == kafka


def test_importing_the_settings_loads_no_kafka_client():
    code = "import sys, headrace_learner.settings; sys.exit('confluent_kafka' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_no_view_of_the_settings_shows_a_secret_and_a_changed_one_is_still_noticed(load):
    settings, changed = load(SECRETS), load(SECRETS.replace("hunter2", "hunter3"))
    cluster, changes = settings.kafka.cluster, differences(settings, changed)

    assert list(changes) == ["kafka.client.ssl.key.password", "kafka.sasl_password", "kafka.schema_registry_url"]
    assert "hunter" not in str([settings, settings.model_dump(), settings.model_dump_json(), cluster, changes])
    assert cluster.registry.settings == {"url": "https://localhost:8081", "basic.auth.user.info": "me:hunter2/"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("client.acks = 1", "kafka.client: acks is Headrace's to set: records could be lost"),
        ('client."topic.request.required.acks" = 0', "topic.request.required.acks is Headrace's to set"),
        ('client.isolation.level = "read_uncommitted"', "isolation.level is Headrace's to set"),
        ('client.sasl.pasword = "hunter2"', 'No such configuration property: "sasl.pasword"'),
        ('client.sasl.password = "hunter2"', "give sasl.password as kafka.sasl_password"),
        ('client.sasl.jaas.config = "hunter2"', "JAAS configuration is not supported"),
        ('client.linger.ms = "soon"', "Invalid value for configuration property"),
        ('client.ssl.key.password = ["hunter2"]', "kafka.client.ssl.key.password: expected"),
        ('client = "hunter2"', "kafka.client: expected"),
        ('sasl_password = ["hunter2"]', "kafka.sasl_password: expected"),
        ('sasl_password = "hunter2\\n"', "kafka.sasl_password: got a control character"),
        ('sasl_pasword = "hunter2"', "did you mean kafka.sasl_password?"),
        ("sasl_password = hunter2", "at line 4"),
        ("pasword = hunter2", "at line 4"),
        ('sasl_password = "hunter2\\q"', "in 'single quotes'"),
        ('client.ssl.key.pem = """\nhunter2', "Unterminated string"),
        ("[training]\nsasl_password = hunter2", "at line 5"),
        ('sasl_password = "hunter2"\nsecurity_protocol = "ssl"', "need security_protocol sasl_ssl or sasl_plaintext"),
        ('ssl_ca_location = "a"\nsecurity_protocol = "plaintext"', "needs security_protocol ssl or sasl_ssl"),
        ('bootstrap_servers = "me:hunter2@localhost:9092"', "kafka.bootstrap_servers: expected host:port"),
        ('schema_registry_url = "me:hunter2@localhost"', "kafka.schema_registry_url: expected a URL"),
        ('schema_registry_client.basic.auth.user.info = "me:hunter2"', "needs schema_registry_url"),
        (SECRETS + 'schema_registry_client.tokn = "hunter2"', "schema_registry_client: Unrecognized properties: tokn"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(load, text, message):
    with pytest.raises(HeadraceError) as raised:
        _ = load(text).kafka.cluster
    assert message in str(raised.value)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kafka": {"enable.idempotence": False}}, "kafka: enable.idempotence is Headrace's to set"),
        ({"kafka": {"sasl.pasword": "hunter2"}}, 'kafka: No such configuration property: "sasl.pasword"'),
        ({"kafka": "sasl.password=hunter2"}, "kafka: expected a dict"),
        ({"bootstrap_servers": {"sasl.password": "hunter2"}}, "bootstrap_servers: expected text"),
        ({"schema_registry": "me:hunter2@localhost"}, "schema_registry: expected a URL"),
        ({"schema_registry": {"basic.auth.user.info": "me:hunter2"}}, "schema_registry: expected a URL"),
    ],
)
def test_the_sdk_refuses_alike(options, message):
    with pytest.raises(InputError) as raised:
        Agent("pricing", **{"bootstrap_servers": "127.0.0.1:1"} | options)
    assert message in str(raised.value)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
