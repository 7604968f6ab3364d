"""Which steps of a message a selection covers. Replays and exclusions share it, so a dry run shows just what goes."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from headrace_schemas.plain import episode_number
from headrace_schemas.records import Exclusion, Selection
from headrace_schemas.steps import Steps
from headrace_schemas.transitions import Origins, Received

# How far ahead of the broker's an agent's clock may be. With a bound, a search by time can seek.
_CLOCK_MARGIN_MS = 3_600_000


def first_arrival(selection: Selection) -> int:
    """The log's time, in milliseconds, before which nothing is covered."""
    return 0 if selection.since is None else max(0, selection.since // 1000 - _CLOCK_MARGIN_MS)


def episodes_called(name: str) -> list[int]:
    """The stored id itself; or the id that a producer, an episode of decisions or a lone decision gave."""
    digits = name.strip().removeprefix("-")
    stored = [int(name)] if digits.isdecimal() and len(digits) < 20 and -(2**63) <= int(name) < 2**63 else []
    return [*stored, episode_number(name), episode_number(f"decision/{name}")]


def origins_of(received: Received, count: int) -> Origins:
    """An agent that runs episodes sends their rewards itself."""
    agent = received.agent.replace("\n", " ")
    return received.origins or Origins([f"{agent}\n{agent}"], np.zeros(count, np.int32))


def selected(selection: Selection, received: Received, steps: Steps, arrived: int) -> NDArray[np.bool_]:
    covered = np.full(len(steps), arrived >= first_arrival(selection))
    if selection.agents or selection.senders:
        names, places = origins_of(received, len(steps))
        covered &= np.array([_is_named(selection, *name.split("\n")) for name in names], bool)[places]
    if selection.since is not None:
        covered &= steps["event_time"] >= selection.since
    if selection.until is not None:
        covered &= steps["event_time"] < selection.until
    for field, wanted in (("episode", selection.episodes), ("version", selection.versions)):
        if wanted:
            covered &= np.isin(steps[field], wanted)
    return covered


def excluded(
    exclusions: Iterable[Exclusion], received: Received, steps: Steps, place: tuple[int, int], arrived: int
) -> NDArray[np.bool_]:
    """`place` is the message's partition and offset."""
    covered = np.zeros(len(steps), bool)
    for exclusion in exclusions:
        if exclusion.holds_at(*place):
            covered |= selected(exclusion.selection, received, steps, arrived)
    return covered


def _is_named(selection: Selection, agent: str, *senders: str) -> bool:
    by_sender = not selection.senders or any(sender in selection.senders for sender in senders)
    return by_sender and (not selection.agents or agent in selection.agents)
