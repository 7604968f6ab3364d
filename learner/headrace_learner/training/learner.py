"""One run of the learner, on one branch and with one set of settings: a bounded `step`, and a clean `finish`."""

import logging
import time
from contextlib import ExitStack, closing
from importlib.metadata import version
from typing import Self

import torch

from headrace_infra import policies
from headrace_infra.kafka import TIMEOUT_SECONDS, Cluster, UnavailableError
from headrace_infra.provision import create_topics
from headrace_learner.checkpoints.keeper import Keeper
from headrace_learner.checkpoints.location import LocationError
from headrace_learner.checkpoints.manifest import CheckpointId, Summary
from headrace_learner.checkpoints.recovery import recover
from headrace_learner.guard.guard import Guard
from headrace_learner.join.oversight import JoinWatch
from headrace_learner.release.onnx_export import OnnxExporter
from headrace_learner.release.orders import Orders
from headrace_learner.release.published import read_published
from headrace_learner.release.publisher import Publisher
from headrace_learner.release.releases import Releases
from headrace_learner.release.steering import Steering
from headrace_learner.replay.blocks import Cursor
from headrace_learner.replay.ingest import Ingest
from headrace_learner.settings import Settings
from headrace_learner.training import devices
from headrace_learner.training.host import Host
from headrace_learner.training.rounds import Rounds
from headrace_learner.training.statuses import LEAD_ROUNDS, Statuses
from headrace_learner.training.topic_watch import TopicWatch
from headrace_learner.training.trainer import Trainer
from headrace_learner.watch.watch import Watch
from headrace_schemas.records import JournalBranch, Manifest, now_micros

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.05
_FETCH_SECONDS = 0.005
# Under overload, ingest gets this long between rounds. Kafka holds the rest, and the lag shows it.
_INGEST_SECONDS = 0.2


