"""Follows the rollout topic in the background, and swaps in the policy that it names."""

import logging
import threading
import time

from headrace_agents.policy import Policy
from headrace_agents.serving import PolicyCache, Serving
from headrace_infra import policies, telemetry
from headrace_infra.kafka import Cluster, UnavailableError
from headrace_infra.reading import Arrival, PartitionReader, Tail
from headrace_schemas.errors import HeadraceError, MalformedError
from headrace_schemas.records import Rollout, VersionRef
from headrace_schemas.topics import Topics

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 0.25
_PATIENCE_SECONDS = 2.0
_FETCH_SECONDS = 0.25
_REFETCH_SECONDS = 1.0
_MAX_PENDING = 16


def _rank(arrival: Arrival[Rollout]) -> tuple[int, int]:
    return arrival.record.epoch, arrival.record.number


class Follower:
    serving: Serving

    def __init__(self, cluster: Cluster, topics: Topics, cache: PolicyCache, serving: Serving | None = None) -> None:
        self._cluster, self._topics, self._cache = cluster, topics, cache
        self._rollouts = Tail(cluster, topics.rollout, Rollout)
        self._versions = PartitionReader(cluster, topics.policies)
        self._topic_id: str | None = None
        self._refetch_at = 0.0
        self._rank = (0, 0)
        self._live: VersionRef | None = None
        self._pending: list[Arrival[Rollout]] = []
        self._refused = False
        self._problem = f"no answer from Kafka at {cluster.bootstrap_servers}"
        self._swap_lock = threading.Lock()
        self._ready, self._stop = threading.Event(), threading.Event()
        if serving:
            self._swap(serving)
        self._thread = threading.Thread(target=self._run, name="headrace-follower", daemon=True)
        self._thread.start()

    def await_policy(self, timeout_seconds: float) -> None:
        """Kafka gets a moment to answer before the cache does, since a cached version may be long replaced."""
        patience = min(_PATIENCE_SECONDS, timeout_seconds)
        if not self._ready.wait(patience) and (cached := self._cache.load()):
            with self._swap_lock:
                if not self._ready.is_set():
                    logger.warning("starting on cached version %d: %s", cached.policy.version, self._problem)
                    self._swap(cached)
        if not self._ready.wait(timeout_seconds - patience):
            raise UnavailableError(f"no policy for {self._topics.name!r} after {timeout_seconds:g} s: {self._problem}")

    def close(self) -> None:
        self._stop.set()
        self._thread.join(1.0)
        if self._ready.is_set():
            self._cache.save(self.serving, now=True)

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                self._step()
            except Exception as error:  # Whatever happens here, the agent goes on with the version it has.
                self._report(error)
                self._stop.wait(_RETRY_SECONDS)
        self._rollouts.close()
        self._versions.close()

    def _report(self, error: Exception) -> None:
        if str(error) != self._problem and self._ready.is_set():
            unexpected = not isinstance(error, HeadraceError)
            logger.error("keeping version %d: %s", self.serving.policy.version, error, exc_info=unexpected)
        self._problem, self._refused = str(error), not isinstance(error, UnavailableError)

    def _step(self) -> None:
        arrivals = self._rollouts.poll(_POLL_SECONDS)
        if self._topic_id != self._rollouts.topic_id:
            self._start_over()
        self._pending = sorted(self._pending + arrivals, key=_rank)[-_MAX_PENDING:]
        if arrivals or time.monotonic() >= self._refetch_at:
            self._apply_best()
            self._refetch_at = time.monotonic() + _REFETCH_SECONDS
        if self._ready.is_set():
            self._cache.save(self.serving)
        elif not (self._refused or self._pending):
            self._problem = "the learner has not published one yet"

    def _start_over(self) -> None:
        """Epochs, versions and offsets all count from the start again in a new loop's topics."""
        if self._topic_id is not None:
            stale, self._versions = self._versions, PartitionReader(self._cluster, self._topics.policies)
            stale.close()
        self._topic_id, self._rank, self._live, self._pending = self._rollouts.topic_id, (0, 0), None, []

    def _apply_best(self) -> None:
        """The highest record is tried first. If it is refused or its version is not there, the next has its turn."""
        unavailable: list[Arrival[Rollout]] = []
        while self._pending and _rank(self._pending[-1]) > self._rank and not self._stop.is_set():
            arrival = self._pending.pop()
            try:
                self._apply(arrival)
            except Exception as error:
                self._report(error)
                if isinstance(error, UnavailableError):
                    unavailable.append(arrival)
        self._pending = unavailable

    def _apply(self, arrival: Arrival[Rollout]) -> None:
        rollout = arrival.record
        attributes = {"headrace.version": rollout.live.version, "headrace.rollout": rollout.number}
        links = [telemetry.context_of(arrival.message)]
        with telemetry.kafka_span("apply", "process", self._topics.rollout, attributes, links):
            if not 0 <= rollout.exploration <= 1:
                raise MalformedError(f"rollout {rollout.number} has exploration {rollout.exploration}")
            if rollout.live == self._live:
                policy = self.serving.policy
            else:
                policy = Policy(policies.fetch(self._versions, rollout.live, _FETCH_SECONDS))
            with self._swap_lock:
                if self._ready.is_set() and policy.spaces != self.serving.policy.spaces:
                    raise MalformedError(f"version {policy.version} is for other spaces ({policy.spaces})")
                self._swap(Serving(policy, rollout.number, rollout.exploration))
        # Only a record that could be applied raises the rank, so a bad one cannot shut out later ones.
        self._rank, self._live = _rank(arrival), rollout.live

    def _swap(self, serving: Serving) -> None:
        self.serving = serving
        self._ready.set()
