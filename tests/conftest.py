import os

import pytest
from hypothesis import settings

from headrace_infra.broker.server import LocalBroker
from headrace_infra.kafka import Cluster
from tests.support.loop import Loop

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated_environment(monkeypatch, tmp_path):
    """No test reads the developer's overrides, exports spans, or shares a spool with another."""
    kept = ("HEADRACE_CACHE_DIR", "HEADRACE_MAVEN_URL")
    for key in [key for key in os.environ if key.startswith(("HEADRACE_", "OTEL_")) and key not in kept]:
        monkeypatch.delenv(key)
    monkeypatch.setenv("HEADRACE_STATE_DIR", str(tmp_path / "agent-state"))


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """Shared, so a test that stops Kafka uses `own_broker`."""
    with LocalBroker(tmp_path_factory.mktemp("kafka")) as running:
        yield running


@pytest.fixture
def own_broker(tmp_path):
    with LocalBroker(tmp_path / "kafka") as running:
        yield running


@pytest.fixture
def cluster(broker):
    return Cluster(broker.bootstrap_servers)


@pytest.fixture
def loop(broker, tmp_path):
    with Loop(tmp_path, broker.bootstrap_servers) as made:
        yield made
