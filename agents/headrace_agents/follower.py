"""Follows the rollout and control topics in the background, and swaps in the policies that they name."""

import logging
import math
import threading
import time
from contextlib import suppress

from msgspec.structs import replace

from headrace_agents.policy import Policy
from headrace_agents.serving import Applied, PolicyCache, Serving
from headrace_infra import policies, telemetry
from headrace_infra.kafka import Cluster, UnavailableError
from headrace_infra.reading import Arrival, PartitionReader, Tail
from headrace_infra.refusals import DeniedError
from headrace_schemas.arms import MAX_SHARE
from headrace_schemas.control import Control, obeying
from headrace_schemas.errors import HeadraceError, MalformedError
from headrace_schemas.records import NO_VERSION, Rollout, VersionRef
from headrace_schemas.topics import Topics

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 0.25
_PATIENCE_SECONDS, _BASELINE_PATIENCE_SECONDS = 2.0, 1.0
_WARN_SECONDS = 4.0
_FETCH_SECONDS = 0.25
_REFETCH_SECONDS = 1.0
_MAX_PENDING = 16


def _rank(arrival: Arrival[Rollout]) -> tuple[int, int]:
    return arrival.record.epoch, arrival.record.number


class Follower:
    def __init__(self, cluster: Cluster, topics: Topics, cache: PolicyCache, serving: Serving, ready: bool) -> None:
        """A `serving` that is `ready` is inherited from before a fork."""
        self._cluster, self._topics, self._cache, self.serving = cluster, topics, cache, serving
        self._rollouts = Tail(cluster, topics.rollout, Rollout)
        self._controls = Tail(cluster, topics.control, Control)
        self._versions = PartitionReader(cluster, topics.policies)
        self._topic_id: str | None = None
        self._refetch_at = 0.0
        self._rank = (0, 0)
        self._loaded: dict[VersionRef, Policy] = {}
        self._control: Control | None = None
        self._last: Arrival[Rollout] | None = None
        self._applied: Applied | None = None
        self._pending: list[Arrival[Rollout]] = []
        self._refused = self._denied = False
        self.refusal: str | None = None
        """Why the newest rollout record could not be applied, if it could not."""
        self._problem = f"no answer from Kafka at {cluster.bootstrap_servers}"
        self._swap_lock = threading.Lock()
        self._ready, self._stop = threading.Event(), threading.Event()
        if ready:
            self._ready.set()
        self._thread = threading.Thread(target=self._run, name="headrace-follower", daemon=True)
        self._thread.start()

    def await_policy(self, timeout_seconds: float) -> None:
        """Kafka gets a moment to answer before the cache does, since a cached version may be long replaced."""
        baseline = self.serving.baseline
        patience = min(_BASELINE_PATIENCE_SECONDS if baseline else _PATIENCE_SECONDS, timeout_seconds)
        if not self._ready.wait(patience) and (cached := self._cache.load()):
            with self._swap_lock, suppress(MalformedError):
                if not (self._ready.is_set() or self.serving.rollout):
                    self._swap(cached, None)
                    logger.warning("starting on cached version %d: %s", self.serving.version, self._problem)
        if baseline and not self._ready.is_set():
            logger.warning("starting on the baseline: %s", self._problem)
            self._ready.set()
        deadline, name = time.monotonic() + timeout_seconds - patience, self._topics.name
        warn_at = time.monotonic() + _WARN_SECONDS
        while not self._ready.wait(min(_POLL_SECONDS, deadline - time.monotonic())):
            if self._denied:
                raise DeniedError(f"no policy for {name!r}: {self._problem}")
            if time.monotonic() >= deadline:
                raise UnavailableError(f"no policy for {name!r} after {timeout_seconds:g} s: {self._problem}")
            if time.monotonic() >= warn_at:
                warn_at = math.inf
                logger.warning("still waiting for a policy: %s", self._problem)

    def close(self) -> None:
        self._stop.set()
        self._thread.join(1.0)
        if self._applied:
            self._cache.save(self._applied, now=True)

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                self._step()
            except Exception as error:  # Whatever happens here, the agent goes on with the version it has.
                self._report(error)
                self._stop.wait(_RETRY_SECONDS)
        self._rollouts.close()
        self._controls.close()
        self._versions.close()

    def _report(self, error: Exception) -> None:
        if str(error) != self._problem and self._ready.is_set():
            unexpected = not isinstance(error, HeadraceError)
            logger.error("keeping version %d: %s", self.serving.version, error, exc_info=unexpected)
        self._problem, self._refused = str(error), not isinstance(error, UnavailableError)
        self._denied = isinstance(error, DeniedError)

    def _step(self) -> None:
        arrivals = self._rollouts.poll(_POLL_SECONDS)
        if self._topic_id != self._rollouts.topic_id:
            self._start_over()
        self._pending = sorted(self._pending + arrivals, key=_rank)[-_MAX_PENDING:]
        before, self._control = self._control, self._controls.newest(self._control)
        if ordered := self._control != before:
            self._pending = sorted(self._pending + ([self._last] if self._last else []), key=_rank)
        if arrivals or ordered or time.monotonic() >= self._refetch_at:
            self._apply_best()
            self._refetch_at = time.monotonic() + _REFETCH_SECONDS
        if self._applied:
            # A restart with Kafka away must not bring back what an operator has just taken out.
            self._cache.save(self._applied, now=ordered)
        elif not (self._refused or self._pending):
            self._problem, self._denied = "the learner has not published one yet", False

    def _start_over(self) -> None:
        """Epochs, versions and offsets all count from the start again in a new loop's topics."""
        if self._topic_id is not None:
            stale, self._versions = self._versions, PartitionReader(self._cluster, self._topics.policies)
            stale.close()
        self._topic_id, self._rank, self._last = self._rollouts.topic_id, (0, 0), None
        self._loaded, self._pending = {}, []

    def _apply_best(self) -> None:
        """The highest record is tried first. If it is refused or its version is not there, the next has its turn."""
        unavailable: list[Arrival[Rollout]] = []
        refusal = None
        while self._pending and _rank(self._pending[-1]) >= self._rank and not self._stop.is_set():
            arrival = self._pending.pop()
            try:
                self._apply(arrival)
                self.refusal = refusal
                break
            except Exception as error:
                self.refusal = refusal = refusal or str(error)[:500]
                self._report(error)
                if isinstance(error, UnavailableError):
                    unavailable.append(arrival)
        self._pending = unavailable

    def _apply(self, arrival: Arrival[Rollout]) -> None:
        rollout = obeying(arrival.record, self._control)
        attributes = {"headrace.version": rollout.live.version, "headrace.rollout": rollout.number}
        links = [telemetry.context_of(arrival.message)]
        with telemetry.kafka_span("apply", "process", self._topics.rollout, attributes, links):
            _require_sound(rollout)
            if self.serving.baseline and not (self.serving.rollout or self.serving.policy):
                with self._swap_lock:  # The baseline serves, and its steps can be sent, whatever comes of the model.
                    self.serving = self.serving.following(rollout, None, None)
            self._loaded = {ref: kept for ref, kept in self._loaded.items() if ref in (rollout.live, rollout.candidate)}
            live = self._load(rollout.live)
            if not (live or self.serving.baseline) and self.serving.policy:
                self.serving = replace(self.serving, canary=None)
                raise HeadraceError("the loop was rolled back to its baseline, and this agent has none")
            with self._swap_lock:
                self._swap(Applied(rollout, live), self._loaded.get(rollout.candidate or NO_VERSION))
            # Only a record that could be applied raises the rank, so a bad one cannot shut out later ones.
            self._rank, self._last = _rank(arrival), arrival
            # The live version does not wait for the candidate, and stays if that is refused.
            if rollout.candidate and rollout.candidate not in self._loaded:
                candidate = self._load(rollout.candidate)
                with self._swap_lock:
                    self._swap(Applied(rollout, live), candidate)

    def _load(self, ref: VersionRef) -> Policy | None:
        if ref.version and ref not in self._loaded:
            self._loaded[ref] = Policy(policies.fetch(self._versions, ref, _FETCH_SECONDS))
        return self._loaded.get(ref)

    def _swap(self, applied: Applied, candidate: Policy | None) -> None:
        self.serving, self._applied = self.serving.following(*applied, candidate), applied
        self._ready.set()


def _require_sound(rollout: Rollout) -> None:
    for name, most in {"exploration": 1, "decision_exploration": 1, "candidate_share": MAX_SHARE}.items():
        if not 0 <= (getattr(rollout, name) or 0) <= most:
            raise MalformedError(f"rollout {rollout.number} has {name} {getattr(rollout, name)}")
    if min(rollout.segment_steps, rollout.segment_micros) < 1:
        raise MalformedError(f"rollout {rollout.number} has segments of no length")
