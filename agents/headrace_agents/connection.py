"""The threads and Kafka clients behind an agent, and what becomes of them in a fork and at exit."""

import atexit
import ctypes
import hashlib
import multiprocessing.util
import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from random import Random
from typing import NamedTuple

from msgspec import Struct

from headrace_agents.baseline import Baseline
from headrace_agents.checks import InputError, refuse
from headrace_agents.follower import Follower
from headrace_agents.reporter import Reporter
from headrace_agents.sender import Delivery, Sender
from headrace_agents.serving import PolicyCache, Serving
from headrace_agents.spool import Spool
from headrace_infra import telemetry
from headrace_infra.client_settings import check_client, check_servers
from headrace_infra.folders import private_dir
from headrace_infra.kafka import Cluster
from headrace_infra.registry import registry_at
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Spaces
from headrace_schemas.topics import Topics

CLOSE_SECONDS = 10.0


class Options(NamedTuple):
    cluster: Cluster
    topics: Topics
    agent_id: str | None
    state_dir: Path
    spool_bytes: int
    seed: int | None
    policy: bool
    baseline: Baseline | None
    spaces: Spaces | None


def checked_cluster(servers: object, kafka: object, registry: object) -> Cluster:
    """No error quotes a value that may hold a password."""
    if isinstance(servers, Mapping):
        raise InputError("bootstrap_servers: expected text; give librdkafka settings as kafka={...}")
    if not isinstance(servers, str) or not servers:
        raise refuse("bootstrap_servers", "text such as 'host1:9092,host2:9092'", servers)
    kafka, registry = kafka or {}, {"url": registry} if isinstance(registry, str) else registry or {}
    if not isinstance(kafka, Mapping) or not all(isinstance(name, str) for name in kafka):
        raise InputError("kafka: expected a dict of librdkafka settings")
    if not isinstance(registry, Mapping):
        raise InputError("schema_registry: expected a URL, or a dict of settings with a url")
    field = "bootstrap_servers"
    try:
        check_servers(servers)
        field = "kafka"
        check_client(kafka)
        field = "schema_registry"
        return Cluster(servers, dict(kafka), registry_at(registry) if registry else None)
    except ValueError as error:
        raise InputError(f"{field}: {error}") from None


class Parts(Struct, frozen=True):
    """What belongs to one process."""

    follower: Follower | None
    sender: Sender
    exploration: Random

    @property
    def serving(self) -> Serving:
        if self.follower is None:
            raise HeadraceError("this agent was made with policy=False, so it can only report on decisions")
        return self.follower.serving


class Connection:
    """Use `connection.parts or connection.revive()`: `parts` is empty after `close`, and in a forked child."""

    def __init__(self, options: Options, timeout_seconds: float) -> None:
        self.options = options
        self._lock = threading.Lock()
        self._inherited: Serving | None = None
        self.open_episodes: set[int] = set()
        self.closed: Parts | None = None
        self.parts: Parts | None = self._start(timeout_seconds, options.seed)
        _open.add(self)

    def revive(self) -> Parts:
        with self._lock:
            if self.parts is None:
                if self not in _open:
                    raise HeadraceError("the agent is closed")
                # Not the parent's seed: every worker would explore alike.
                self.parts = self._start(0, seed=None)
            return self.parts

    def close(self, timeout_seconds: float) -> Delivery:
        with self._lock:
            _open.discard(self)
            self.closed = parts = self.closed or self.parts
            self.parts = None
        if parts is None:
            return Delivery(0, 0, 0)
        delivery = parts.sender.close(timeout_seconds)
        if parts.follower:
            parts.follower.close()
        return delivery

    def abandon(self) -> None:
        """In a forked child. The parent sends its own steps, and the child's first call starts new parts."""
        self._lock = threading.Lock()
        if self.parts:
            # librdkafka's destructor would wait for threads that the fork did not copy.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.parts))
            self.parts.sender.spool.release()
            self._inherited, self.parts = self.parts.serving if self.parts.follower else None, None

    def _start(self, timeout_seconds: float, seed: int | None) -> Parts:
        cluster, topics, agent_id, state_dir, spool_bytes, _, policy, baseline, spaces = self.options
        # One machine may serve loops of the same name in staging and in production.
        folder = state_dir / f"{topics.name}-{hashlib.sha256(cluster.bootstrap_servers.encode()).hexdigest()[:8]}"
        with ExitStack() as undo:
            try:
                spool = Spool(private_dir(folder) / "spool", spool_bytes)
            except OSError as error:
                raise HeadraceError(
                    f"cannot keep a spool in {folder}: {error}. Set state_dir or HEADRACE_STATE_DIR."
                ) from error
            undo.callback(spool.close)
            follower = None
            if policy:
                serving = self._inherited or Serving.at_start(spaces, baseline)
                follower = Follower(cluster, topics, PolicyCache(folder / "policy"), serving, bool(self._inherited))
                undo.callback(follower.close)
                follower.await_policy(timeout_seconds)
            name = agent_id or f"{os.uname().nodename}-{os.getpid()}"
            reporter = Reporter(cluster, topics, name, follower)
            sender = Sender(cluster, topics, lambda: follower.serving if follower else None, reporter, spool)
            undo.pop_all()
        if multiprocessing.parent_process():
            _close_with_worker(os.getpid())
        return Parts(follower, sender, Random(seed))


_open: set[Connection] = set()


def _after_fork() -> None:
    for connection in _open:
        connection.abandon()


def _at_exit() -> None:
    for connection in list(_open):
        connection.close(CLOSE_SECONDS)


@cache
def _close_with_worker(_pid: int) -> None:
    """A forked `multiprocessing` worker ends without running `atexit`."""
    multiprocessing.util.Finalize(None, _at_exit, exitpriority=1)
    multiprocessing.util.Finalize(None, telemetry.finish, exitpriority=0)


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
