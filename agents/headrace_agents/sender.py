"""Collects steps and events from any thread, and seals them into messages on a thread of its own."""

import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
from opentelemetry.trace import INVALID_SPAN_CONTEXT, SpanContext

from headrace_agents.courier import STALL_SECONDS, Courier, Fate
from headrace_agents.deferred import Deferred, Pending
from headrace_agents.packing import Packer
from headrace_agents.reporter import Reporter
from headrace_agents.serving import Serving
from headrace_agents.spool import Sealed, Spool, message_name, steps_in
from headrace_infra import logs, telemetry
from headrace_infra.kafka import Cluster
from headrace_schemas.decisions import Event, encode_events, size_of
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import now_micros
from headrace_schemas.steps import step_dtype
from headrace_schemas.topics import Topics
from headrace_schemas.transitions import TransitionCodec

logger = logging.getLogger(__name__)

_LINGER_SECONDS = 0.02
# A caller that never lets go of the GIL starves this thread, unless it is made to wait here now and then.
_UNSEALED_BYTES = 4 * 2**20
# A backlog gets this long to reach Kafka before more is sealed. Spooling it would take about as long.
_BACKLOG_SECONDS = 0.05
_ADOPT_SECONDS = 5.0
_REPORT_SECONDS = 10.0


@cache
def _turns(_pid: int) -> threading.Lock:
    return threading.Lock()


@contextmanager
def _in_turn() -> Iterator[None]:
    """Many agents that seal at once starve the caller of the GIL. In turns, they seal fewer and larger messages.

    One that is stuck holds the others up only for a while.
    """
    taken = (turns := _turns(os.getpid())).acquire(timeout=STALL_SECONDS)
    try:
        yield
    finally:
        if taken:
            turns.release()


class DeliveryError(HeadraceError):
    """Some steps have not reached Kafka."""


class Delivery(NamedTuple):
    """What has become of an agent's steps, those it found in the spool too. A decision or a reward counts as one."""

    acknowledged: int
    waiting: int
    """After `close`, these are in the spool, and the next agent to use it sends them."""
    lost: int


