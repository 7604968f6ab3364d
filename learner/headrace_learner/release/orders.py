"""Operators' orders. They go straight to agents, so they work with the learner down."""

import getpass
import logging
import os
from collections.abc import Callable
from typing import NamedTuple

from confluent_kafka import KafkaException
from msgspec.structs import replace
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_random

from headrace_infra import policies
from headrace_infra.kafka import TIMEOUT_SECONDS, Cluster, UnavailableError
from headrace_infra.provision import describe_topic, partition_bounds
from headrace_infra.reading import PartitionReader
from headrace_infra.refusals import denial, forbidden
from headrace_learner.release.catalog import Catalog
from headrace_schemas.control import Change, Control, Kind, obeying
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import NO_VERSION, Exclusion, PartitionOffset, Rollout, VersionRef, encode
from headrace_schemas.topics import Topics

logger = logging.getLogger(__name__)

MAX_EXCLUSIONS = 1000
MAX_LABELS, _MAX_LABEL_CHARACTERS, _MAX_REASON_CHARACTERS = 1000, 100, 1000


class _Order(NamedTuple):
    control: Control
    kind: Kind
    version: int
    evidence: Exclusion | None = None


class Orders:
    def __init__(self, cluster: Cluster, topics: Topics, reason: str = "") -> None:
        if len(reason) > _MAX_REASON_CHARACTERS:
            raise HeadraceError(f"--reason: expected at most {_MAX_REASON_CHARACTERS:,} characters")
        self._cluster, self._topics, self._reason = cluster, topics, reason.encode(errors="replace").decode()

    def version_called(self, name: str) -> int:
        """By its number or a label."""
        if name.strip().isdecimal() and len(name) < 19:
            return int(name)
        labels = policies.orders(self._cluster, self._topics).labels
        if name not in labels:
            raise HeadraceError(f"no version is labelled {name[:200]!r}; `headrace policies list` shows the labels")
        return labels[name]

    def promote(self, version: int) -> Change:
        ref, trained = self._loadable(version)
        return self._give(lambda control, _: _Order(_pinned(control, ref, trained), "promoted", version))

    def roll_back(self, version: int, proven: bool = True) -> Change:
        """To version 0 is to the baseline."""
        ref, trained = self._loadable(version) if version else (NO_VERSION, True)
        proven = trained and (proven or not version)
        return self._give(lambda old, _: _Order(_pinned(old, ref, proven, paused=True), "rolled_back", version))

    def forget(self, exclusion: Exclusion, live: VersionRef, proven: bool) -> Change:
        """In one record with the version to go back to, so that no learner can obey one without the other."""

        def order(old: Control, _: Rollout) -> _Order:
            if len(old.exclusions) >= MAX_EXCLUSIONS:
                raise HeadraceError(f"a loop has at most {MAX_EXCLUSIONS:,} exclusions")
            numbered = replace(exclusion, number=old.last_exclusion + 1)
            control = replace(_pinned(old, live, proven), resumed=old.number + 1, last_exclusion=numbered.number)
            return _Order(replace(control, exclusions=(*old.exclusions, numbered)), "forgot", live.version, numbered)

        return self._give(order)

    def reinstate(self, exclusions: tuple[Exclusion, ...]) -> None:
        """For a learner whose control topic was lost. No operator's order is made up, so there is no history."""
        old, last = policies.orders(self._cluster, self._topics), max(one.number for one in exclusions)
        producer = self._cluster.producer()
        producer.produce(
            self._topics.control, encode(replace(old, exclusions=exclusions, last_exclusion=last)), b"control", 0
        )
        if producer.flush(TIMEOUT_SECONDS):
            raise UnavailableError(f"cannot write to {self._topics.control}")

    def lift(self, number: int) -> Change:
        """What it has covered stays out, and later arrivals are let in."""
        topic = self._topics.transitions
        ends = tuple(PartitionOffset(n, end) for n, (_, end) in sorted(partition_bounds(self._cluster, topic).items()))
        topic_id = describe_topic(self._cluster.admin(), topic).id

        def order(old: Control, rollout: Rollout) -> _Order:
            if (standing := exclusion_called(old, number)).lifted:
                raise HeadraceError(f"exclusion {number} is lifted already")
            lifted = replace(standing, lifted=ends, topic_id=topic_id)
            exclusions = tuple(lifted if one == standing else one for one in old.exclusions)
            return _Order(replace(old, exclusions=exclusions), "lifted", rollout.live.version, lifted)

        return self._give(order)

    def unforget(self, number: int) -> Change:
        def order(old: Control, rollout: Rollout) -> _Order:
            undone = exclusion_called(old, number)
            rest = tuple(exclusion for exclusion in old.exclusions if exclusion != undone)
            control = replace(_pinned(old, rollout.live, rollout.proven), exclusions=rest)
            return _Order(control, "unforgot", rollout.live.version, undone)

        return self._give(order)

    def pause(self) -> Change:
        """What is live is pinned too, in case the learner is promoting at this very moment."""
        return self._give(
            lambda old, rollout: _Order(
                _pinned(old, rollout.live, rollout.proven, paused=True), "paused", rollout.live.version
            )
        )

    def resume(self) -> Change:
        def order(old: Control, rollout: Rollout) -> _Order:
            pending = old.paused or old.number > rollout.control
            control = _pinned(old, old.live if pending else None, old.proven, paused=False)
            return _Order(replace(control, resumed=control.number), "resumed", rollout.live.version)

        return self._give(order)

    def label(self, version: int, label: str, remove: bool) -> Change:
        if not (label.isprintable() and 0 < len(label) <= _MAX_LABEL_CHARACTERS) or label.strip().isdecimal():
            raise HeadraceError(f"label: expected 1 to {_MAX_LABEL_CHARACTERS} printable characters, and no number")
        self._loadable(version)
        self._reason = f"{label}: {self._reason}" if self._reason else label

        def order(old: Control, _: Rollout) -> _Order:
            labels = {name: number for name, number in old.labels.items() if name != label}
            if remove and old.labels.get(label) != version:
                raise HeadraceError(f"version {version} is not labelled {label!r}")
            if not remove and len(labels) >= MAX_LABELS:
                raise HeadraceError(f"a loop has at most {MAX_LABELS:,} labels; remove some")
            labels |= {} if remove else {label: version}
            return _Order(replace(old, labels=labels), "unlabelled" if remove else "labelled", version)

        return self._give(order)

    def live_before(self, micros: int | None) -> tuple[int, bool]:
        """The newest version that was live by then and is still kept, and whether it was proven.

        With no time, the one before the live one, passing over any that was rolled back from.
        """
        catalog = Catalog(self._cluster, self._topics)

        def fits(change: Change, rolled_back: bool) -> bool:
            if micros is not None:
                return change.created_at <= micros
            return not rolled_back and change.live != catalog.rollout.live.version

        if found := catalog.last_clean(fits):
            return found[0].version, found[1]
        when = "before the live one" if micros is None else "by then"
        raise HeadraceError(f"no version that is kept and clean was live {when}; name one, or use --baseline")

    def _loadable(self, version: int) -> tuple[VersionRef, bool]:
        """Also says whether it is trained."""
        with PartitionReader(self._cluster, self._topics.policies) as reader:
            ref = policies.find(reader, policies.keeping(self._cluster, self._topics), version)
            manifest = policies.fetch(reader, ref).manifest
        if poison := manifest.trained_on(policies.orders(self._cluster, self._topics).exclusions):
            logger.warning("version %d has trained on steps that exclusion %d covers", version, poison[0])
        return ref, bool(manifest.updates)

    def _give(self, decide: Callable[[Control, Rollout], _Order]) -> Change:
        """Two commands at once share a transactional id, so one is fenced, and starts again from the other's order."""
        rollout = policies.required_rollout(self._cluster, self._topics)
        patiently = Retrying(
            retry=retry_if_exception(lambda error: isinstance(error, KafkaException) and not forbidden(error.args[0])),
            stop=stop_after_attempt(8),
            wait=wait_random(0, 1),
            reraise=True,
        )
        try:
            return patiently(self._commit, decide, rollout)
        except KafkaException as error:
            if forbidden(error.args[0]):
                raise denial(error.args[0], "give orders") from error
            raise HeadraceError(f"Kafka has not taken the order: {error.args[0].str()}") from error

    def _commit(self, decide: Callable[[Control, Rollout], _Order], rollout: Rollout) -> Change:
        producer = self._cluster.producer({"transactional.id": f"{self._topics.name}.operator"})
        producer.init_transactions(TIMEOUT_SECONDS)
        old = policies.orders(self._cluster, self._topics)
        # If the topic was lost, numbers go on from the last that the learner took in.
        old = replace(old, number=max(old.number, rollout.control))
        control, kind, version, evidence = decide(old, obeying(rollout, old))
        by = f"{getpass.getuser()}@{os.uname().nodename}"
        change = Change.of(kind, version, obeying(rollout, control), by, self._reason, evidence)
        producer.begin_transaction()
        producer.produce(self._topics.control, encode(control), b"control", 0)
        producer.produce(self._topics.history, encode(change), partition=0)
        producer.commit_transaction(TIMEOUT_SECONDS)
        return change


def _pinned(old: Control, live: VersionRef | None, proven: bool, paused: bool | None = None) -> Control:
    return replace(
        old, number=old.number + 1, live=live, proven=proven, paused=old.paused if paused is None else paused
    )


def exclusion_called(control: Control, number: int) -> Exclusion:
    if found := [exclusion for exclusion in control.exclusions if exclusion.number == number]:
        return found[0]
    raise HeadraceError(f"there is no exclusion {number}; `headrace forget --list` shows them")
