"""A stand-in for the learner, without torch: it publishes hand-built versions and reads steps back."""

import hashlib
import uuid
from contextlib import ExitStack

import numpy as np
import pytest
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from headrace_agents import Agent, UnavailableError
from headrace_infra import policies
from headrace_infra.provision import create_topics, partition_bounds
from headrace_infra.reading import PartitionReader
from headrace_schemas.decisions import Events
from headrace_schemas.records import Manifest, Position, Rollout, VersionRef, decode, encode, now_micros
from headrace_schemas.spaces import Spaces
from headrace_schemas.topics import Topics
from headrace_schemas.transitions import TransitionCodec
from tests.support.waiting import wait_until

SPACES = Spaces.of((4,), 3)


def linear_graph(shift=0, size=4, batch="batch"):
    """Chooses the place of the largest of the first three values, plus `shift`, modulo 3."""
    weights = np.roll(np.eye(size, 3, dtype=np.float32), shift, axis=1)
    return helper.make_graph(
        [
            helper.make_node("MatMul", ["observation", "weights"], ["values"]),
            helper.make_node("ArgMax", ["values"], ["action"], axis=1, keepdims=0),
        ],
        "policy",
        [helper.make_tensor_value_info("observation", TensorProto.FLOAT, [batch, size])],
        [helper.make_tensor_value_info("action", TensorProto.INT64, [batch])],
        [numpy_helper.from_array(weights, "weights")],
    )


def serialised(graph, padding=0):
    opsets = [helper.make_opsetid("", 20)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, doc_string="x" * padding).SerializeToString()


def model_of(version, onnx=None, spaces=SPACES, updates=1):
    """By default, version v answers an observation of [1, 0, 0, 0] with v modulo 3."""
    onnx = onnx or serialised(linear_graph(version))
    digest = hashlib.sha256(onnx).hexdigest()
    counts = 0, 0, updates, "{}", now_micros()
    return policies.Model(Manifest(version, None, Position(1, 0), spaces, digest, *counts), onnx)


def read_topic(cluster, topic):
    """What is committed, partition by partition."""
    messages = []
    for partition, (first, end) in partition_bounds(cluster, topic).items():
        if end > first:
            with PartitionReader(cluster, topic, partition) as reader:
                messages += reader.read(first, end)
    return messages


def assert_start_fails(name, cluster, reason):
    """An agent that gives up before Kafka has answered cannot know the reason, so each try waits longer."""
    for seconds in (0.5, 2, 8, 30):
        with pytest.raises(UnavailableError) as raised:
            Agent(name, cluster.bootstrap_servers, timeout_seconds=seconds)
        if reason in str(raised.value):
            return
    raise AssertionError(f"expected {reason!r}, got {raised.value}")


class StandIn:
    def __init__(self, cluster, spaces=SPACES, decision_exploration=None):
        """With `decision_exploration`, the loop has a reward window."""
        self.spaces, self.decision_exploration = spaces, decision_exploration
        self.cluster, self.topics = cluster, Topics(f"sdk-{uuid.uuid4().hex[:8]}")
        self._stack = ExitStack()
        self.create()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()
        del self._producer

    def create(self):
        create_topics(
            self.cluster, self.topics, partitions=1, retention_days=1, joining=self.decision_exploration is not None
        )
        self._producer = self.cluster.producer()
        self.version = self.number = 0
        self.epoch = 1

    def recreate(self):
        """As when a loop is wiped, and a new learner starts under its name."""
        admin = self.cluster.admin()

        def existing():
            return [name for name in admin.list_topics(timeout=10).topics if name.startswith(self.topics.name)]

        for deleted in admin.delete_topics(existing()).values():
            deleted.result(30)
        wait_until(lambda: not existing(), "the topics to go")
        self.create()

    def agent(self, **options):
        agent = Agent(self.topics.name, self.cluster.bootstrap_servers, **options)
        self._stack.callback(agent.close, 0)
        return agent

    def produce(self, topic, value, **options):
        """Gives the offset."""
        reports = []
        self._producer.produce(topic, value, b"key", 0, on_delivery=lambda *report: reports.append(report), **options)
        assert self._producer.flush(30) == 0
        error, message = reports[0]
        assert error is None, error
        return message.offset()

    def parts(self, onnx=None, spaces=None, updates=1):
        """The records of the next version, not yet sent."""
        self.version += 1
        return list(policies.split(model_of(self.version, onnx, spaces or self.spaces, updates)))

    def send(self, parts):
        offsets = [self.produce(self.topics.policies, encode(part)) for part in parts]
        return VersionRef(parts[0].manifest.version, offsets[0])

    def roll_out(self, live, exploration=0.0, epoch=None, headers=None, **fields):
        self.number += 1
        record = Rollout(epoch or self.epoch, self.number, live, exploration, 0, now_micros(), self.spaces)
        record = replace(record, latest=live, decision_exploration=self.decision_exploration, **fields)
        self.produce(self.topics.rollout, encode(record), headers=headers)
        return live

    def publish(self, onnx=None, exploration=0.0, **options):
        return self.roll_out(self.send(self.parts(onnx)), exploration, **options)

    def swap(self, agent, onnx=None, **options):
        """Publish a version, and wait until `agent` uses it."""
        live = self.publish(onnx, **options)
        wait_until(lambda: agent.version == live.version, f"version {live.version}", 30)
        return live

    def messages(self):
        return read_topic(self.cluster, self.topics.transitions)

    def events(self):
        """Every `Events` message, shard by shard."""
        return [decode(message.value(), Events) for message in read_topic(self.cluster, self.topics.decisions)]

    def batches(self):
        """Each message once, in the order of arrival. Any that was sent again must be unchanged."""
        codec, values, batches = TransitionCodec(self.spaces), {}, {}
        for message in self.messages():
            batch = codec.decode(message.value())
            identity = batch.producer_id, batch.sequence
            assert values.setdefault(identity, message.value()) == message.value()
            batches[identity] = batch
        return list(batches.values())

    def steps(self):
        return np.frombuffer(b"".join(batch.rows for batch in self.batches()), TransitionCodec(self.spaces).dtype)
