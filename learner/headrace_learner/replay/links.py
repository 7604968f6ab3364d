"""Finds each step's predecessor in its episode, however episodes are mixed and split over messages."""

import math
from collections import OrderedDict, deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace_schemas.steps import Steps, ends_episode

# Past this many, the episode that has been quiet longest is closed as truncated.
MAX_OPEN_EPISODES = 1_000_000


class _Tail(NamedTuple):
    """The last step seen of an open episode."""

    row: int
    step_index: int
    episode_return: float


class EpisodeLinks:
    """A step follows the previous step of its episode, if that one has the index before and did not end it.

    The rule looks at nothing but the order of rows. So links come out the same whether rows arrive round
    by round or all at once after a restart.
    """

    def __init__(self) -> None:
        self._tails: OrderedDict[int, _Tail] = OrderedDict()
        self.recent_returns: deque[float] = deque(maxlen=20)

    def link(self, steps: Steps, first_row: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Take the rows numbered from `first_row`; return the rows that gain a successor, and those."""
        order = np.argsort(steps["episode"], kind="stable")
        episode, index, ended = steps["episode"][order], steps["index"][order], ends_episode(steps)[order]
        rows = order + first_row
        same_episode = episode[1:] == episode[:-1]
        follows = same_episode & (index[1:] == index[:-1] + 1) & ~ended[:-1]
        previous = np.append(-1, np.where(follows, rows[:-1], -1))

        # A run is a stretch of linked rows. Its return is unknown (NaN) if its episode's start is missing.
        starts = np.flatnonzero(previous < 0)
        ends = np.append(starts[1:], len(steps)) - 1
        earlier = np.where(index[starts] == 0, 0.0, math.nan)
        opens_episode = np.flatnonzero(np.append(True, ~same_episode)[starts])
        for run, key in zip(opens_episode.tolist(), episode[starts[opens_episode]].tolist(), strict=True):
            tail = self._tails.pop(key, None)
            if tail and tail.step_index + 1 == index[starts[run]]:
                previous[starts[run]], earlier[run] = tail.row, tail.episode_return
        returns = earlier + np.add.reduceat(steps["reward"][order], starts)

        by_arrival = np.argsort(rows[ends])
        ends, returns = ends[by_arrival], returns[by_arrival]
        self.recent_returns.extend(returns[ended[ends] & ~np.isnan(returns)][-20:].tolist())
        is_open = np.append(~same_episode, True)[ends] & ~ended[ends]
        last = ends[is_open]
        tails = map(_Tail, rows[last].tolist(), index[last].tolist(), returns[is_open].tolist())
        self._tails.update(zip(episode[last].tolist(), tails, strict=True))
        return previous[previous >= 0], rows[previous >= 0]

    def expire(self, first_row: int) -> None:
        """Forget abandoned episodes whose last step is older than `first_row`."""
        tails = self._tails
        while len(tails) > MAX_OPEN_EPISODES or (tails and next(iter(tails.values())).row < first_row):
            tails.popitem(last=False)
