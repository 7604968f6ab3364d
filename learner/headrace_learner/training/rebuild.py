"""Rebuilds a version's weights from the nearest earlier checkpoint, the transitions topic and the journal."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
from confluent_kafka import Message

from headrace_infra.kafka import Cluster
from headrace_infra.provision import describe_topic, partition_bounds
from headrace_infra.reading import OffsetGoneError, PartitionReader, offset_of
from headrace_learner import plugins
from headrace_learner.algorithms.kernels import COMPILED
from headrace_learner.checkpoints import parts
from headrace_learner.compiling.compiler import Compiler
from headrace_learner.ranks.group import Group
from headrace_learner.ranks.threads import in_turns
from headrace_learner.replay.blocks import Cursor
from headrace_learner.replay.intake import Intake
from headrace_learner.replay.seen import Seen
from headrace_learner.replay.store import ReplayStore
from headrace_learner.settings import Recipe, Settings
from headrace_learner.training import devices
from headrace_learner.training.lineage import Lineage
from headrace_learner.training.snapshot import Progress
from headrace_learner.training.trainer import Trainer
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import JournalRound, OffsetRange

_BATCH_MESSAGES = 64
_MARKERS = 100


def rebuild(cluster: Cluster, settings: Settings, folder: Path, line: Lineage, scratch: Path) -> Trainer:
    """Bit for bit, given the same kind of device and the same torch.

    `folder` holds the settings file. Steps pass through a store in `scratch`.
    """
    _require_steps(cluster, settings.topics.transitions, line)
    with TemporaryDirectory(dir=scratch) as stores:
        work = partial(_rebuild_rank, cluster, settings, folder, line, Path(stores))
        return in_turns(line.stretches[0].branch.ranks, work)


def _rebuild_rank(
    cluster: Cluster, settings: Settings, folder: Path, line: Lineage, stores: Path, group: Group
) -> Trainer:
    seat = group.seat
    with ExitStack() as stack:
        store = stack.enter_context(ReplayStore(stores / seat.named("store"), line.stretches[0].branch.spaces))
        source, snapshot, trainer = _Source(cluster, settings.topics.transitions, store, stack), None, None
        if line.start:
            own = [part for part in line.start if part.summary.seat == seat]
            summary, snapshot = parts.fill(store, own or line.start, seat)
            source.cursor = summary.cursor
        for branch, rounds in line.stretches:
            # Each branch starts as a resume does: from a snapshot, with its own settings.
            snapshot, recipe = trainer.snapshot() if trainer else snapshot, Recipe.model_validate_json(branch.settings)
            plugins.require_trusted(recipe.plugins, settings.plugins, folder)
            device = devices.choose_device(recipe.training.model_copy(update={"device": branch.device.split()[0]}))
            trainer = Trainer(branch.spaces, recipe, device, store.rows, group=group)
            if (now := trainer.progress.reward_function) != branch.reward_function:
                raise HeadraceError(
                    f"branch {branch.branch} shaped rewards with {branch.reward_function}, and the code here is {now}. "
                    "Check out the code that it had."
                )
            if snapshot:
                trainer.restore(snapshot)
            source.intake = Intake(branch.spaces, branch.exclusions)
            hear_all(trainer, group)
            for entry in rounds:
                _replay(entry, trainer, source, group)
    assert trainer is not None
    return trainer


def _require_steps(cluster: Cluster, topic: str, line: Lineage) -> None:
    """Says what retention has removed before any time is spent."""
    held = {entry.partition: entry.offset for part in line.start for entry in part.summary.totals.offsets}
    topic_id, bounds = describe_topic(cluster.admin(), topic).id, partition_bounds(cluster, topic)
    since = f"checkpoint {line.start[0].summary.id}, the nearest" if line.start else "the seed, as no checkpoint is"
    for branch, rounds in line.stretches:
        for span in (span for entry in rounds for span in entry.admitted if span.end > held.get(span.partition, 0)):
            if branch.topic_id != topic_id:
                raise HeadraceError(f"{topic} was deleted after steps were read that are needed from {since} before")
            if (start := max(span.start, held.get(span.partition, 0))) < (low := bounds[span.partition][0]):
                raise HeadraceError(
                    f"retention has removed offsets {start} to {low - 1} of {topic}[{span.partition}], which are "
                    f"needed from {since} before"
                )


class _Source:
    """Gives the journal's offset ranges as the learner stored them: from the checkpoint, and then from the topic."""

    def __init__(self, cluster: Cluster, topic: str, store: ReplayStore, stack: ExitStack) -> None:
        self._cluster, self._topic, self.store, self._stack = cluster, topic, store, stack
        self.intake, self.cursor = Intake(store.spaces), Cursor()
        self._readers: dict[int, PartitionReader] = {}
        self._streams: dict[int, tuple[int, Iterator[Message]]] = {}

    def rows(self, span: OffsetRange) -> Iterator[bytes]:
        while span.start < span.end and self.cursor != self.store.totals.head:
            [block] = self.store.blocks_after(self.cursor, 1)
            self.cursor, span = block.end, OffsetRange(span.partition, block.source.end, span.end)
            yield bytes(block.rows)
        messages = self._messages(span) if span.start < span.end else iter(())
        while batch := list(islice(messages, _BATCH_MESSAGES)):
            seen = Seen(self.store.mark)
            entry, _ = self.intake.sort(span.partition, batch, seen)
            self.store.append([entry], seen.marks())
            self.cursor = self.store.totals.head
            yield entry.rows

    def _messages(self, span: OffsetRange) -> Iterator[Message]:
        """A partition's ranges follow each other, but for transaction markers, so its reader needs no seek."""
        if span.partition not in self._readers:
            reader = PartitionReader(self._cluster, self._topic, span.partition)
            self._readers[span.partition] = self._stack.enter_context(reader)
        position, stream = self._streams.pop(span.partition, (0, None))
        if stream is None or not 0 <= span.start - position <= _MARKERS:
            stream = self._readers[span.partition].read(span.start)
        for message in stream:
            if offset_of(message) < span.start:
                continue
            yield message
            if offset_of(message) + 1 >= span.end:
                self._streams[span.partition] = span.end, stream
                return
        raise OffsetGoneError(f"{self._topic}[{span.partition}] ends before offset {span.end - 1}")


def hear_all(trainer: Trainer, group: Group) -> None:
    told = group.exchange(msgspec.msgpack.encode(trainer.progress))
    trainer.hear([msgspec.msgpack.decode(one, type=Progress) for one in told])


def _replay(entry: JournalRound, trainer: Trainer, source: _Source, group: Group) -> None:
    for span in entry.admitted:
        for rows in source.rows(span) if group.seat.owns(span.partition) else ():
            trainer.admit(np.frombuffer(rows, source.store.dtype))
    hear_all(trainer, group)
    if (steps := trainer.overall.steps) != entry.steps:
        raise HeadraceError(
            f"by branch {entry.branch}, round {entry.round}, the journal has {entry.steps} steps "
            f"and the topic gives {steps}"
        )
    if entry.kernel == COMPILED != trainer.kernel:
        Compiler(trainer).require()
    if entry.updates:
        trainer.train(entry.updates)
