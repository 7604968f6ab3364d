"""Steps counted and averaged by who or what was behind them, which is how an odd one out is found."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace_learner.debug.search import Found
from headrace_schemas.steps import ends_episode

Key: TypeAlias = Literal["agent", "sender", "version", "episode", "minute"]


def summarise(found: Iterable[Found], by: Key) -> list[dict[str, Any]]:
    """In order of mean reward, or of version or time."""
    totals: dict[Any, list[float]] = defaultdict(lambda: [0, 0, 0.0, np.inf, -np.inf])
    for one in found:
        steps = one.steps
        rewards, ended, times = np.nan_to_num(steps["reward"]), ends_episode(steps), steps["event_time"]
        for key, rows in _groups(one, by):
            total = totals[key]
            total[:3] = total[0] + len(rows), total[1] + int(ended[rows].sum()), total[2] + float(rewards[rows].sum())
            total[3:] = min(total[3], int(times[rows].min())), max(total[4], int(times[rows].max()))
    table = [
        {by: key, "steps": steps, "episodes": episodes, "mean_reward": earned / steps, "first": first, "last": last}
        for key, (steps, episodes, earned, first, last) in totals.items()
    ]
    return sorted(table, key=lambda row: row[by if by in ("version", "minute") else "mean_reward"])


def _groups(found: Found, by: Key) -> Iterator[tuple[Any, NDArray[np.intp]]]:
    names, places = found.origins
    if by in ("agent", "sender"):
        values: NDArray[Any] = places
    else:
        values = found.steps["event_time"] // 60_000_000 * 60_000_000 if by == "minute" else found.steps[by]
    order = np.argsort(values, kind="stable")
    keys, starts = np.unique(values[order], return_index=True)
    for key, rows in zip(keys.tolist(), np.split(order, starts[1:]), strict=True):
        if by in ("agent", "sender"):
            agent, *senders = names[key].split("\n")
            yield from ((name, rows) for name in ([agent] if by == "agent" else senders or [None]))
        else:
            yield str(key) if by == "episode" else key, rows
