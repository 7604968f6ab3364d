"""Rebuilds the weights at any place in the journal, from the seed and the transitions topic."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from confluent_kafka import Message

from headrace_infra.kafka import Cluster
from headrace_infra.provision import describe_topic
from headrace_infra.reading import OffsetGoneError, PartitionReader, decode_or_skip, offset_of
from headrace_learner import plugins
from headrace_learner.replay.intake import Intake
from headrace_learner.replay.seen import Seen
from headrace_learner.replay.store import ReplayStore
from headrace_learner.settings import Recipe, Settings
from headrace_learner.training import devices
from headrace_learner.training.trainer import Trainer
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import JournalBranch, JournalRound, OffsetRange, Position
from headrace_schemas.topics import Topics

_BATCH_MESSAGES = 64
_MARKERS = 100


class Stretch(NamedTuple):
    branch: JournalBranch
    rounds: list[JournalRound]


def lineage(cluster: Cluster, topics: Topics, position: Position) -> list[Stretch]:
    """The branches that lead to `position`, oldest first, each cut where the next one left it."""
    branches: dict[int, JournalBranch] = {}
    rounds: dict[int, dict[int, JournalRound]] = defaultdict(dict)
    kinds: tuple[type[JournalBranch | JournalRound], ...] = JournalBranch, JournalRound
    with PartitionReader(cluster, topics.journal) as reader:
        for message in reader.read():
            entry = decode_or_skip(message, *kinds)
            if isinstance(entry, JournalBranch):
                branches[entry.branch] = entry
            elif entry:
                rounds[entry.branch][entry.round] = entry
    stretches: list[Stretch] = []
    place: Position | None = position
    while place:
        try:
            branch = branches.pop(place.branch)
            stretches.append(Stretch(branch, [rounds[place.branch][n + 1] for n in range(place.round)]))
        except KeyError:
            raise HeadraceError(f"{topics.journal} no longer holds all that leads to {place}") from None
        place = branch.parent
    return stretches[::-1]


def rebuild(cluster: Cluster, settings: Settings, folder: Path, position: Position, scratch: Path) -> Trainer:
    """Bit for bit, given the same kind of device and the same torch.

    `folder` holds the settings file. Steps pass through a store in `scratch`.
    """
    topics = settings.topics
    stretches = lineage(cluster, topics, position)
    topic_id = describe_topic(cluster.admin(), topics.transitions).id
    if any(branch.topic_id != topic_id for branch, _ in stretches):
        raise HeadraceError(f"{topics.transitions} was deleted after steps that lead to {position} were read")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(dir=scratch)))
        store = stack.enter_context(ReplayStore(scratch / "store", stretches[0].branch.spaces))
        source = _Source(cluster, topics.transitions, store, stack)
        trainer = None
        for branch, rounds in stretches:
            # Each branch starts as a resume does: from a snapshot, with its own settings.
            snapshot, recipe = trainer and trainer.snapshot(), Recipe.model_validate_json(branch.settings)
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
            for entry in rounds:
                _replay(entry, trainer, source)
    assert trainer is not None
    return trainer


class _Source:
    """Ingests the journal's offset ranges again, exactly as the learner did."""

    def __init__(self, cluster: Cluster, topic: str, store: ReplayStore, stack: ExitStack) -> None:
        self._cluster, self._topic, self.store, self._stack = cluster, topic, store, stack
        self._intake = Intake(store.spaces)
        self._readers: dict[int, PartitionReader] = {}
        self._streams: dict[int, tuple[int, Iterator[Message]]] = {}

    def rows(self, span: OffsetRange) -> Iterator[bytes]:
        messages = self._messages(span)
        while batch := list(islice(messages, _BATCH_MESSAGES)):
            seen = Seen(self.store.mark)
            entry, _ = self._intake.sort(span.partition, batch, seen)
            self.store.append([entry], seen.marks())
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
