from contextlib import closing
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from headrace_infra import policies, reading
from headrace_infra.reading import OffsetGoneError, PartitionReader, Tail, newest_record
from headrace_learner.release.catalog import newest_manifests
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import PolicyVersion, Rollout, VersionRef, encode
from tests.support.made_steps import SPACES
from tests.support.publisher import linear_graph, serialised
from tests.support.waiting import wait_until


@pytest.fixture
def transact(stand_in):
    producer = stand_in.cluster.producer({"transactional.id": stand_in.topics.name})
    producer.init_transactions(60)

    def run(topic, records, commit):
        producer.begin_transaction()
        for record in records:
            producer.produce(topic, encode(record), b"key", 0)
        assert producer.flush(30) == 0
        (producer.commit_transaction if commit else producer.abort_transaction)(30)

    return run


def rollout(number):
    return Rollout(1, number, VersionRef(1, 0), 0.0, 0, 0, SPACES)


def test_the_newest_record_is_found_behind_aborted_ones_and_garbage(stand_in, transact):
    cluster, topic = stand_in.cluster, stand_in.topics.rollout
    assert newest_record(cluster, topic, Rollout) is None
    transact(topic, [rollout(9)], commit=False)
    assert newest_record(cluster, topic, Rollout) is None
    transact(topic, [rollout(1), rollout(2)], commit=True)
    stand_in.produce(topic, b"junk")
    for count in (1, 40, 3):
        transact(topic, [rollout(9)] * count, commit=False)
        assert newest_record(cluster, topic, Rollout) == rollout(2)


def test_a_tail_gives_the_newest_record_and_then_each_committed_one(stand_in, transact):
    topic = stand_in.topics.rollout
    for number in (1, 2):
        stand_in.produce(topic, encode(rollout(number)))
    with closing(Tail(stand_in.cluster, topic, Rollout)) as tail:
        seen = tail.poll(0)
        transact(topic, [rollout(9)], commit=False)
        transact(topic, [rollout(3), rollout(4)], commit=True)
        wait_until(lambda: seen.extend(tail.poll(0.1)) or len(seen) >= 3, "the committed records")
    assert [arrival.record.number for arrival in seen] == [2, 3, 4]


def test_a_range_is_read_exactly_and_a_missing_offset_is_an_error(stand_in):
    for value in b"abcd":
        stand_in.produce(stand_in.topics.journal, bytes([value]))
    with PartitionReader(stand_in.cluster, stand_in.topics.journal) as reader:
        with pytest.raises(OffsetGoneError, match="does not hold offset 50"):
            list(reader.read(50))
        assert [message.value() for message in reader.read(1, 3)] == [b"b", b"c"]
        assert list(reader.read(4)) == list(reader.read(4)) == []


def test_each_version_is_located_among_parts_aborted_records_and_garbage(stand_in, transact):
    topic, published = stand_in.topics.policies, {}
    with PartitionReader(stand_in.cluster, topic) as reader:
        with pytest.raises(HeadraceError, match="no version 1: none has been published"):
            policies.locate(reader, 1)
        for version in range(1, 9):
            onnx = serialised(linear_graph(version), padding=1_700_000 * (version % 3 == 0))
            parts = stand_in.parts(onnx)
            if version % 2 == 0:
                transact(topic, parts, commit=False)
                stand_in.produce(topic, b"junk")
            if version != 4:
                published[version] = stand_in.send(parts), onnx
        for version, (ref, onnx) in published.items():
            assert policies.locate(reader, version) == ref
            assert policies.fetch(reader, ref).onnx == onnx
        for version in (0, 4, 9):
            with pytest.raises(HeadraceError, match=f"no version {version}: the latest is 8"):
                policies.locate(reader, version)


def test_a_listing_gives_every_manifest_and_jumps_over_most_of_a_large_model(stand_in, monkeypatch):
    monkeypatch.setattr(policies, "PART_BYTES", 1000)
    for padding in (0, 60_000, 0, 0, 5000, 60_000):
        parts = stand_in.parts(serialised(linear_graph(1), padding=padding))
        stand_in.send(parts[:3])
        stand_in.produce(stand_in.topics.policies, b"junk")
        stand_in.send([*parts[3:], replace(parts[0], manifest=replace(parts[0].manifest, version=99), part=500)])
    with PartitionReader(stand_in.cluster, stand_in.topics.policies) as reader:
        every = [part for part, _ in reader.backwards(PolicyVersion)]
        with patch.object(reading, "decode_or_skip", wraps=reading.decode_or_skip) as decoded:
            assert list(newest_manifests(reader)) == [part.manifest for part in every if not part.part]
    assert 6 <= decoded.call_count < len(every) / 3


def test_the_live_version_is_read_by_default(stand_in):
    with pytest.raises(HeadraceError, match="has been published yet"):
        policies.read_version(stand_in.cluster, stand_in.topics)
    stand_in.publish()
    stand_in.send(stand_in.parts())
    assert policies.read_version(stand_in.cluster, stand_in.topics).manifest.version == 1
    assert policies.read_version(stand_in.cluster, stand_in.topics, 2).manifest.version == 2
