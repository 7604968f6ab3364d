"""One run of the learner, on one branch and with one set of settings: a bounded `step`, and a clean `finish`."""

import logging
from contextlib import ExitStack, closing
from importlib.metadata import version
from typing import Self

import torch

from headrace_infra import policies
from headrace_infra.kafka import TIMEOUT_SECONDS, Cluster, UnavailableError
from headrace_infra.provision import create_topics
from headrace_learner.checkpoints.manifest import CheckpointId
from headrace_learner.compiling.compiler import Compiler
from headrace_learner.guard.guard import Guard
from headrace_learner.join.oversight import JoinWatch
from headrace_learner.ranks.calls import Calls
from headrace_learner.ranks.share import Opened
from headrace_learner.ranks.team import Team
from headrace_learner.release.onnx_export import OnnxExporter
from headrace_learner.release.orders import Orders
from headrace_learner.release.published import read_published
from headrace_learner.release.publisher import Publisher
from headrace_learner.release.releases import Releases
from headrace_learner.release.steering import Steering
from headrace_learner.settings import Settings
from headrace_learner.training import devices
from headrace_learner.training.host import Host
from headrace_learner.training.rounds import Rounds
from headrace_learner.training.statuses import LEAD_ROUNDS, Statuses
from headrace_learner.training.topic_watch import TopicWatch
from headrace_learner.watch.watch import Watch
from headrace_schemas.records import JournalBranch, Manifest, now_micros

logger = logging.getLogger(__name__)


