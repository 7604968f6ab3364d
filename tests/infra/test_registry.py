"""Against a stand-in, or against the real registry at TEST_SCHEMA_REGISTRY_URL where a test need not break it."""

import json
import os
import struct
import subprocess
import sys
from contextlib import closing

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient, topic_record_subject_name_strategy
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace_agents import decisions
from headrace_infra.kafka import UnavailableError
from headrace_infra.provision import create_topics, partition_bounds
from headrace_infra.reading import PartitionReader
from headrace_infra.refusals import DeniedError
from headrace_infra.registry import Registry
from headrace_learner.alerts import Alerts
from headrace_learner.join.joiner import Joiner
from headrace_learner.join.progress import Progress
from headrace_learner.replay.ingest import Ingest
from headrace_learner.replay.store import ReplayStore
from headrace_schemas.decisions import encode_events
from headrace_schemas.framing import HEADER_BYTES, frame, record_names, schema_text, unframe
from headrace_schemas.records import Rejection
from tests.support.plain_steps import plain, transition_schema
from tests.support.registry import StandInRegistry
from tests.support.waiting import wait_until

ZEROS = [0.0, 0.0, 0.0, 0.0]
SITE = {"name": "site", "type": ["null", "string"], "default": None}


@pytest.fixture
def registry():
    with StandInRegistry() as running:
        yield running


@pytest.fixture
def url(registry):
    return os.environ.get("TEST_SCHEMA_REGISTRY_URL") or registry.url


def step(sequence):
    return plain(sequence=sequence, episode=str(sequence), reward=sequence, observation=ZEROS, next_observation=ZEROS)


def serialise(url, topic, sequence, *new_fields, **values):
    """As a producer that knows nothing of Headrace's code would."""
    naming = {"subject.name.strategy": topic_record_subject_name_strategy}
    schema = json.dumps(transition_schema(*new_fields))
    serialiser = AvroSerializer(SchemaRegistryClient({"url": url}), schema, conf=naming)
    return serialiser(step(sequence) | values, SerializationContext(topic, MessageField.VALUE))


def raw_values(cluster, topic):
    """Through a consumer that is not Headrace's."""
    values, settings = [], {"group.id": "raw", "enable.partition.eof": True, "fetch.wait.max.ms": 2}
    with closing(Consumer(settings | {"bootstrap.servers": cluster.bootstrap_servers})) as consumer:
        for partition in [number for number, (_, end) in partition_bounds(cluster, topic).items() if end]:
            consumer.assign([TopicPartition(topic, partition, 0)])
            while not (message := consumer.poll(30)).error():
                values += filter(None, [message.value()])
    return values


class Rig:
    def __init__(self, loop, url):
        loop.configure(kafka={"schema_registry_url": url} if url else {})
        cluster, self.alerts = loop.settings.kafka.cluster, Alerts()
        facts = create_topics(cluster, loop.topics, partitions=1, retention_days=1)
        self.store = loop._stack.enter_context(ReplayStore(loop.folder / "store", loop.settings.spaces.resolve()))
        ingest = Ingest(cluster, loop.topics, facts, self.store, self.alerts)
        self.ingest = loop._stack.enter_context(closing(ingest))

    def until(self, condition):
        wait_until(lambda: (self.ingest.step(0.02), condition())[1], lambda: (self.store.totals, self.alerts.messages))

    @property
    def counts(self):
        return self.store.totals.head.steps, self.store.totals.rejected


def test_a_whole_loop_writes_what_confluents_deserializer_reads_and_takes_both_framings(loop, url):
    loop.configure(kafka={"schema_registry_url": url}, rewards={"window_seconds": 0.2}, training={"min_steps": 10})
    loop.start()
    agent, topic = loop.agent(schema_registry=url, agent_id="framed"), loop.topics.transitions
    agent.episode(ZEROS).record_many([1, 0, 1], [ZEROS] * 3, [0.25, 0.5, 0.75], terminated=True)
    agent.reward(agent.decide(ZEROS).id, 9.0)
    loop.produce(topic, [serialise(url, topic, 1), serialise(url, topic, 2, SITE, site="north")])
    loop.until(lambda status: status.stored == 6, "the framed steps")

    deserialise, read = AvroDeserializer(SchemaRegistryClient({"url": url})), {}
    for planned in loop.here("topics")["topics"]:
        read[planned["name"]] = list(map(deserialise, raw_values(loop.cluster, planned["name"])))
    [batch] = [record for record in read[topic] if record["agent"] == "framed"]
    assert struct.unpack("<3d", batch["reward"]) == (0.25, 0.5, 0.75)
    assert {"decisions", "closed"} <= {key for record in read[loop.topics.decisions] for key in record}
    assert all(read[name] for name in (loop.topics.policies, loop.topics.rollout, loop.topics.journal))

    # This agent has no registry, and still follows the learner.
    loop.send(50)
    status = loop.until(lambda status: status.stored == 56, "the unframed steps")
    assert status.rejected == 0
    assert {0.25, 0.5, 0.75, 2.0} <= set(loop.stored_steps()["reward"])
    assert len(loop.here("replay", "--agent", "framed")["rows"]) == 4
    assert "s3cr3t" not in loop.learner.log.read_text()


def test_each_record_has_a_subject_of_its_own_from_the_start(loop, registry):
    loop.configure(kafka={"schema_registry_url": registry.url}, rewards={"window_seconds": 1})
    loop.here("topics", "--create")
    assert {name.rpartition(".")[2] for name in registry.subjects} == set(record_names().values()) - {"Transition"}
    assert f"{loop.topics.decisions}-headrace.Tick" in registry.subjects


