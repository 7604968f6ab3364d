"""Starts and stops the local broker."""

import base64
import os
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from confluent_kafka import KafkaException
from filelock import FileLock, Timeout

from headrace_infra.broker.jars import classpath
from headrace_infra.broker.java import find_java
from headrace_infra.kafka import Cluster
from headrace_infra.processes import Child
from headrace_schemas.errors import HeadraceError

_HOST = "127.0.0.1"
_START_SECONDS = 120.0
# One small node shares its cores with a learner: no optimising compiler, and no collector threads.
_JAVA_OPTIONS = (
    "-Xmx1g",
    "-Xmn48m",  # Messages die young, and by default they would pass through several times as much memory.
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ss.SSS",
)


def free_port(port: int = 0) -> int:
    """`port` if nothing listens there, or for 0 any such port."""
    try:
        with socket.create_server((_HOST, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise HeadraceError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}") from error


def new_cluster_id() -> str:
    return base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")


class LocalBroker:
    """One KRaft node that keeps its topics in `folder`. Port 0 takes any free one.

    `properties` replace or add to the broker's. Nodes of one cluster share a `cluster_id`.
    """

    def __init__(
        self, folder: Path, port: int = 0, properties: Mapping[str, object] | None = None, cluster_id: str | None = None
    ) -> None:
        self._overrides, self._cluster_id = properties or {}, cluster_id or new_cluster_id()
        self._folder = folder.resolve()
        self.port = port
        self._running = ExitStack()

    @property
    def bootstrap_servers(self) -> str:
        return f"{_HOST}:{self.port}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self, wait: bool = True) -> None:
        """With `wait`, returns once the broker answers. One of several can do that only when most have started."""
        if "," in str(self._folder):
            raise HeadraceError(f"Kafka cannot keep its data in a path with a comma: {self._folder}")
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise HeadraceError(f"Kafka cannot keep its data in {self._folder}: {error.strerror}") from error
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self._folder / "lock", timeout=0))
            except Timeout:
                raise HeadraceError(f"another broker is running in {self._folder}") from None
            java: list[str | Path] = [find_java(), *_JAVA_OPTIONS, "-cp", os.pathsep.join(map(str, classpath()))]
            self.port = free_port(self.port)
            properties = self._folder / "server.properties"
            properties.write_text(self._properties(), encoding="ascii")
            if not (self._folder / "topics" / "meta.properties").exists():
                _format(java, properties, self._cluster_id)
            self.child = Child([*java, "kafka.Kafka", properties], self._folder / "kafka.log", _environment())
            stack.callback(self.child.stop)
            if wait:
                self.await_answer()
            self._running = stack.pop_all()

    def stop(self) -> None:
        self._running.close()

    def _properties(self) -> str:
        while (controller := free_port()) == self.port:
            pass
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{_HOST}:{controller}",
            "listeners": f"PLAINTEXT://{self.bootstrap_servers},CONTROLLER://{_HOST}:{controller}",
            "controller.listener.names": "CONTROLLER",
            "log.dirs": _escape(str(self._folder / "topics")),
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "share.coordinator.state.topic.replication.factor": 1,
            "share.coordinator.state.topic.min.isr": 1,
            # The kernel sizes these. Kafka's 100 kB would wake each side several times for one message.
            "socket.send.buffer.bytes": -1,
            "socket.receive.buffer.bytes": -1,
            "group.initial.rebalance.delay.ms": 0,
            "log.cleaner.dedupe.buffer.size": 16 * 2**20,
            # No replica covers a power cut here, so the page cache is written out every second.
            "log.flush.interval.ms": 1000,
            "log.flush.scheduler.interval.ms": 1000,
            # A node that was killed can rejoin its own quorum only once its old session has expired.
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 4000,
        }
        return "".join(f"{key}={value}\n" for key, value in {**settings, **self._overrides}.items())

    def await_answer(self) -> None:
        admin = Cluster(self.bootstrap_servers).admin({"reconnect.backoff.max.ms": 100})
        deadline = time.monotonic() + _START_SECONDS
        while self.child.running and time.monotonic() < deadline:
            with suppress(KafkaException):
                if admin.list_topics(timeout=0.5).brokers:
                    return
        raise HeadraceError(f"Kafka did not start. {self.child.log} ends with:\n{self.child.last_lines()}")


def _format(java: list[str | Path], properties: Path, cluster_id: str) -> None:
    command = [*java, "kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}", "-c", properties]
    result = subprocess.run(command, capture_output=True, text=True, timeout=_START_SECONDS, env=_environment())
    if result.returncode:
        raise HeadraceError(f"cannot set up Kafka's folder:\n{result.stdout}{result.stderr}")


def _environment() -> dict[str, str]:
    """On Linux, Java encodes file names by the locale, and in the C locale it can open only ASCII ones."""
    utf8 = sys.platform == "linux" and sys.getfilesystemencoding() == "utf-8"
    return os.environ | ({"LC_ALL": "C.UTF-8"} if utf8 else {})


def _escape(text: str) -> str:
    """Java reads properties as Latin-1 with backslash escapes."""
    units = text.encode("utf-16-be").hex()
    return "".join(f"\\u{units[start : start + 4]}" for start in range(0, len(units), 4))
