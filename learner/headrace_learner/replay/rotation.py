"""Pages of older steps that take turns in memory, when the store is larger than the budget."""

from collections.abc import Callable, Iterable

import numpy as np

from headrace_learner.replay.links import EpisodeLinks
from headrace_learner.replay.table import StepTable
from headrace_schemas.steps import Steps

RowSource = Callable[[range], Iterable[Steps]]

PAGES = 64
_GOLDEN = (5**0.5 - 1) / 2


class Rotation:
    """Owns `PAGES` times `page_steps` slots of the table, from `first_slot` on."""

    def __init__(self, table: StepTable, first_slot: int, page_steps: int, source: RowSource) -> None:
        self._table, self._first_slot, self._page_steps, self._source = table, first_slot, page_steps, source
        self.clear()

    def clear(self) -> None:
        self._starts = np.full(PAGES, -1)
        self._turns = self._drawn = 0

    def turn(self, old: range, draws: int) -> bool:
        """Get ready for some draws from the steps numbered `old`. Returns whether there are any to draw.

        A page leaves once it has been drawn from about once for each step, or when it has been evicted.
        """
        size = self._page_steps
        pages = range(-(-old.start // size), -(-old.stop // size))
        if not pages:
            return False
        due, self._drawn = divmod(self._drawn + draws, size)
        leaving = self._starts < old.start
        leaving[(self._turns + np.arange(min(due, PAGES))) % PAGES] = True
        for place in np.flatnonzero(leaving).tolist():
            # Multiples of the golden ratio visit every page evenly, with neighbours far apart in time.
            self._load(place, pages[int(self._turns * _GOLDEN % 1 * len(pages))] * size)
            self._turns += 1
        return True

    def slots(self, fractions: np.ndarray) -> np.ndarray:
        return np.array(fractions * (PAGES * self._page_steps), np.int64) + self._first_slot

    def state(self) -> np.ndarray:
        return np.append([self._page_steps, self._turns, self._drawn], self._starts)

    def load(self, state: np.ndarray, first_step: int) -> None:
        page_steps, turns, drawn, *starts = state.tolist()
        if page_steps == self._page_steps:
            self._turns, self._drawn = turns, drawn
            for place, start in enumerate(starts):
                if start >= first_step:
                    self._load(place, start)

    def _load(self, place: int, start: int) -> None:
        slot, links = self._first_slot + place * self._page_steps, EpisodeLinks()
        for steps in self._source(range(start, start + self._page_steps)):
            self._table.write(slot, steps, newest=False)
            self._table.link(*links.link(steps, slot))
            slot += len(steps)
        self._starts[place] = start
