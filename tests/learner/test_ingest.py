"""Ingest against real Kafka, in this process."""

import os
from contextlib import ExitStack, closing

import numpy as np
import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewPartitions
from msgspec.structs import replace

from headrace_infra.provision import create_topics
from headrace_learner.alerts import Alerts
from headrace_learner.replay.ingest import Ingest, TopicReplacedError
from headrace_learner.replay.store import ReplayStore
from headrace_schemas.records import Rejection
from headrace_schemas.spaces import Spaces
from headrace_schemas.transitions import TransitionCodec
from tests.support.waiting import wait_until

SPACES = Spaces.of((4,), 2)
CODEC = TransitionCodec(SPACES)


def message(count, change=lambda steps: None):
    steps = np.zeros(count, CODEC.dtype)
    steps["index"], steps["probability"] = range(count), 0.5
    change(steps)
    return next(CODEC.encode(steps, os.urandom(16), 0, "tester"))[0]


class Rig:
    def __init__(self, loop, store, stack):
        self.loop, self.store, self.alerts, self._stack = loop, store, Alerts(), stack
        self.topic, self.admin = loop.topics.transitions, loop.cluster.admin()
        self.restart()

    def restart(self):
        self._stack.close()
        facts = create_topics(self.loop.cluster, self.loop.topics, partitions=1, retention_days=1)
        ingest = Ingest(self.loop.cluster, self.loop.topics, facts, self.store, self.alerts)
        self.ingest = self._stack.enter_context(closing(ingest))

    def produce(self, *values, partition=0):
        self.loop.produce(self.topic, values, partition=partition)

    def run_until(self, condition):
        def stepped():
            self.ingest.step(0.05)
            return condition(self.store.totals)

        wait_until(stepped, lambda: f"ingest: {self.store.totals}")

    def stores(self, steps):
        self.run_until(lambda totals: totals.head.steps >= steps and not self.ingest.reach(ask_broker=True).lag)
        assert self.store.totals.head.steps == steps

    def alerted(self, text):
        return any(text in alert for alert in self.alerts.messages)


@pytest.fixture
def rig(loop, tmp_path):
    with ReplayStore(tmp_path / "store", SPACES) as store, ExitStack() as stack:
        yield Rig(loop, store, stack)


def test_bad_records_go_to_the_rejected_topic_and_ingest_goes_on(rig):
    def spoil(steps):
        steps["observation"][10, 2], steps["reward"][20], steps["reward"][30] = np.nan, np.inf, 1e300

    rig.produce(message(5), b"not avro", message(1003, spoil), message(7))
    rig.stores(1012)

    rejections = rig.loop.records(rig.loop.topics.rejected, Rejection)
    assert [(r.offset, r.steps, r.reason.split(":")[0]) for r in rejections] == [
        (1, (), "not Avro single-object encoding"),
        (2, (10,), "observation"),
        (2, (20, 30), "reward"),
    ]
    assert (rejections[0].payload, rejections[1].agent, rig.store.totals.rejected) == (b"not avro", "tester", 4)


def test_a_resent_message_is_stored_once_also_after_a_restart(rig):
    first = message(5)
    rig.produce(first, first)
    rig.stores(5)
    rig.restart()
    rig.produce(first, message(3))
    rig.stores(8)

    assert (rig.store.totals.duplicates, rig.alerts.messages) == (2, ())


def test_aborted_steps_are_not_stored_and_markers_are_not_lag(rig):
    producer = rig.loop.cluster.producer({"transactional.id": rig.topic})
    producer.init_transactions(30)
    for count, end in [(100, producer.abort_transaction), (3, producer.commit_transaction)]:
        producer.begin_transaction()
        producer.produce(rig.topic, message(count))
        producer.flush(30)
        end(30)

    rig.stores(3)


def test_progress_is_committed_for_lag_tools(rig):
    rig.produce(message(1), message(1))
    with closing(rig.loop.cluster.consumer({"group.id": f"{rig.loop.topics.name}.learner"})) as observer:
        rig.run_until(lambda _: observer.committed([TopicPartition(rig.topic, 0)], 30)[0].offset == 2)

    assert rig.store.totals.bookmarks[0].offset == 2


def test_added_partitions_are_read(rig):
    rig.admin.create_partitions([NewPartitions(rig.topic, 3)])[rig.topic].result()
    rig.produce(message(4), partition=2)

    rig.stores(4)


def test_offsets_lost_to_retention_are_counted_and_reported(rig):
    rig.produce(message(1))
    rig.stores(1)
    rig.produce(message(10), message(10), message(100))
    for future in rig.admin.delete_records([TopicPartition(rig.topic, 0, 3)]).values():
        future.result()
    rig.restart()
    rig.stores(101)

    assert rig.store.totals.missed == 2
    assert rig.alerted("offsets 1 to 2")
    assert rig.alerted("retention.ms")


def test_a_recreated_topic_is_read_from_its_start(rig):
    rig.produce(message(1), message(1))
    rig.stores(2)
    rig.admin.delete_topics([rig.topic])[rig.topic].result()
    rig.run_until(lambda _: rig.alerted("once Kafka has the topic again"))
    create_topics(rig.loop.cluster, rig.loop.topics, partitions=1, retention_days=1)
    # The new log is longer than the old, so no offset is out of range.
    rig.produce(message(10), message(20), message(30), message(40))

    with pytest.raises(TopicReplacedError):
        rig.run_until(lambda _: False)
    rig.restart()
    rig.stores(102)
    assert rig.alerted("deleted and created again")


@pytest.mark.parametrize("stored_offset", [2, 9], ids=["rewritten", "shorter"])
def test_a_log_that_lost_its_end_is_read_again(rig, stored_offset):
    rig.produce(message(1))
    rig.stores(1)
    # The store now remembers messages that the log does not have, as after the broker's power cut.
    bookmark = replace(rig.store.totals.bookmarks[0], offset=stored_offset, timestamp=1)
    rig.store.amend(bookmarks={0: bookmark})
    rig.produce(message(10), message(100))
    rig.restart()
    rig.stores(111)

    assert rig.alerted("has lost the end")
