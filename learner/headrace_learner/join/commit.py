"""Writes what shards have made, and how far they have got, in one Kafka transaction. It is the joiner's only commit."""

import os
import threading
from concurrent.futures import Future
from typing import Any

import numpy as np
from confluent_kafka import Consumer, TopicPartition
from msgspec.structs import astuple

from headrace_infra import telemetry
from headrace_infra.kafka import TIMEOUT_SECONDS, Cluster, UnavailableError
from headrace_learner.join.shard import Shard
from headrace_schemas.decisions import SHARDS, Closed, Forwarded, JoinProgress, ShardProgress, Tick, by_shard
from headrace_schemas.records import encode, now_micros
from headrace_schemas.spaces import Spaces
from headrace_schemas.topics import Topics
from headrace_schemas.transitions import Origins, TransitionCodec

# A joiner that dies with a transaction open holds up its readers until it starts again, or for this long.
_TRANSACTION_MS = 20_000
_AGENT = "joiner"
# A message has this much room for its origins, at four bytes a character.
_ORIGIN_CHARACTERS = 25_000


class Committer:
    def __init__(self, cluster: Cluster, topics: Topics, spaces: Spaces, member: str, topic_id: str) -> None:
        self._topics, self._topic_id, self._codec = topics, topic_id, TransitionCodec(spaces)
        self._producer_id, self._sequence = os.urandom(16), 0
        self._producer = cluster.producer(
            {
                "transactional.id": f"{topics.name}.joiner.{member}",
                "transaction.timeout.ms": _TRANSACTION_MS,
                "queue.buffering.max.messages": 0,
                # A transaction's messages for one partition then travel together.
                "linger.ms": 5,
            }
        )
        self._producer.init_transactions(3 * TIMEOUT_SECONDS)

    def commit(self, consumer: Consumer, shards: list[Shard], tick: bool) -> list[ShardProgress]:
        """The consumer's generation goes with the offsets, so a joiner that has lost its shards cannot commit."""
        progress = [shard.progress() for shard in shards]
        self._producer.begin_transaction()
        self._send_steps(shards)
        headers = telemetry.current_headers()
        for shard, pieces in by_shard(piece for owned in shards for piece in owned.output.pieces):
            self._producer.produce(self._topics.decisions, encode(Forwarded(pieces)), partition=shard, headers=headers)
            tick = True
        closed = encode(Tick([Closed(entry.shard, entry.place.closed) for entry in progress]))
        for number in range(SHARDS) if tick else ():
            self._producer.produce(self._topics.decisions, closed, partition=number)
        for record in (record for owned in shards for record in owned.output.unjoined):
            self._producer.produce(self._topics.unjoined, encode(record), partition=0)
        # Kafka forgets a group's offsets after a week without members, so they only fence. This record is what counts.
        key = bytes(sorted(entry.shard for entry in progress))
        self._producer.produce(self._topics.joins, encode(JoinProgress(self._topic_id, now_micros(), progress)), key, 0)
        offsets = [
            TopicPartition(
                self._topics.decisions, entry.shard, entry.place.offset, " ".join(map(str, astuple(entry.place)))
            )
            for entry in progress
        ]
        self._finish(offsets, consumer.consumer_group_metadata())
        return progress

    def close(self) -> None:
        """The next producer under this id aborts whatever is open."""
        self._producer.purge(blocking=False)

    def _send_steps(self, shards: list[Shard]) -> None:
        for shard in shards:
            # The shard is the key, which keeps an episode on one partition whichever joiner owns it.
            self._send_rows(shard.output.stitched, bytes([shard.number]))
        self._send_rows([row for shard in shards for row in shard.output.alone], self._producer_id)

    def _send_rows(self, rows: list[tuple[bytes, str]], key: bytes) -> None:
        if not rows:
            return
        names = {origin: place for place, origin in enumerate(dict.fromkeys(origin for _, origin in rows))}
        if len(rows) > 1 and sum(map(len, names)) > _ORIGIN_CHARACTERS:
            for half in rows[: len(rows) // 2], rows[len(rows) // 2 :]:
                self._send_rows(half, key)
            return
        steps = np.frombuffer(b"".join([row for row, _ in rows]), self._codec.dtype)
        origins = Origins(list(names), np.array([names[origin] for _, origin in rows], "<i4"))
        for value, _ in self._codec.encode(steps, self._producer_id, self._sequence, _AGENT, origins):
            self._producer.produce(self._topics.transitions, value, key, headers=telemetry.current_headers())
            self._sequence += 1

    def _finish(self, offsets: list[TopicPartition], group: Any) -> None:
        """On a thread that can be left behind: after a broker's crash, librdkafka may never return, timeout or not."""
        done: Future[None] = Future()

        def finish() -> None:
            try:
                self._producer.send_offsets_to_transaction(offsets, group, TIMEOUT_SECONDS)
                self._producer.commit_transaction(TIMEOUT_SECONDS)
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=finish, name="headrace-commit", daemon=True).start()
        try:
            done.result(TIMEOUT_SECONDS + 1)
        except TimeoutError:
            raise UnavailableError(f"Kafka has not committed a transaction in {TIMEOUT_SECONDS:g} s") from None