class Sender:
    """`serving` gives None for an agent with no policy."""

    def __init__(
        self, cluster: Cluster, topics: Topics, serving: Callable[[], Serving | None], reporter: Reporter, spool: Spool
    ) -> None:
        self._topics, self._serving, self._agent, self.reporter = topics, serving, reporter.agent, reporter
        self._codec: TransitionCodec | None = None
        self._deferred = Deferred()
        self.spool = spool
        self.courier = Courier(cluster, topics, spool, self._settle)
        self._producer_id = os.urandom(16)
        self._sequence = self._event_messages = 0
        # Reentrant, since a signal handler that closes the agent may interrupt `add`.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._rows = bytearray()
        self._events: list[Event] = []
        self._event_bytes = 0
        self._links: list[SpanContext] = []
        self._closed = self._ended = False
        # Steps are numbered in the order they were added, and a flush waits for a prefix of them.
        self._taken = self._numbered = 0
        self._adopted = self._acknowledged = self._lost = self._reported_lost = self._dropped = 0
        self._unsettled: OrderedDict[str, int] = OrderedDict()
        self._hurry, self._stop = threading.Event(), threading.Event()
        self._sealed_at = self._adopted_at = self._report_at = time.monotonic()
        self._adopt()
        threading.Thread(target=self._run, name="headrace-sender", daemon=True).start()

    def add(self, rows: bytes | memoryview) -> None:
        with self._lock:
            if len(self._rows) > _UNSEALED_BYTES or self._closed:
                self._await_room()
            self._rows += rows

    def add_events(self, events: list[Event], links: Iterable[SpanContext]) -> None:
        """The span that sends them links to `links`."""
        size, valid = sum(map(size_of, events)), [link for link in links if link.is_valid]
        with self._lock:
            self._await_room()
            self._events += events
            self._event_bytes += size
            self._links += valid[: telemetry.MAX_LINKS - len(self._links)]

    def defer(self, pending: Pending) -> None:
        """Keep a step or an event until the spaces are known."""
        with self._lock:
            self._await_room()
            if not self._deferred.add(pending):
                self._count_as_lost(1)

    def _count_as_lost(self, count: int) -> None:
        self._dropped, self._lost = self._dropped + count, self._lost + count

    def _await_room(self) -> None:
        # Only a bulk import gets this far ahead, and then it waits for the local disk, and only briefly for Kafka.
        while len(self._rows) + self._event_bytes > _UNSEALED_BYTES and not self._closed:
            self._hurry.set()
            self._changed.wait()
        if self._closed:
            raise HeadraceError("the agent is closed")

    @property
    def delivery(self) -> Delivery:
        with self._lock:
            waiting = self._total() + self._adopted + self._dropped - self._acknowledged - self._lost
            return Delivery(self._acknowledged, waiting, self._lost)

    def flush(self, timeout_seconds: float) -> None:
        if not self._drain(timeout_seconds):
            raise DeliveryError(
                f"{self.delivery.waiting} steps are not acknowledged after {timeout_seconds:g} s: "
                f"{self.courier.problem}. They are kept, and sent when Kafka takes them."
            )
        with self._lock:
            lost, self._reported_lost = self._lost - self._reported_lost, self._lost
        if lost:
            raise DeliveryError(f"{lost} steps were lost since the last flush; the log says why")

    def close(self, timeout_seconds: float) -> Delivery:
        with self._lock:
            if was_open := not self._closed:
                self._closed = True
                self._changed.notify_all()
        if was_open:
            self._drain(timeout_seconds)
            self._stop.set()
            self._hurry.set()
        # A join would not let go of the lock, if a signal handler has interrupted a call that holds it.
        with self._lock:
            self._changed.wait_for(lambda: self._ended)
        if was_open and self.delivery.waiting:
            logger.warning(
                "%s: %d steps stay in %s, and the next agent to start here sends them",
                self.courier.problem,
                self.delivery.waiting,
                self.spool.folder,
            )
        return self.delivery

    def _packer(self) -> Packer | None:
        return serving.packer if (serving := self._serving()) else None

    def _total(self) -> int:
        rows = len(self._rows) // step_dtype(packer.spaces).itemsize if (packer := self._packer()) else 0
        return self._taken + rows + len(self._events) + len(self._deferred)

    def _drain(self, timeout_seconds: float) -> bool:
        with self._lock:
            total, unfit = self._total(), self._deferred.unfit

            def target() -> int:
                return total - (self._deferred.unfit - unfit)

            self._hurry.set()
            return self._changed.wait_for(
                lambda: not self._deferred and next(iter(self._unsettled.values()), self._numbered) >= target(),
                0 if self._stop.is_set() else timeout_seconds,
            )

    def _run(self) -> None:
        while not self._stop.is_set():
            for task in (self._collect, self._deliver):
                if not self._survive(task):
                    self._stop.wait(_LINGER_SECONDS)
        self._report_at = 0.0
        while self._deferred and self._packer() and self._survive(self._seal):
            self._survive(self._deliver)
        self._survive(self._seal)
        with self._lock:
            self._count_as_lost(self._deferred.drop())
        self._survive(self.courier.close)
        self._survive(self.reporter.close)
        with self._lock:
            self._ended = True
            self._changed.notify_all()

    def _survive(self, task: Callable[[], None]) -> bool:
        """Without this thread, steps would pile up until `add` blocked for ever."""
        try:
            task()
        except BaseException:
            if time.monotonic() >= self._report_at:
                self._report_at = time.monotonic() + _REPORT_SECONDS
                logger.exception("unexpected failure in sending steps; %d are lost so far", self._lost)
            return False
        return True

    def _collect(self) -> None:
        stalled = self.courier.stalled
        if stalled or not self.courier.busy:
            self._hurry.wait(_LINGER_SECONDS)
        now = time.monotonic()
        # In an outage each message becomes a file, so there are fewer and larger ones.
        if self._hurry.is_set() or now - self._sealed_at >= (STALL_SECONDS if stalled else _LINGER_SECONDS):
            with _in_turn():
                self._hurry.clear()
                self._sealed_at = time.monotonic()
                self._seal()
        if now - self._adopted_at >= _ADOPT_SECONDS and not stalled:
            self._adopted_at = now
            self._adopt()
        if self.reporter.due:
            self.reporter.send(*self.delivery[1:])

    def _deliver(self) -> None:
        deadline = time.monotonic() + _BACKLOG_SECONDS
        self.courier.step(0 if self.courier.stalled else _LINGER_SECONDS / 4)
        while self.courier.backed_up and time.monotonic() < deadline:
            self.courier.step(_LINGER_SECONDS / 4)

    def _seal(self) -> None:
        with self._lock:
            if not (self._rows or self._events or self._deferred):
                return
            if packer := self._packer():
                self._codec = self._codec or TransitionCodec(packer.spaces)
            rows, events, links = self._take_deferred(packer) if packer and self._deferred else self._take_packed()
        try:
            if rows and self._codec:
                steps = np.frombuffer(rows, self._codec.dtype)
                logs.log_steps(steps, self._codec.spaces)
                messages = self._codec.encode(steps, self._producer_id, self._sequence, self._agent)
                self._hand_over(self._topics.transitions, len(steps), ((*message, None) for message in messages), [])
            if events:
                self._hand_over(self._topics.decisions, len(events), encode_events(events, self._agent), links)
        finally:
            with self._lock:
                self._lost += self._taken - self._numbered
                self._numbered = self._taken
                self._changed.notify_all()

    def _take_packed(self) -> tuple[bytes | bytearray, list[Event], list[SpanContext]]:
        self._taken = self._total() - len(self._deferred)
        taken = self._rows, self._events, self._links
        self._rows, self._events, self._links, self._event_bytes = bytearray(), [], [], 0
        self._changed.notify_all()
        return taken

    def _take_deferred(self, packer: Packer) -> tuple[bytes | bytearray, list[Event], list[SpanContext]]:
        """They are older than anything that was packed at once, which waits until they have all gone."""
        waiting = len(self._deferred)
        rows, events, fitting = self._deferred.pack(packer)
        self._taken += fitting
        self._count_as_lost(waiting - len(self._deferred) - fitting)
        self._hurry.set()
        return rows, events, []

    def _hand_over(
        self, topic: str, total: int, messages: Iterable[tuple[bytes, int, int | None]], links: list[SpanContext]
    ) -> None:
        """Each message comes with its count and its shard."""
        applied = serving.span if (serving := self._serving()) else INVALID_SPAN_CONTEXT
        attributes = {"headrace.agent": self._agent, "headrace.steps": total}
        with telemetry.kafka_span("send", "send", topic, attributes, links, applied):
            headers = telemetry.current_headers()
            for value, count, shard in messages:
                name = message_name(now_micros(), self._producer_id, self._sequence + self._event_messages, count)
                # Events take no sequence numbers, since the learner would have to remember each gap.
                self._sequence += shard is None
                self._event_messages += shard is not None
                with self._lock:
                    self._unsettled[name] = self._numbered
                    self._numbered += count
                # One key for the whole process keeps each of its episodes on one partition, in order.
                self.courier.accept(name, Sealed(self._producer_id, value, headers, shard))

    def _adopt(self) -> None:
        names = self.spool.adopt()
        with self._lock:
            # They count as older than any of this agent's steps, so a flush waits for them too.
            for name in reversed(names):
                self._unsettled[name] = -1
                self._unsettled.move_to_end(name, last=False)
            steps = sum(map(steps_in, names))
            self._adopted += steps
        for name in names:
            self.courier.accept(name)
        if names:
            logger.info("sending %d steps that an earlier agent left in the spool", steps)

    def _settle(self, name: str, fate: Fate) -> None:
        with self._lock:
            del self._unsettled[name]
            if fate is Fate.ACKNOWLEDGED:
                self._acknowledged += steps_in(name)
            elif fate is Fate.LOST:
                self._lost += steps_in(name)
            self._changed.notify_all()