class Learner:
    """Runs in rank 0. The caller holds the loop's lock."""

    def __init__(self, settings: Settings, host: Host, calls: Calls) -> None:
        self._settings, self._alerts, self._heartbeat = settings, host.alerts, host.heartbeat
        with ExitStack() as stack:
            self.team = stack.enter_context(closing(Team(calls, settings, host.alerts)))
            self._open(stack, host)
            self._resources = stack.pop_all()

    def _open(self, stack: ExitStack, host: Host) -> None:
        settings, topics, kafka = self._settings, self._settings.topics, self._settings.kafka
        team, spaces = self.team, self.team.spaces
        cluster = kafka.cluster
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
        opened = team.open(control.exclusions if control.last_exclusion else None)
        resumed, exclusions = opened.resumed, opened.totals.exclusions
        if exclusions and not control.last_exclusion:
            Orders(cluster, topics).reinstate(exclusions)
            self._alerts.event("control", f"{topics.control} was lost, with any pause and labels. Exclusions are kept.")
        repaired = opened.repaired or (latest and not latest.is_under(exclusions))
        if not resumed and latest and latest.updates and (opened.unreachable or not repaired):
            self._start_afresh(latest, opened)
        team.prepare(facts)
        self.trainer = team.share.trainer
        exporter = OnnxExporter(self.trainer.assembly, settings.name)
        self._watch = stack.enter_context(closing(Watch(settings, host, team)))

        # All that can refuse these settings is done, so it is time to fence any other learner.
        self._publisher = Publisher(cluster, topics, self._alerts, host.tenure, opened.past_branch)
        stack.callback(self._publisher.close)
        team.share.journal_barrier = self._publisher.barrier
        branch, device = self._publisher.branch, devices.describe(self.trainer.device)
        self._publisher.journal(
            JournalBranch(
                branch=branch,
                parent=resumed.position if resumed else None,
                spaces=spaces,
                settings=settings.recipe.model_dump_json(),
                topic_id=facts.id,
                device=device,
                threads=settings.training.threads,
                torch_version=str(torch.__version__),
                headrace_version=version("headrace"),
                created_at=now_micros(),
                reward_function=self.trainer.progress.reward_function,
                exclusions=exclusions,
                ranks=team.ranks,
            )
        )
        self.rounds = Rounds(team, branch, self._publisher.journal)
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
        self.statuses = Statuses(
            *(settings, host, device + f" × {team.ranks}" * (team.ranks > 1), team, self.rounds),
            *(self._publisher, self._releases, self._steering, self._watch, self._joins),
        )
        self._compiler = stack.enter_context(closing(Compiler(self.trainer)))
        self._checkpoints, self._saved_round = 0, 0
        rolled_back = bool(resumed and resumed.restored_from)
        self._releases.step(self.rounds.position, team.totals, True, rolled_back)
        if rolled_back or (resumed and resumed.seat.ranks != team.ranks):
            self.checkpoint()  # So that the next start neither publishes the rollback nor deals the steps again.
        logger.info("learning %r on %s, as branch %d", settings.name, self.statuses.device, branch)

    def _open_steering(self, stack: ExitStack, cluster: Cluster) -> Steering:
        guard, doubt = None, self._joins.doubt if self._joins else lambda: None
        self._alerts.forget("guard ")
        if self._settings.rollout.strategy == "guarded":
            guard = Guard(self._settings, self.team, self._watch.returns, self._alerts, doubt)
            stack.callback(guard.close)
        return stack.enter_context(closing(Steering(cluster, self._settings, guard, self.team.totals.exclusions)))

    def _caught_up(self) -> bool:
        """As nearly as a learner whose agents never pause can be."""
        behind = self.rounds.owed > LEAD_ROUNDS * self._settings.training.round_updates
        return not behind and self.trainer.updates > 0 and self.team.reach.near_the_end

    def _start_afresh(self, latest: Manifest, opened: Opened) -> None:
        """A new branch's checkpoints would supersede any that are only out of reach for now."""
        # A disk that is not mounted yet, or a misspelt bucket, looks just like an empty mirror.
        disk_lost = self._settings.checkpoints.mirrors and not opened.totals.head.blocks
        unreachable = opened.unreachable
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
        team, rounds, before, phases = self.team, self.rounds, self.team.totals, self.trainer.phases
        if ingest:
            team.ingest(wait=not rounds.due(hurry))
        else:
            team.look()
        due = rounds.due(hurry)
        with phases("watch"):
            self._look()
            if due or team.totals != before or self._heartbeat.due:
                self._heartbeat.send(self.statuses.now())
        if due:
            self._compiler.step()
            rounds.run()
            if rounds.span.trace_flags.sampled:
                self._releases.rounds.append(rounds.span)
        with phases("release"):
            self._releases.step(rounds.position, team.totals)
        if team.share.keeper.due(self.trainer.overall.episodes) and rounds.position.round > self._saved_round:
            with phases("checkpoint"):
                self.checkpoint()

    def _look(self, now: bool = False) -> None:
        self._watch.look(rollout.number if (rollout := self._publisher.rollout) else 0, now)

    def idle(self) -> bool:
        """Whether all that Kafka holds has been stored and trained on, and no validation is under way."""
        if not self.rounds.caught_up or self.team.reach.lag:
            return False
        self.team.look(ask_broker=True)
        if self.team.reach.lag or self._publisher.releasing:
            return False
        self._releases.step(self.rounds.position, self.team.totals, now=True)
        return not (self._publisher.releasing or self._steering.busy)

    def checkpoint(self) -> None:
        position = self.rounds.position
        self._checkpoints, self._saved_round = self._checkpoints + 1, position.round
        self.team.checkpoint(CheckpointId(position.branch, self._checkpoints), position, self._releases.version)

    def finish(self) -> None:
        """Publish the last weights, and take a checkpoint."""
        if safe := self._publisher.barrier()(TIMEOUT_SECONDS):
            self._releases.step(self.rounds.position, self.team.totals, now=True)
            safe = self._publisher.barrier()(TIMEOUT_SECONDS)
        if not safe:
            self._publisher.check()
            logger.error("Kafka has not taken the journal, so the next start resumes from an earlier checkpoint")
        elif self.rounds.position.round > self._saved_round:
            self.checkpoint()
        self.team.finish(2 * TIMEOUT_SECONDS if safe else 0)
        self._look(now=True)
        self._heartbeat.send(self.statuses.now(last=True))
