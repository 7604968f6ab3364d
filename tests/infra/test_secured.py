"""A broker with TLS, SCRAM and the ACLs of docs/kafka.md."""

import json
import os
import re
import tempfile
import urllib.request
from pathlib import Path

import pytest
import tomli_w
import trustme
from confluent_kafka import KafkaError

from headrace_agents import Agent, DeliveryError, Pacer, UnavailableError
from headrace_cli.dashboard.views import Views
from headrace_infra.kafka import Cluster
from headrace_infra.processes import Child
from headrace_infra.refusals import DeniedError
from headrace_learner.guard.validator import Validator
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import NO_VERSION, AgentReport, Rollout
from tests.support.clusters import ROLES, SECRET, SecuredBroker, documented_acls, password_of
from tests.support.loop import HEADRACE, Loop
from tests.support.publisher import StandIn
from tests.support.waiting import wait_until

OBSERVATION = [1.0, 0.0, 0.0, 0.0]


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with SecuredBroker(tmp_path_factory.mktemp("secured")) as broker:
        broker.add_users(*ROLES)
        yield broker


@pytest.fixture
def loop(secured, tmp_path):
    """Its settings are the administrator's, until `sign_in`."""
    with Loop(tmp_path, secured.bootstrap_servers) as made:
        secured.grant(documented_acls(made.topics.name))
        yield made


@pytest.fixture
def stand_in(secured):
    with StandIn(Cluster(secured.bootstrap_servers)) as made:
        made.publish()
        yield made


def sign_in(loop, secured, role, **changes):
    loop.configure(kafka=secured.section(role) | changes)


def spawn_as(loop, secured, role, command, *options):
    """With the password in the environment, and as much logging as there is."""
    config = loop.folder / f"{role}.toml"
    kafka = secured.section(role) | {"partitions": 2, "client": {"debug": "conf,security"}}
    environment = os.environ | {"HEADRACE_KAFKA__SASL_PASSWORD": kafka.pop("sasl_password")}
    config.write_text(tomli_w.dumps(loop.values | {"kafka": kafka}))
    arguments = [*HEADRACE, "--log-level", "debug", command, config, *options]
    child = Child(arguments, loop.folder / f"{role}.log", environment)
    loop._stack.callback(child.stop, 0)
    return child


def take_steps(agent, count):
    episode = agent.episode(OBSERVATION)
    for index in range(count):
        episode.act()
        episode.observe(OBSERVATION, 1.0, terminated=index == count - 1)


def post(url, document):
    request = urllib.request.Request(url, json.dumps(document).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=30) as response:
        return json.load(response)


def test_every_role_does_its_work_under_the_documented_acls_and_no_password_is_kept(
    loop, secured, tmp_path, monkeypatch, caplog
):
    loop.configure(rewards={"window_seconds": 0.5}, training={"min_steps": 50})
    loop.configure(rollout={"strategy": "guarded", "interval_seconds": 0.1})
    loop.here("topics", "--create")
    loop.learner = spawn_as(loop, secured, "learner", "learn", "--no-join")
    joiner = spawn_as(loop, secured, "joiner", "join")
    server = spawn_as(loop, secured, "agent", "serve", "--port", "0")
    loop.until(lambda status: status.latest_version, "a first version")

    with Agent(loop.topics.name, secured.address, kafka=secured.client("agent")) as agent, Pacer(agent) as pacer:
        pacer.wait()
        take_steps(agent, 100)
        agent.reward("no such decision", 1.0)
        wait_until(lambda: "serving version" in server.log.read_text(), server.last_lines)
        address = re.search(r"listening on (http://[\d.:]+)", server.log.read_text())[1]
        post(f"{address}/decide", {"observation": OBSERVATION, "id": "one"})
        agent.reward("one", 5.0)
        loop.produce(loop.topics.transitions, [b"junk"])
        loop.until(lambda status: (status.stored, status.rejected) == (101, 1), "the steps, and the joined one")
        latest = loop.until(lambda status: status.latest_version > 1, "a trained version").latest_version
        wait_until(lambda: loop.records(loop.topics.agents, AgentReport), "an agent's report")

        sign_in(loop, secured, "operator")
        loop.here("policies promote", latest)
        wait_until(lambda: agent.version == latest, "the agent to obey")
        loop.until(lambda status: status.live_version == latest, "the learner to obey")

    sign_in(loop, secured, "read-only")
    assert loop.here("status")["stored"] == 101
    assert loop.here("policies list")["versions"]
    assert loop.here("rewards")["rewards"] >= 1
    assert loop.here("replay", "--by", "agent")
    assert loop.exported()
    assert SECRET not in json.dumps(Views(loop.settings.kafka.cluster, loop.topics).overview("1h"), default=str)

    assert (server.stop(), joiner.stop()) == (0, 0)
    loop.stop()

    # Only a second start has anything to read back.
    sign_in(loop, secured, "learner")
    assert loop.here("learn", "--until-idle", "--no-join")["branch"] == 2
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    validator = Validator(loop.settings, loop.records(loop.topics.rollout, Rollout)[-1].latest, NO_VERSION)
    [job] = tmp_path.glob("headrace-validation-*/job.json")
    assert SECRET not in job.read_text()
    assert wait_until(validator.result, "the validation").passed
    validator.close()

    assert list(loop.settings.loop_dir.glob("checkpoints/*.checkpoint"))
    logs = caplog.text + "".join(child.log.read_text() for child in (loop.learner, joiner, server))
    assert not re.findall(r"(?i).*authorization.failed.*", logs)
    loop.config.unlink()
    written = [*tmp_path.rglob("*"), *(secured.ca.parent / "kafka" / "topics").glob(f"{loop.topics.name}.*/*.log")]
    assert not [file for file in written if file.is_file() and SECRET.encode() in file.read_bytes()]
    assert SECRET not in logs


