"""Rebuilds a version's weights from the nearest earlier checkpoint, the transitions topic and the journal."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from confluent_kafka import Message

from headrace_infra.kafka import Cluster
from headrace_infra.provision import describe_topic, partition_bounds
from headrace_infra.reading import OffsetGoneError, PartitionReader, offset_of
from headrace_learner import plugins
from headrace_learner.checkpoints import contents
from headrace_learner.replay.blocks import Cursor
from headrace_learner.replay.intake import Intake
from headrace_learner.replay.seen import Seen
from headrace_learner.replay.store import ReplayStore
from headrace_learner.settings import Recipe, Settings
from headrace_learner.training import devices
from headrace_learner.training.lineage import Lineage
from headrace_learner.training.trainer import Trainer
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import JournalRound, OffsetRange

_BATCH_MESSAGES = 64
_MARKERS = 100


def rebuild(cluster: Cluster, settings: Settings, folder: Path, line: Lineage, scratch: Path) -> Trainer:
    """Bit for bit, given the same kind of device and the same torch.

    `folder` holds the settings file. Steps pass through a store in `scratch`.
    """
    topic = settings.topics.transitions
    _require_steps(cluster, topic, line)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(dir=scratch)))
        store = stack.enter_context(ReplayStore(scratch / "store", line.stretches[0].branch.spaces))
        source, snapshot, trainer = _Source(cluster, topic, store, stack), None, None
        if line.start:
            location, checkpoint = line.start
            marks, summary = contents.read_marks(location, checkpoint), checkpoint.summary
            store.fill(contents.read_blocks(location, checkpoint), marks, summary.totals)
            snapshot, source.cursor = contents.read_snapshot(location, checkpoint), summary.cursor
        for branch, rounds in line.stretches:
            # Each branch starts as a resume does: from a snapshot, with its own settings.
            snapshot, recipe = trainer.snapshot() if trainer else snapshot, Recipe.model_validate_json(branch.settings)
            plugins.require_trusted(recipe.plugins, settings.plugins, folder)
            device = devices.choose_device(recipe.training.model_copy(update={"device": branch.device.split()[0]}))
            trainer = Trainer(branch.spaces, recipe, device, store.rows, rounds[0].kernel if rounds else None)
            if (now := trainer.progress.reward_function) != branch.reward_function:
                raise HeadraceError(
                    f"branch {branch.branch} shaped rewards with {branch.reward_function}, and the code here is {now}. "
                    "Check out the code that it had."
                )
            if snapshot:
                trainer.restore(snapshot)
            source.intake = Intake(branch.spaces, branch.exclusions)
            for entry in rounds:
                _replay(entry, trainer, source)
    assert trainer is not None
    return trainer


def _require_steps(cluster: Cluster, topic: str, line: Lineage) -> None:
    """Says what retention has removed before any time is spent."""
    held = {entry.partition: entry.offset for entry in line.start[1].summary.totals.offsets} if line.start else {}
    topic_id, bounds = describe_topic(cluster.admin(), topic).id, partition_bounds(cluster, topic)
    since = f"checkpoint {line.start[1].summary.id}, the nearest" if line.start else "the seed, as no checkpoint is"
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


def _replay(entry: JournalRound, trainer: Trainer, source: _Source) -> None:
    for span in entry.admitted:
        for rows in source.rows(span):
            trainer.admit(np.frombuffer(rows, source.store.dtype))
    if trainer.steps != entry.steps:
        raise HeadraceError(
            f"by branch {entry.branch}, round {entry.round}, the journal has {entry.steps} steps "
            f"and the topic gives {trainer.steps}"
        )
    if entry.updates:
        trainer.train(entry.updates)
