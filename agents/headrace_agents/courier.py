"""Gets sealed messages to Kafka, by way of the spool when Kafka is slow or away."""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from headrace_agents.spool import Sealed, Spool, steps_in
from headrace_infra.kafka import Cluster, UnavailableError
from headrace_infra.reading import offset_of
from headrace_infra.refusals import ACL_HINT, forbidden, remedy_for
from headrace_schemas.errors import MalformedError
from headrace_schemas.stored import NewerFormatError
from headrace_schemas.topics import Topics

logger = logging.getLogger(__name__)

STALL_SECONDS = 1.0
MEMORY_BYTES = 32 * 2**20
# librdkafka sends five messages at a time, and spins on a core for as long as it holds a sixth.
_FLYING_BYTES = 2 * 2**20
_REPORT_SECONDS = 10.0
_BY_KEY = -1


class Fate(Enum):
    ACKNOWLEDGED = auto()
    LOST = auto()
    LEFT = auto()
    """In the spool, for a later release to send."""


class Courier:
    """Used by one thread. A message is queued, then in flight, until `settle(name, fate)` is called."""

    def __init__(self, cluster: Cluster, topics: Topics, spool: Spool, settle: Callable[[str, Fate], None]) -> None:
        self._cluster, self._topics, self._spool, self._settle = cluster, topics, spool, settle
        self._producer = self._connect()
        self._queue: deque[str] = deque()
        self._flying: dict[str, int] = {}
        self._flying_bytes = 0
        # Messages that are not in the spool, with the time each was sealed.
        self._memory: OrderedDict[str, tuple[Sealed, float]] = OrderedDict()
        self._memory_bytes = 0
        self._moved_at = self._resume_at = self._report_at = time.monotonic()
        self._unreported_loss = 0
        self._spool_error: str | None = None
        self._respool_at = 0.0
        self._warned: set[str] = set()
        self._refusal: str | None = None
        self.offsets: dict[int, int] = {}
        """For each partition of the transitions topic, the offset after the last message acknowledged there."""

    @property
    def busy(self) -> bool:
        return bool(self._flying or self._queue)

    @property
    def backed_up(self) -> bool:
        """Whether messages wait for their turn, while Kafka takes others."""
        return bool(self._queue) and not self.stalled and time.monotonic() >= self._resume_at

    @property
    def stalled(self) -> bool:
        return self.busy and time.monotonic() - self._moved_at > STALL_SECONDS

    @property
    def problem(self) -> str:
        return self._refusal or f"no answer from Kafka at {self._cluster.bootstrap_servers}"

    def accept(self, name: str, message: Sealed | None = None) -> None:
        """Without `message`, it is in the spool already."""
        if not self.busy:
            self._moved_at = time.monotonic()
        self._queue.append(name)
        if message:
            self._memory[name] = message, time.monotonic()
            self._memory_bytes += len(message.value)

    def step(self, wait_seconds: float) -> None:
        """Send what fits, wait briefly for acknowledgements, and move what is overdue to the spool."""
        try:
            try:
                self._send()
            except UnavailableError as error:  # From the schema registry.
                self._resume_at, self._refusal = time.monotonic() + STALL_SECONDS, str(error).rstrip(".")
            self._producer.poll(wait_seconds if self.busy else 0)
        except KafkaException as error:
            self._refused(error.args[0])
            if error.args[0].fatal() or error.args[0].code() == KafkaError._FATAL:
                self._reconnect()
        finally:
            self._spill(0.0 if self.stalled else STALL_SECONDS, MEMORY_BYTES)
        if not self.stalled:
            self._warned.clear()
        elif self.problem not in self._warned:
            self._warned.add(self.problem)
            logger.warning("%s: keeping steps in %s", self.problem, self._spool.folder)

    def close(self) -> None:
        """Whatever is still in memory goes to the spool, or is counted as lost."""
        self._flying.clear()
        self._report_at = self._respool_at = 0.0
        try:
            self._spill(0.0, 0)
        finally:
            self._spool.close()
        self._producer.purge(blocking=False)
        # Pending callbacks refer to this object, a cycle that would keep the client's threads alive.
        self._producer.flush(1.0)
        del self._producer

    def _connect(self) -> Producer:
        settings = {"message.timeout.ms": 0, "queue.buffering.max.messages": 0, "error_cb": self._disconnected}
        return self._cluster.producer(settings)

    def _disconnected(self, error: KafkaError) -> None:
        if remedy_for(error):
            self._refusal = str(self._cluster.explain(error)).rstrip(".")

    def _reconnect(self) -> None:
        self._queue.extendleft(reversed(self._flying))
        self._flying.clear()
        self._flying_bytes = 0
        self._producer = self._connect()

    def _send(self) -> None:
        while self._queue and self._flying_bytes < _FLYING_BYTES and time.monotonic() >= self._resume_at:
            name = self._queue[0]
            if message := self._load(name):
                self._producer.produce(
                    self._topics.transitions if message.shard is None else self._topics.decisions,
                    message.value,
                    message.key,
                    _BY_KEY if message.shard is None else message.shard,
                    headers=dict(message.headers),
                    on_delivery=partial(self._delivered, name),
                )
                self._flying[name] = len(message.value)
                self._flying_bytes += len(message.value)
            self._queue.popleft()

    def _load(self, name: str) -> Sealed | None:
        if name in self._memory:
            return self._memory[name][0]
        try:
            return self._spool.read(name)
        except NewerFormatError as error:
            logger.error("left %d spooled steps unsent: %s", steps_in(name), error)
            self._spool.leave(name)
            self._settle(name, Fate.LEFT)
        except OSError as error:
            logger.error("cannot read %d spooled steps, which count as lost: %s", steps_in(name), error)
            self._spool.leave(name)
            self._settle(name, Fate.LOST)
        except MalformedError as error:
            logger.error("lost %d spooled steps: %s", steps_in(name), error)
            self._spool.remove(name)
            self._settle(name, Fate.LOST)
        return None

    def _delivered(self, name: str, error: KafkaError | None, message: Message) -> None:
        if name not in self._flying:
            return
        self._flying_bytes -= self._flying.pop(name)
        if error:
            self._refused(error)
            self._queue.append(name)
            return
        self._moved_at, self._refusal = time.monotonic(), None
        if message.topic() == self._topics.transitions:
            self.offsets = self.offsets | {message.partition() or 0: offset_of(message) + 1}
        self._forget(name)
        self._spool.remove(name)
        self._settle(name, Fate.ACKNOWLEDGED)

    def _refused(self, error: KafkaError) -> None:
        self._resume_at = time.monotonic() + STALL_SECONDS
        self._refusal = f"Kafka refuses steps for {self._topics.name!r} ({error.str()})"
        if forbidden(error):
            self._refusal += f"; {ACL_HINT.rstrip('.')}"

    def _spill(self, age_seconds: float, memory_bytes: int) -> None:
        while self._memory and time.monotonic() >= self._respool_at:
            name, (message, sealed_at) = next(iter(self._memory.items()))
            if time.monotonic() - sealed_at < age_seconds and self._memory_bytes <= memory_bytes:
                break
            self._write(name, message)
        self._drop_newest(memory_bytes)
        if self._unreported_loss and time.monotonic() >= self._report_at:
            logger.error("lost %d steps: %s, and %s", self._unreported_loss, self.problem, self._spool_error)
            self._unreported_loss, self._report_at = 0, time.monotonic() + _REPORT_SECONDS

    def _write(self, name: str, message: Sealed) -> None:
        try:
            self._spool.write(name, message)
        except Exception as error:  # Whatever the cause, memory has to stay bounded and loss counted.
            if time.monotonic() - self._respool_at > _REPORT_SECONDS:
                logger.error("cannot write to %s, so steps wait in memory: %s", self._spool.folder, error)
            self._spool_error, self._respool_at = str(error), time.monotonic() + STALL_SECONDS
        else:
            self._forget(name)

    def _drop_newest(self, memory_bytes: int) -> None:
        while self._memory_bytes > memory_bytes and (name := next(reversed(self._memory))) not in self._flying:
            if self._queue and self._queue[-1] == name:
                self._queue.pop()
            elif name in self._queue:
                self._queue.remove(name)
            self._forget(name)
            self._settle(name, Fate.LOST)
            self._unreported_loss += steps_in(name)

    def _forget(self, name: str) -> None:
        if held := self._memory.pop(name, None):
            self._memory_bytes -= len(held[0].value)
