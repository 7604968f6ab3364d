"""Sorts messages into steps to store, duplicates, exclusions and rejections. Ingest and rebuilds share it."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
from confluent_kafka import Message

from headrace_infra.reading import offset_of, place_of
from headrace_learner.replay.blocks import Entry
from headrace_learner.replay.seen import Seen
from headrace_schemas.errors import MalformedError
from headrace_schemas.records import Exclusion, OffsetRange, Rejection
from headrace_schemas.selection import excluded
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import OBSERVATIONS, Steps, ends_episode, find_faults
from headrace_schemas.transitions import Received, TransitionCodec

_PAYLOAD_BYTES = 64 * 1024


class Intake:
    def __init__(self, spaces: Spaces, exclusions: tuple[Exclusion, ...] = ()) -> None:
        self._spaces, self._exclusions = spaces, exclusions
        self._codec = TransitionCodec(spaces)

    def sort(self, partition: int, messages: list[Message], seen: Seen) -> tuple[Entry, list[Rejection]]:
        """`messages` are consecutive in `partition`. A bad step costs only itself, not its message."""
        fresh: list[tuple[Message, Received]] = []
        rejections = []
        for message in messages:
            try:
                received = self._codec.decode(message.value())
            except MalformedError as error:
                rejections.append(_rejection(message, str(error), None, ()))
                continue
            if seen.add(received.producer_id, received.sequence):
                fresh.append((message, received))
        duplicates = len(messages) - len(fresh) - len(rejections)

        rows = b"".join([received.rows for _, received in fresh])
        steps = np.frombuffer(rows, self._codec.dtype)
        good = np.ones(len(steps), bool)
        if self._exclusions and fresh:
            good = ~np.concatenate([self._excluded(*pair) for pair in fresh])
        left_out = len(steps) - int(good.sum())
        rewarded, earned = good.copy(), None
        rejections += self._check(steps, fresh, good, rewarded)
        if not good.all():
            earned = steps[rewarded].tobytes()
            steps = steps[good]
            rows = steps.tobytes()
        source = OffsetRange(partition, offset_of(messages[0]), offset_of(messages[-1]) + 1)
        rejected = sum(len(rejection.steps) or 1 for rejection in rejections)
        episodes = int(ends_episode(steps).sum())
        counts = episodes, rejected, duplicates, left_out
        return Entry(source, messages[-1].timestamp()[1], rows, *counts, earned), rejections

    def _excluded(self, message: Message, received: Received) -> np.ndarray:
        steps = np.frombuffer(received.rows, self._codec.dtype)
        return excluded(self._exclusions, received, steps, place_of(message), message.timestamp()[1])

    def _check(
        self, steps: Steps, fresh: list[tuple[Message, Received]], good: np.ndarray, rewarded: np.ndarray
    ) -> Iterator[Rejection]:
        """Clears `good` for each bad step, which is reported under the first rule that it breaks."""
        for field, expected, rows, values in find_faults(steps, self._spaces):
            rewarded[rows] &= field.startswith(OBSERVATIONS)
            rows = rows[good[rows]]
            good[rows] = False
            starts = np.cumsum([0] + [len(received.rows) // steps.itemsize for _, received in fresh])
            owners = np.searchsorted(starts, rows, side="right") - 1
            for owner, group in groupby(zip(owners.tolist(), rows.tolist(), strict=True), lambda pair: pair[0]):
                bad = [row for _, row in group]
                got = np.array2string(np.asarray(values[bad[0]]), threshold=16, max_line_width=1000)
                message, received = fresh[owner]
                numbers = tuple(row - int(starts[owner]) for row in bad)
                yield _rejection(message, f"{field}: expected {expected}, got {got}", received.agent, numbers)


def _rejection(message: Message, reason: str, agent: str | None, steps: tuple[int, ...]) -> Rejection:
    payload = (message.value() or b"")[:_PAYLOAD_BYTES]
    return Rejection(message.partition() or 0, offset_of(message), reason, agent and agent[:200], steps, payload)
