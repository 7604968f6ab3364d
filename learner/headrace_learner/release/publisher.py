"""Writes the journal, versions, rollout records and their history in Kafka transactions, off the training thread.

A version is in the same transaction as the rounds behind it, or a later one. The transactional id is the
loop's, so a second learner fences the first.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, Message
from msgspec.structs import replace
from opentelemetry.trace import SpanContext

from headrace_infra import policies, telemetry
from headrace_infra.kafka import TIMEOUT_SECONDS, Cluster, UnavailableError
from headrace_infra.policies import Model
from headrace_infra.reading import newest_record, offset_of
from headrace_learner.alerts import Alerts
from headrace_learner.release.draft import UNSENT
from headrace_learner.release.tenure import Tenure
from headrace_schemas.control import Change, GuardState
from headrace_schemas.records import JournalEntry, JournalVersion, Rollout, VersionRef, encode, now_micros
from headrace_schemas.topics import Topics

_JOURNAL_SECONDS = 1.0
# An idle learner repeats its rollout record this often, which is how it finds that it has been fenced.
_REPEAT_SECONDS = 5.0
_CALL_SECONDS = 2.0
_KEPT_SPANS = 4096


class Release(NamedTuple):
    """A new rollout record, and what commits with it."""

    rollout: Rollout
    model: Model | None
    state: GuardState | None
    changes: list[Change]
    doomed: list[bytes]
    """Keys to delete from the policies topic."""
    rounds: list[SpanContext]


class Publisher:
    def __init__(self, cluster: Cluster, topics: Topics, alerts: Alerts, tenure: Tenure, past_branch: int) -> None:
        """Fences any other learner. The new branch is above `past_branch` and every one in Kafka."""
        self._cluster, self._topics, self._alerts = cluster, topics, alerts
        self._tenure = tenure
        tenure.check()
        self._producer = cluster.producer(
            {"transactional.id": f"{topics.name}.learner", "queue.buffering.max.messages": 0}
        )
        try:
            self._producer.init_transactions(3 * TIMEOUT_SECONDS)
        except KafkaException as error:
            raise cluster.unreachable(error) from error
        self.rollout = newest_record(cluster, topics.rollout, Rollout)
        """The last one committed."""
        tenure.branch = max(tenure.newest_branch(), self.rollout.epoch if self.rollout else 0, tenure.branch or 0)
        self.branch = max(tenure.branch, past_branch) + 1
        self._changed = threading.Condition()
        self._entries: list[JournalEntry] = []
        self._release: Release | None = None
        self._queued = self._safe = self._hurried = 0
        self._failure: BaseException | None = None
        self._closing = False
        self._spans: OrderedDict[int, SpanContext] = OrderedDict()
        self._thread = threading.Thread(target=self._run, name="headrace-publisher", daemon=True)
        self._thread.start()

    @property
    def releasing(self) -> bool:
        return self._release is not None

    def journal(self, entry: JournalEntry) -> None:
        with self._changed:
            self._entries.append(entry)
            self._queued += 1

    def release(self, release: Release) -> None:
        """Call only while not `releasing`."""
        with self._changed:
            self._release = release
            self._queued += 1
            self._hurried = self._queued
            self._changed.notify_all()

    def barrier(self) -> Callable[[float], bool]:
        """The result waits up to some seconds for all that is queued by now, and says if it is committed."""
        with self._changed:
            self._hurried = target = self._queued
            self._changed.notify_all()

        def wait(timeout_seconds: float) -> bool:
            with self._changed:
                self._changed.wait_for(lambda: self._safe >= target or self._failure, timeout_seconds)
                return self._safe >= target

        return wait

    def check(self) -> None:
        """Raise what stopped the background thread, if anything did."""
        if not self._failure:
            return
        if not isinstance(self._failure, KafkaException):
            raise self._failure
        # A transaction that timed out, as in a long pause, fails just as a fenced one does.
        self._tenure.check()
        raise UnavailableError(f"Kafka ended the learner's transaction: {self._failure.args[0].str()}")

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()
        self._producer.purge()

    def _run(self) -> None:
        committed_at = time.monotonic()
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._hurried > self._safe or self._closing, _JOURNAL_SECONDS)
                    if self._closing:
                        return
                    entries, release, count = list(self._entries), self._release, self._queued
                if count > self._safe or time.monotonic() - committed_at >= _REPEAT_SECONDS:
                    committed_at = time.monotonic()
                    self._attempt(entries, release, count)
        except BaseException as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _attempt(self, entries: list[JournalEntry], release: Release | None, count: int) -> None:
        try:
            self._producer.begin_transaction()
            for entry in entries:
                self._producer.produce(self._topics.journal, encode(entry), partition=0)
            rollout = self._publish(release) if release else self._commit(None if entries else self.rollout)
        except KafkaException as error:
            if error.args[0].fatal() or self._closing:
                raise
            self._alerts.set("publish", f"cannot publish: {error.args[0].str()}. It will be tried again.")
            self._patiently(self._producer.abort_transaction)
            time.sleep(_JOURNAL_SECONDS)
            return
        self._alerts.clear("publish")
        with self._changed:
            del self._entries[: len(entries)]
            if entries:
                self._tenure.branch = self.branch
            if release:
                self.rollout, self._release = rollout, None
            self._safe = count
            self._changed.notify_all()

    def _publish(self, release: Release) -> Rollout | None:
        rollout, topics, produce = release.rollout, self._topics, self._producer.produce
        if release.model:
            version = rollout.latest.version
            with telemetry.kafka_span(
                "publish", "send", topics.policies, {"headrace.version": version}, release.rounds
            ) as span:
                ref = self._send_model(release.model)
            rollout = replace(rollout, latest=ref, live=ref if rollout.live.offset == UNSENT else rollout.live)
            self._spans[version] = span.get_span_context()
            if len(self._spans) > _KEPT_SPANS:
                self._spans.popitem(last=False)
        named = [ref.version for ref in (rollout.live, rollout.candidate) if ref and ref.version in self._spans]
        for version in named:
            self._spans.move_to_end(version)
        attributes = {"headrace.version": rollout.live.version, "headrace.rollout": rollout.number}
        with telemetry.kafka_span("rollout", "send", topics.rollout, attributes, map(self._spans.__getitem__, named)):
            if release.state:
                produce(topics.guard, encode(release.state), b"guard", 0)
            for change in release.changes:
                produce(topics.history, encode(change), partition=0)
            for key in release.doomed:
                produce(topics.policies, None, key, 0)
            return self._commit(replace(rollout, epoch=self.branch, created_at=now_micros()))

    def _send_model(self, model: Model) -> VersionRef:
        reports: list[Message] = []
        manifest = model.manifest
        entry = JournalVersion(manifest.position.branch, manifest.position.round, manifest.version, manifest.sha256)
        self._producer.produce(self._topics.journal, encode(entry), partition=0)
        for part in policies.split(model):
            self._producer.produce(
                self._topics.policies,
                encode(part),
                policies.part_key(model.manifest.version, part.part),
                partition=0,
                headers=telemetry.current_headers(),
                on_delivery=lambda _, message: reports.append(message),
            )
        # The rollout record says where the version is, so that no agent has to search for it.
        while self._producer.flush(_CALL_SECONDS):
            self._keep_waiting()
        if error := next(filter(None, (report.error() for report in reports)), None):
            raise KafkaException(error)
        return VersionRef(model.manifest.version, offset_of(reports[0]))

    def _commit(self, rollout: Rollout | None) -> Rollout | None:
        if rollout:
            headers = telemetry.current_headers()
            self._producer.produce(self._topics.rollout, encode(rollout), b"rollout", 0, headers=headers)
        self._patiently(self._producer.commit_transaction)
        return rollout

    def _patiently(self, call: Callable[[float], None]) -> None:
        """A commit or abort that timed out is still under way, and has to be called again."""
        while True:
            try:
                return call(_CALL_SECONDS)
            except KafkaException as error:
                if not error.args[0].retriable():
                    raise
                self._keep_waiting()

    def _keep_waiting(self) -> None:
        if self._closing:
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
        self._alerts.set("publish", f"cannot publish: no answer from Kafka at {self._cluster.bootstrap_servers}")
