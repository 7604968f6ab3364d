"""Finds steps in the transitions topic."""

import struct
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np
from confluent_kafka import Message
from numpy.typing import NDArray

from headrace_infra import policies
from headrace_infra.kafka import Cluster
from headrace_infra.provision import describe_topic
from headrace_infra.reading import offset_of, place_of
from headrace_infra.scanning import Place, scan, spans_of
from headrace_learner.replay.seen import Seen
from headrace_schemas.errors import MalformedError
from headrace_schemas.framing import holds
from headrace_schemas.readable import readable_columns
from headrace_schemas.records import Selection
from headrace_schemas.selection import excluded, first_arrival, origins_of, selected
from headrace_schemas.steps import Steps
from headrace_schemas.topics import Topics
from headrace_schemas.transitions import Origins, Received, TransitionCodec

_MOST_NEEDLES = 12


class Found(NamedTuple):
    """The selected steps of one message."""

    message: Message
    received: Received
    steps: Steps
    chosen: NDArray[np.bool_]
    """Which of the message's steps they are."""
    forgotten: NDArray[np.bool_]

    @property
    def origins(self) -> Origins:
        names, places = origins_of(self.received, len(self.chosen))
        return Origins(names, places[self.chosen])

    def only(self, kept: NDArray[np.bool_]) -> "Found":
        chosen = self.chosen.copy()
        chosen[self.chosen] = kept
        return self._replace(steps=self.steps[kept], chosen=chosen, forgotten=self.forgotten[kept])


class Search:
    """It covers what the topic holds as it is made. A message that was sent twice is found once."""

    def __init__(self, cluster: Cluster, topics: Topics, selection: Selection, place: Place = Place()) -> None:  # noqa: B008
        self._cluster, self._topic, self.selection = cluster, topics.transitions, selection
        self.spaces = policies.required_rollout(cluster, topics).spaces
        self._codec, self._exclusions = TransitionCodec(self.spaces), policies.orders(cluster, topics).exclusions
        self.spans = spans_of(cluster, self._topic, place, first_arrival(selection))

    def topic_id(self) -> str:
        return describe_topic(self._cluster.admin(), self._topic).id

    def __iter__(self) -> Generator[Found, None, None]:
        seen, needles = Seen(lambda _: None), self._needles()
        with closing(scan(self._cluster, self._topic, self.spans)) as messages:
            for message in messages:
                value, arrived = message.value() or b"", message.timestamp()[1]
                if needles and holds(value, "TransitionBatch") and not _may_hold(value, needles):
                    continue
                with suppress(MalformedError):  # The rejected topic has those.
                    received = self._codec.decode(value)
                    steps = np.frombuffer(received.rows, self._codec.dtype)
                    chosen = selected(self.selection, received, steps, arrived)
                    if chosen.any() and seen.add(received.producer_id, received.sequence):
                        forgotten = excluded(self._exclusions, received, steps, place_of(message), arrived)[chosen]
                        yield Found(message, received, steps[chosen], chosen, forgotten)

    def columns(self, found: Found) -> dict[str, list[Any]]:
        count, (names, places) = len(found.steps), found.origins
        people = [name.split("\n") for name in names]
        return {
            "partition": [found.message.partition()] * count,
            "offset": [offset_of(found.message)] * count,
            "agent": [people[place][0] for place in places.tolist()],
            "senders": [people[place][1:] for place in places.tolist()],
            **readable_columns(found.steps, self.spaces),
            "forgotten": found.forgotten.tolist(),
        }

    def _needles(self) -> list[bytes]:
        """A batch holds ids and names as they are, so most can be passed over without being decoded."""
        selection = self.selection
        needles = [struct.pack("<q", episode) for episode in selection.episodes]
        names = selection.agents or selection.senders
        # A line break in a name is a space by the time that it is compared.
        needles = needles or [name.partition(" ")[0].encode() for name in names]
        return needles if len(needles) <= _MOST_NEEDLES else []


def _may_hold(value: bytes, needles: list[bytes]) -> bool:
    return any(needle in value for needle in needles)