class Learner:
    """The caller holds the loop's lock."""

    def __init__(self, settings: Settings, host: Host) -> None:
        self._settings, self._alerts, self._heartbeat = settings, host.alerts, host.heartbeat
        with ExitStack() as stack:
            self._open(stack, host)
            self._resources = stack.pop_all()

    def _open(self, stack: ExitStack, host: Host) -> None:
        settings, topics, kafka = self._settings, self._settings.topics, self._settings.kafka
        spaces, device = settings.spaces.resolve(), devices.choose_device(settings.training)
        cluster = Cluster(kafka.bootstrap_servers)
        joining = settings.rewards.window_seconds is not None
        facts = create_topics(cluster, topics, kafka.partitions, kafka.retention_days, joining)
        host.tenure.check()
        names = [topics.transitions, topics.rejected, topics.journal, topics.policies, topics.rollout, topics.status]
        names += [topics.control, topics.guard, topics.history, topics.returns, topics.agents]
        # Ingest sees a new transitions topic for itself, and lets the learner checkpoint first.
        self._topic_watch = TopicWatch(cluster, names, topics.transitions)
        self._joins = stack.enter_context(closing(JoinWatch(cluster, topics, self._alerts))) if joining else None
        latest = read_published(cluster, settings, spaces).latest
        control = policies.orders(cluster, topics)
        self.store, resumed, snapshot, past_branch, unreachable, repaired = recover(
            settings, spaces, self._alerts, control.exclusions if control.last_exclusion else None
        )
        stack.enter_context(self.store)
        if (exclusions := self.store.totals.exclusions) and not control.last_exclusion:
            Orders(cluster, topics).reinstate(exclusions)
            self._alerts.event("control", f"{topics.control} was lost, with any pause and labels. Exclusions are kept.")
        repaired |= bool(latest and latest.exclusions != tuple(exclusion.number for exclusion in exclusions))
        if not resumed and latest and latest.updates and (unreachable or not repaired):
            self._start_afresh(latest, unreachable)
        self.trainer = Trainer(spaces, settings.recipe, device, self.store.rows)
        if snapshot:
            self.trainer.restore(snapshot)
            if (old := snapshot.progress.reward_function) != (new := self.trainer.progress.reward_function):
                logger.info("stored steps are relabelled, from %s to %s", old or "raw rewards", new or "raw rewards")
        self._shaping_failures = 0
        self._alerts.forget("shaping")
        exporter = OnnxExporter(self.trainer.assembly, settings.name)
        self._ingest = Ingest(cluster, topics, facts, self.store, self._alerts, self.trainer.phases)
        stack.callback(self._ingest.close)
        self._watch = stack.enter_context(closing(Watch(settings, host, self.store, self._ingest, self.trainer)))

        # All that can refuse these settings is done, so it is time to fence any other learner.
        self._publisher = Publisher(cluster, topics, self._alerts, host.tenure, past_branch)
        stack.callback(self._publisher.close)
        branch, self._device = self._publisher.branch, devices.describe(device)
        self._publisher.journal(
            JournalBranch(
                branch=branch,
                parent=resumed.position if resumed else None,
                spaces=spaces,
                settings=settings.recipe.model_dump_json(),
                topic_id=facts.id,
                device=self._device,
                threads=settings.training.threads,
                torch_version=str(torch.__version__),
                headrace_version=version("headrace"),
                created_at=now_micros(),
                reward_function=self.trainer.progress.reward_function,
                exclusions=exclusions,
            )
        )
        cursor = resumed.cursor if resumed else Cursor()
        self.rounds = Rounds(self.trainer, self.store, cursor, branch, self._publisher.journal)
        # The learner that was fenced may have published since the first look.
        published, past_version = read_published(cluster, settings, spaces), resumed.version if resumed else 0
        self._steering = self._open_steering(stack, cluster)
        self._releases = Releases(
            settings,
            host,
            self.trainer,
            exporter,
            self._publisher,
            self._steering,
            published,
            past_version,
            exclusions,
            self._caught_up,
        )
        self._keeper = Keeper(settings, self.store, self._alerts, resumed)
        stack.callback(self._keeper.close)
        self.statuses = Statuses(
            *(settings, host, self._device, self.store, self._ingest, self.trainer, self.rounds),
            *(self._publisher, self._releases, self._steering, self._keeper, self._watch, self._joins),
        )
        self._checkpoints, self._saved_round = 0, 0
        rolled_back = bool(resumed and resumed.restored_from)
        self._releases.step(self.rounds.position, self.store.totals, True, rolled_back)
        if rolled_back:
            self.checkpoint()  # So that the next start does not publish the rollback again.
        logger.info("learning %r on %s, as branch %d", settings.name, self._device, branch)

    def _open_steering(self, stack: ExitStack, cluster: Cluster) -> Steering:
        guard, doubt = None, self._joins.doubt if self._joins else lambda: None
        self._alerts.forget("guard ")
        if self._settings.rollout.strategy == "guarded":
            guard = Guard(self._settings, self.store, self._watch.returns, self._alerts, doubt)
            stack.callback(guard.close)
        return stack.enter_context(closing(Steering(cluster, self._settings, guard, self.store.totals.exclusions)))

    def _caught_up(self) -> bool:
        """As nearly as a learner whose agents never pause can be."""
        behind = self.rounds.owed > LEAD_ROUNDS * self._settings.training.round_updates
        return not behind and self.trainer.updates > 0 and self._ingest.near_the_end()

    def _start_afresh(self, latest: Manifest, unreachable: list[LocationError]) -> None:
        """A new branch's checkpoints would supersede any that are only out of reach for now."""
        # A disk that is not mounted yet, or a misspelt bucket, looks just like an empty mirror.
        disk_lost = self._settings.checkpoints.mirrors and not self.store.totals.head.blocks
        if unreachable or disk_lost:
            raise UnavailableError(
                f"there is no checkpoint at hand, and {unreachable[0] if unreachable else 'no mirror shows one'}\n"
                "To train afresh from the topic instead of waiting for the mirror, take it out of checkpoints.mirrors."
            )
        self._alerts.event(
            "afresh",
            f"no checkpoint was found, so training starts afresh from the topic. Agents keep version "
            f"{latest.version} until the new weights have had more than its {latest.updates} updates.",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def step(self, hurry: bool = False, ingest: bool = True) -> None:
        """Ingest a while, then run at most one round. With `hurry`, short rounds are not put off."""
        self._publisher.check()
        self._topic_watch.check()
        rounds, before, phases = self.rounds, self.store.totals, self.trainer.phases
        if ingest:
            deadline = time.monotonic() + _INGEST_SECONDS
            wait_seconds = 0.0 if rounds.due(hurry) else _IDLE_SECONDS
            with phases("ingest"):
                while self._ingest.step(wait_seconds) and time.monotonic() < deadline:
                    wait_seconds = _FETCH_SECONDS
        due = rounds.due(hurry)
        with phases("watch"):
            self._look()
            if due or self.store.totals is not before or self._heartbeat.due:
                self._heartbeat.send(self.statuses.now())
        if due:
            rounds.run(self._ingest.spans)
            self._ingest.spans.clear()
            if rounds.span.trace_flags.sampled:
                self._releases.rounds.append(rounds.span)
            self._report_shaping()
        with phases("release"):
            self._releases.step(rounds.position, self.store.totals)
        if self._keeper.due(self.trainer.episodes) and rounds.position.round > self._saved_round:
            with phases("checkpoint"):
                self.checkpoint()

    def _look(self, now: bool = False) -> None:
        self._watch.look(rollout.number if (rollout := self._publisher.rollout) else 0, now)

    def _report_shaping(self) -> None:
        if not (shaper := self.trainer.shaper):
            return
        # Reported as the count doubles, so that a steady trickle does not flood the log.
        if shaper.failures > 2 * self._shaping_failures:
            self._shaping_failures = shaper.failures
            self._alerts.event(
                "shaping",
                f"rewards.function fails on at least {shaper.failures} steps, which are kept but not trained on: "
                f"{shaper.problem}. Mend it and start the learner again, and they are relabelled.",
            )

    def idle(self) -> bool:
        """Whether all that Kafka holds has been stored and trained on, and no validation is under way."""
        if not self.rounds.caught_up or self._ingest.lag() or self._ingest.lag(ask_broker=True):
            return False
        if self._publisher.releasing:
            return False
        self._releases.step(self.rounds.position, self.store.totals, now=True)
        return not (self._publisher.releasing or self._steering.busy)

    def checkpoint(self) -> None:
        """Training pauses only for the copy made here."""
        self._checkpoints, self._saved_round = self._checkpoints + 1, self.rounds.position.round
        snapshot = self.trainer.snapshot()
        summary = Summary(
            id=CheckpointId(self.rounds.position.branch, self._checkpoints),
            created_at=now_micros(),
            position=self.rounds.position,
            spaces=self.trainer.spaces,
            settings=self._settings.recipe.model_dump_json(),
            progress=snapshot.progress,
            cursor=self.rounds.cursor,
            totals=self.store.totals,
            version=self._releases.version,
        )
        self._keeper.take(summary, snapshot, self._publisher.barrier())

    def finish(self) -> None:
        """Publish the last weights, and take a checkpoint."""
        if safe := self._publisher.barrier()(TIMEOUT_SECONDS):
            self._releases.step(self.rounds.position, self.store.totals, now=True)
            safe = self._publisher.barrier()(TIMEOUT_SECONDS)
        if not safe:
            self._publisher.check()
            logger.error("Kafka has not taken the journal, so the next start resumes from an earlier checkpoint")
        elif self.rounds.position.round > self._saved_round:
            self.checkpoint()
        self._keeper.finish(2 * TIMEOUT_SECONDS if safe else 0)
        self._look(now=True)
        self._heartbeat.send(self.statuses.now(last=True))