def test_an_agent_can_write_only_steps_decisions_and_reports(loop, secured):
    loop.configure(rewards={"window_seconds": 1})
    loop.here("topics", "--create")
    names, outcomes = [topic["name"] for topic in loop.here("topics")["topics"]], {}
    producer = Cluster(secured.address, secured.client("agent")).producer({"enable.idempotence": False})
    for name in names:
        producer.produce(
            name, b"forged", b"key", on_delivery=lambda error, sent: outcomes.update({sent.topic(): error})
        )
    assert producer.flush(60) == 0

    allowed = {loop.topics.transitions, loop.topics.decisions, loop.topics.agents}
    assert {name: error and error.code() for name, error in outcomes.items()} == {
        name: None if name in allowed else KafkaError.TOPIC_AUTHORIZATION_FAILED for name in names
    }
    sign_in(loop, secured, "agent")
    with pytest.raises(DeniedError, match=f"does not let this user describe {loop.topics.journal}"):
        loop.here("replay", "--topic", "journal")


def test_a_heartbeat_that_is_refused_is_logged_once(stand_in, secured, caplog):
    secured.grant(documented_acls(stand_in.topics.name))
    producer = Cluster(secured.address, secured.client("agent")).producer({"enable.idempotence": False})
    for _ in range(2):
        producer.produce(stand_in.topics.status, b"beat", b"key")
    assert producer.flush(60) == 0
    assert caplog.text.count(f"does not let this user write to {stand_in.topics.status}") == 1


def test_a_reader_cannot_give_orders(stand_in, secured, tmp_path):
    secured.grant(documented_acls(stand_in.topics.name))
    with Loop(tmp_path, secured.bootstrap_servers, stand_in.topics.name) as loop:
        sign_in(loop, secured, "read-only")
        with pytest.raises(DeniedError, match="TRANSACTIONAL_ID_AUTHORIZATION_FAILED"):
            loop.here("policies pause")


def test_a_user_who_may_not_create_topics_is_told_whom_to_ask(loop, secured):
    sign_in(loop, secured, "learner")
    with pytest.raises(DeniedError, match="missing or hidden from this user, who may not create it"):
        loop.here("topics", "--create")


def test_a_wrong_password_gets_one_line(loop, secured):
    sign_in(loop, secured, "joiner", sasl_password=password_of("another"))
    loop.configure(rewards={"window_seconds": 1})
    (line,) = loop.refusal("join").splitlines()
    assert f"cannot connect to Kafka at {secured.address}" in line
    assert "Check the SASL user name, password and mechanism" in line
    assert SECRET not in line


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sasl_mechanism": "plain"}, "Unsupported SASL mechanism"),
        ({"ssl_ca_location": "other.pem"}, "certificate verify failed.*Check the CA certificate"),
        ({"ssl_ca_location": "absent.pem"}, "ssl.ca.location: there is no file /.*/absent.pem"),
        ({"sasl_password": ""}, "sasl.username and sasl.password must be set"),
    ],
)
def test_other_mistakes_in_signing_in_are_named(loop, secured, changes, message):
    trustme.CA().cert_pem.write_to_path(loop.folder / "other.pem")
    sign_in(loop, secured, "read-only", **changes)
    with pytest.raises(HeadraceError, match=message):
        loop.here("status")


def test_an_agent_with_a_wrong_password_says_so_and_keeps_its_steps(stand_in, secured, caplog):
    secured.grant(documented_acls(name := stand_in.topics.name))
    right = secured.client("agent")
    wrong = right | {"sasl.password": password_of("another")}
    # It would otherwise wait for longer than a test may take.
    with pytest.raises(UnavailableError, match="Check the SASL user name, password"):
        Agent(name, secured.address, kafka=wrong, timeout_seconds=1000)

    Agent(name, secured.address, kafka=right).close()
    cached = Agent(name, secured.address, kafka=wrong)
    take_steps(cached, 7)
    wait_until(lambda: "password and mechanism: keeping steps in" in caplog.text, lambda: caplog.text)
    with pytest.raises(DeliveryError, match=r"7 steps are not acknowledged.*Check the SASL user name"):
        cached.flush(0)
    assert cached.close(0) == (0, 7, 0)
    files = [file for file in Path(os.environ["HEADRACE_STATE_DIR"]).rglob("*") if file.is_file()]
    assert SECRET not in caplog.text + str([(file, file.read_bytes()) for file in files])

    with Agent(name, secured.address, kafka=right) as mended:
        mended.flush()
    assert stand_in.steps()["index"].tolist() == list(range(7))


def test_an_agent_without_its_acls_says_so_and_sends_its_steps_once_it_has_them(stand_in, secured, caplog):
    acls = documented_acls(name := stand_in.topics.name)
    secured.grant([(user, "topic", f"{name}.*", "Describe") for user in ROLES])
    with pytest.raises(UnavailableError, match=f"does not let this user read {name}.rollout"):
        Agent(name, secured.address, kafka=secured.client("agent"), timeout_seconds=1000)

    secured.grant([acl for acl in acls if acl[3] != "Write"])
    with Agent(name, secured.address, kafka=secured.client("agent")) as agent:
        take_steps(agent, 7)
        wait_until(lambda: "each role needs: keeping steps in" in caplog.text, lambda: caplog.text)
        secured.grant(acls)
        agent.flush()
        assert agent.delivery == (7, 0, 0)
    assert stand_in.steps()["index"].tolist() == list(range(7))
