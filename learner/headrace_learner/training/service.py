"""Keeps a learner running: starts it again from its checkpoint after a fault or a change of settings."""

import gc
import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from confluent_kafka import KafkaException

from headrace_infra.kafka import UnavailableError
from headrace_infra.refusals import worded
from headrace_learner.alerts import Alerts
from headrace_learner.checkpoints.catalog import lock_loop
from headrace_learner.join.oversight import OwnJoiner
from headrace_learner.ranks.calls import Calls
from headrace_learner.ranks.group import RankLostError, joined, on_one_machine, under_torchrun
from headrace_learner.ranks.share import Share
from headrace_learner.release.steering import RepairError
from headrace_learner.release.tenure import FencedError
from headrace_learner.replay.ingest import TopicReplacedError
from headrace_learner.replay.store import DamagedStoreError, StoreError
from headrace_learner.settings import Settings
from headrace_learner.settings_file import differences, load_settings
from headrace_learner.training.devices import choose_device
from headrace_learner.training.host import Host
from headrace_learner.training.learner import Learner
from headrace_learner.training.settings_watch import SettingsWatch
from headrace_learner.training.trainer import DivergedError
from headrace_learner.watch.metrics import export_metrics
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import Status

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_MAX_DIVERGENCES = 3
_DIVERGENCE_WINDOW_SECONDS = 3600.0


def run_learner(
    path: Path,
    stop: threading.Event,
    until_idle: bool = False,
    max_episodes: int | None = None,
    joiner: Sequence[str] | None = None,
) -> Status | None:
    """Alone, or as one of torchrun's ranks. Only rank 0 gives a status."""
    settings, alerts = load_settings(path).resolved(), Alerts()
    with joined(choose_device(settings.training)) as group:
        if group.seat.ranks > 1 and not (on_one_machine() or settings.checkpoints.mirrors):
            raise HeadraceError("checkpoints.mirrors: ranks on several machines need one that all of them reach")
        calls = Calls(group, Share(path, settings, group, alerts, stop))
        if group.seat.rank:
            calls.follow()
            return None
        try:
            return Service(path, calls, alerts, until_idle, max_episodes, joiner).run(stop)
        except FencedError as error:
            if not under_torchrun():
                raise
            logger.error("%s", error)  # After a failure torchrun would start this learner again, to fence the new one.
            return None
        finally:
            calls.dismiss()


class Service:
    def __init__(
        self,
        path: Path,
        calls: Calls,
        alerts: Alerts,
        until_idle: bool,
        max_episodes: int | None,
        joiner: Sequence[str] | None,
    ) -> None:
        """`joiner` is the command for a joiner of the learner's own, which runs if the loop has a reward window."""
        self._calls, self._alerts, self._until_idle, self._max_episodes = calls, alerts, until_idle, max_episodes
        self._joiner = OwnJoiner(joiner, until_idle, self._alerts)
        self._watch = SettingsWatch(path, self._alerts)
        self._settings = load_settings(path).resolved()
        self._started = False
        # What to go back to, until edited settings have been through a round of updates.
        self._fallback: Settings | None = None
        self._divergences: list[float] = []
        self._host = Host.of(path, self._settings, self._alerts)

    def run(self, stop: threading.Event) -> Status | None:
        """Until `stop` is set or the work is done. What fails at the first start is raised, not retried."""
        lock = lock_loop(self._settings)
        try:
            export_metrics(self._settings, lambda: self._host.heartbeat.last)
            while not (stop.is_set() or self._attempt(stop)):
                gc.collect()  # The last learner's tensors must go before the next one's are made.
        finally:
            self._joiner.close()
            lock.release()
        self._host.heartbeat.send_pause("stopped cleanly", stopped=True)
        return self._host.heartbeat.last

    def _attempt(self, stop: threading.Event) -> bool:
        """Run one learner. Returns whether the work is done."""
        try:
            with Learner(self._in_force(), self._host, self._calls) as learner:
                self._started = True
                self._alerts.clear("restart")
                return self._drive(learner, stop)
        except RepairError:
            logger.warning("what is forgotten has changed, so training goes back to a checkpoint that agrees")
        except DivergedError as error:
            self._diverged(error)
        except DamagedStoreError as error:
            self._alerts.event("store", f"{error}. It is set aside, and filled again from a checkpoint and the topic.")
        except (FencedError, RankLostError):
            raise
        except (StoreError, UnavailableError, KafkaException) as error:
            self._pause(error, stop)
        except (HeadraceError, RuntimeError, MemoryError) as error:  # Torch is out of memory with a RuntimeError.
            if self._fallback:
                self._watch.refuse(str(error))
                self._settings, self._fallback = self._fallback, None
            elif isinstance(error, torch.OutOfMemoryError):
                raise HeadraceError(
                    f"out of GPU memory; lower replay.memory_mb or raise training.gpu_memory_mb: {error}"
                ) from None
            else:
                raise
        return False

    def _drive(self, learner: Learner, stop: threading.Event) -> bool:
        team, done, first = learner.team, False, learner.team.totals
        try:
            while not (done or stop.is_set()):
                self._joiner.keep(self._settings.rewards.window_seconds is not None)
                enough = self._max_episodes is not None and team.totals.episodes >= self._max_episodes
                learner.step(hurry=self._until_idle or enough, ingest=not enough)
                if team.stopping:  # A signal to any rank stops them all.
                    stop.set()
                # A start proves little on a full disk, but a write does.
                if team.totals != first:
                    self._alerts.clear("disk")
                if learner.rounds.loss is not None:
                    self._fallback = None
                done = (enough and learner.rounds.caught_up) or (
                    self._until_idle and not self._joiner.busy and learner.idle()
                )
                if settings := self._watch.changed(self._settings):
                    changes = "; ".join(differences(self._settings, settings).values())
                    logger.info("the settings have changed, so the learner checkpoints and restarts: %s", changes)
                    self._fallback, self._settings, self._divergences = self._fallback or self._settings, settings, []
                    self._alerts.clear("halted")
                    learner.finish()
                    return False
        except TopicReplacedError:
            pass  # The next start reports it, and reads the new topic from its beginning.
        learner.finish()
        return done

    def _pause(self, error: Exception, stop: threading.Event) -> None:
        cause = worded(error)
        if not self._started:
            raise HeadraceError(cause) from error
        disk = isinstance(error, StoreError)
        remedy = " Free some space there; new steps wait in Kafka." if disk else ""
        self._alerts.set("disk" if disk else "restart", f"the learner is starting again: {cause.rstrip('.')}.{remedy}")
        self._host.heartbeat.send_pause("paused by a fault")
        stop.wait(_RETRY_SECONDS)

    def _in_force(self) -> Settings:
        if len(self._divergences) < _MAX_DIVERGENCES:
            return self._settings
        training = self._settings.training.model_copy(update={"replay_ratio": 0.0})
        return self._settings.model_copy(update={"training": training})

    def _diverged(self, error: DivergedError) -> None:
        now = time.monotonic()
        self._divergences = [at for at in self._divergences if now - at < _DIVERGENCE_WINDOW_SECONDS] + [now]
        self._alerts.event("diverged", f"{error}. Training goes back to the last checkpoint, and publishes none of it.")
        if len(self._divergences) >= _MAX_DIVERGENCES:
            remedy = f"training has diverged {_MAX_DIVERGENCES} times; lower algorithm.learning_rate"
            if self._until_idle or self._max_episodes:
                raise HeadraceError(remedy) from error
            self._alerts.set("halted", f"{remedy}. Until the settings change, steps are only stored.")