def test_ingest_waits_for_a_registry_that_is_down_and_skips_nothing(loop, registry):
    rig, topic = Rig(loop, registry.url), loop.topics.transitions
    values = [frame("Transition", step(1)), serialise(registry.url, topic, 2, SITE), frame("Transition", step(3))]
    registry.down = True
    loop.produce(topic, values)
    rig.until(lambda: rig.alerts.messages)
    assert f"steps wait in {topic}: no answer from the schema registry at http://127.0.0.1" in rig.alerts.messages[0]
    assert (rig.counts, rig.ingest.reach(ask_broker=True).lag) == ((1, 0), 2)

    with PartitionReader(loop.settings.kafka.cluster, topic) as reader:
        with pytest.raises(UnavailableError, match="schema registry"):
            list(reader.read())
        assert [message.offset() for message in reader.read(2)] == [2]

    registry.down = False
    rig.until(lambda: rig.counts == (3, 0))
    assert not rig.alerts.messages


def test_a_joiner_waits_for_a_registry_that_is_down_and_skips_nothing(loop, registry, caplog):
    loop.configure(kafka={"schema_registry_url": registry.url}, rewards={"window_seconds": 600})
    schema = json.loads(schema_text("Events"))
    serialiser = AvroSerializer(
        SchemaRegistryClient({"url": registry.url}),
        json.dumps(schema | {"fields": [*schema["fields"], SITE]}),
        conf={"subject.name.strategy": topic_record_subject_name_strategy},
    )
    [(events, _, shard)] = encode_events([decisions.reward("one", 1.0, None, None)], "shop")
    value = serialiser(unframe(events, "Events")[1], SerializationContext(loop.topics.decisions, MessageField.VALUE))

    with Joiner(loop.settings, loop.folder / "cache", "member", hurry=True) as joiner:

        def counts():
            joiner.step()
            return Progress.read(loop.cluster, loop.topics).counts

        registry.down = True
        loop.produce(loop.topics.decisions, [value], partition=shard)
        wait_until(lambda: counts()["rewards"] == 0 and "no answer from the schema" in caplog.text, "the warning")
        registry.down = False
        wait_until(lambda: counts()["rewards"] == 1, "the reward")
        assert "malformed" not in counts()


def test_an_agent_acts_and_spools_while_the_registry_is_down(stand_in, registry, caplog):
    stand_in.publish()
    registry.down = True
    agent = stand_in.agent(schema_registry=registry.url)
    episode = agent.episode(ZEROS)
    episode.act()
    episode.observe(ZEROS, 1.0, terminated=True)
    wait_until(lambda: "keeping steps in" in caplog.text, "the spool")
    assert "no answer from the schema registry" in caplog.text
    assert "s3cr3t" not in caplog.text

    registry.down = False
    agent.flush()
    assert [value[0] for value in raw_values(stand_in.cluster, stand_in.topics.transitions)] == [0]
    assert stand_in.steps()["reward"].tolist() == [1.0]


def test_an_unknown_id_and_a_hostile_schema_are_rejected_with_their_reasons(loop, url, monkeypatch):
    monkeypatch.setattr("headrace_infra.reframing._NEW_SCHEMA_SECONDS", 0.5)
    rig, topic = Rig(loop, url), loop.topics.transitions
    unknown = b"\0\0\1\0\0" + frame("Transition", step(1))[HEADER_BYTES:]
    hostile = serialise(url, topic, 2, {"name": "nulls", "type": {"type": "array", "items": "null"}, "default": []})
    loop.produce(topic, [unknown, hostile, b"\0", serialise(url, topic, 3)])
    rig.until(lambda: rig.counts == (1, 3))

    rejections = loop.records(loop.topics.rejected, Rejection)
    assert [rejection.payload for rejection in rejections] == [unknown, hostile, b"\0"]
    assert "has no schema 65536" in rejections[0].reason
    assert "is refused: it has a null outside a union" in rejections[1].reason


def test_a_schema_that_reaches_the_registry_just_after_its_record_is_waited_for(loop, registry, monkeypatch):
    monkeypatch.setattr("headrace_infra.reframing._NEW_SCHEMA_SECONDS", 60)
    rig, topic = Rig(loop, registry.url), loop.topics.transitions
    value = serialise(registry.url, topic, 2, SITE)
    late = registry.schemas.pop()
    loop.produce(topic, [value])
    rig.until(lambda: rig.ingest._consumer._held is not None)
    registry.schemas.append(late)
    rig.until(lambda: rig.counts == (1, 0))


def test_a_learner_without_the_url_says_what_it_needs(loop, url):
    rig = Rig(loop, None)
    loop.produce(loop.topics.transitions, [serialise(url, loop.topics.transitions, 1)])
    rig.until(lambda: rig.counts == (0, 1))
    assert "needs kafka.schema_registry_url" in loop.records(loop.topics.rejected, Rejection)[0].reason


def test_a_wrong_password_or_path_is_not_taken_for_an_unknown_id(registry):
    with pytest.raises(DeniedError, match=r"at http://127.0.0.1:\d+ refuses this user \(HTTP 401\)"):
        Registry({"url": registry.url.replace("s3cr3t", "wrong")}).writer(1)
    with pytest.raises(UnavailableError, match="reports an error"):
        Registry({"url": f"{registry.url}/elsewhere"}).writer(1)


def test_a_missing_extra_is_named():
    code = (
        "import sys, headrace_agents; sys.modules['authlib'] = None; "
        "headrace_agents.Agent('a', '127.0.0.1:1', schema_registry='http://127.0.0.1:1')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "install Headrace's [registry] extra" in result.stderr.splitlines()[-1]


def test_the_registrys_libraries_are_loaded_only_when_it_is_named():
    code = "import sys, headrace_agents, headrace_learner.settings_file; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"confluent_kafka.schema_registry", "httpx", "httpx2", "authlib"} & set(loaded)
