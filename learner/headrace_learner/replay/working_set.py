"""The steps that training draws from, within a memory budget."""

import numpy as np
import torch
from torch import Tensor

from headrace_learner.replay.links import EpisodeLinks
from headrace_learner.replay.priorities import ONE, PriorityTree, to_fixed_point
from headrace_learner.replay.rotation import PAGES, Rotation, RowSource
from headrace_learner.replay.table import StepTable
from headrace_learner.settings import ReplaySettings
from headrace_learner.shaping import Shaper
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import Steps, step_dtype

_MAX_PAGE_STEPS = 4096
# This much of the budget, but at most half, is left to the buffers of RocksDB, Kafka and checkpoints.
_BUFFER_MB = 256
# The sum tree, a checkpoint's copy of the priorities, and the last one's, which it is compared with.
_PRIORITY_BYTES = 9 + 4 + 4 + 4


class WorkingSet:
    """Steps `first` up to `end`, numbered as in the store.

    The newest are in a ring, where step s has slot s % ring size, and are drawn by priority. Those that
    the budget leaves no room for rotate in from `source`, and are drawn uniformly in their true share.
    """

    def __init__(
        self,
        spaces: Spaces,
        settings: ReplaySettings,
        device: torch.device,
        source: RowSource,
        shaper: Shaper | None = None,
    ) -> None:
        self._settings, self._device, self._source = settings, device, source
        self._blank = np.zeros(1, step_dtype(spaces))
        slot_bytes = StepTable.slot_bytes(spaces) + _PRIORITY_BYTES
        tensor_mb = max(settings.memory_mb / 2, settings.memory_mb - _BUFFER_MB)
        slots = min(settings.capacity, int(tensor_mb * 2**20 / slot_bytes))
        page_steps = 0 if slots == settings.capacity else min(_MAX_PAGE_STEPS, slots // 4 // PAGES)
        if slots < settings.capacity and not page_steps:
            least = -(-4 * PAGES * slot_bytes // 2**20)
            least += min(least, _BUFFER_MB)
            raise HeadraceError(f"replay.memory_mb: expected at least {least} for observations of this size")
        self._ring = slots - PAGES * page_steps
        self.table = StepTable(spaces, slots, device, shaper)
        self._rotation = Rotation(self.table, self._ring, page_steps, source) if page_steps else None
        self._clear(0, 0)

    def _clear(self, first: int, end: int) -> None:
        self.first, self._ring_first, self.end = first, end, end
        self.links = EpisodeLinks()
        self._tree = PriorityTree(self._ring, self._device) if self._settings.priority_exponent else None
        self._top_priority = torch.tensor(ONE, device=self._device)
        if self._rotation:
            self._rotation.clear()

    def admit(self, steps: Steps) -> None:
        """Append steps, evicting the oldest past capacity."""
        while len(steps):
            room = self._ring - self.end % self._ring
            if self._tree:
                self._tree.set_run(self.end % self._ring, self._top_priority.expand(min(room, len(steps))))
            self._write(steps[:room])
            steps = steps[room:]

    def _write(self, steps: Steps) -> None:
        self.table.write(self.end % self._ring, steps)
        rows, successors = self.links.link(steps, self.end)
        self.end += len(steps)
        self.first = max(self.first, self.end - self._settings.capacity)
        self._ring_first = max(self._ring_first, self.end - self._ring)
        self.links.expire(self._ring_first)
        kept = rows >= self._ring_first
        self.table.link(rows[kept] % self._ring, successors[kept] % self._ring)

    def draw(self, fractions: np.ndarray) -> tuple[Tensor, Tensor]:
        """Turn a matrix of uniform numbers, a row for each batch, into slots and importance weights."""
        if self.end == self.first:
            return self.draw_uniformly(fractions)
        old = range(self.first, self._ring_first)
        share = len(old) / (self.end - self.first)
        if not (self._rotation and self._rotation.turn(old, round(share * fractions.size))):
            return self._draw_ring(fractions)
        from_pages = fractions < share
        # Every number is stretched over both parts, so shapes stay fixed, and the right result is picked after.
        slots, weights = self._draw_ring((fractions - share) / (1 - share) % 1)
        page_slots = self.table.tensor(self._rotation.slots(fractions / share), np.int64)
        chosen = self.table.tensor(from_pages, np.bool_)
        return torch.where(chosen, page_slots, slots), torch.where(chosen, 1.0, weights)

    def draw_uniformly(self, fractions: np.ndarray) -> tuple[Tensor, Tensor]:
        """From the ring alone. A rank with no steps still goes through each update, on a blank one."""
        if self.end == self.first:
            self.table.write(self.end % self._ring, self._blank, newest=False)
        rows = (fractions * (self.end - self._ring_first)).astype(np.int64) + self._ring_first
        return self.table.tensor(rows % self._ring, np.int64), torch.ones(fractions.shape, device=self._device)

    def _draw_ring(self, fractions: np.ndarray) -> tuple[Tensor, Tensor]:
        if not self._tree:
            return self.draw_uniformly(fractions)
        slots = self._tree.draw(self.table.tensor(fractions.ravel(), np.float64)).view(fractions.shape)
        weights = self._tree.leaves.take(slots).float() ** -self._settings.importance_exponent
        return slots, weights / weights.mean(1, keepdim=True)

    def prioritize(self, slots: Tensor, errors: Tensor) -> None:
        if not self._tree or self.end == self.first:
            return
        slots = slots.flatten()
        priorities = to_fixed_point(errors.abs().flatten() ** self._settings.priority_exponent)
        # New steps enter at the top of this round, so one old spike cannot favour them for ever.
        self._top_priority = priorities.max()
        if self._rotation:
            slots, priorities = slots[slots < self._ring], priorities[slots < self._ring]
        self._tree.set(slots, priorities)

    def state(self) -> dict[str, np.ndarray]:
        """A copy of all but the steps themselves, which are in the store. Priorities are oldest first."""
        state = {"rotation": self._rotation.state()} if self._rotation else {}
        if self._tree:
            # Each priority was made from a float32, so it fits one exactly.
            priorities = np.empty(self.end - self._ring_first, np.float32)
            for part, slot in self._runs(priorities):
                torch.from_numpy(part).copy_(self._tree.leaves[slot : slot + len(part)])
            state |= {"priorities": priorities, "top_priority": np.array([self._top_priority.item()])}
        return state

    def restore(self, span: range, state: dict[str, np.ndarray]) -> None:
        """Take up `state`, with the steps numbered `span`. A smaller capacity than before keeps the newest."""
        span = span[-self._settings.capacity :]
        ring = span[-self._ring :]
        self._clear(span.start, ring.start)
        for steps in self._source(ring):
            room = self._ring - self.end % self._ring
            for part in filter(len, (steps[:room], steps[room:])):
                self._write(part)
        if self._tree:
            top = int(state.get("top_priority", [ONE])[0])
            self._top_priority = torch.tensor(top, device=self._device)
            priorities = np.full(len(ring), top, np.float32)
            if len(known := state.get("priorities", priorities)[::-1][: len(ring)]):
                priorities[::-1][: len(known)] = known
            for part, slot in self._runs(priorities):
                self._tree.set_run(slot, torch.from_numpy(part))
        if self._rotation and "rotation" in state:
            self._rotation.load(state["rotation"], self.first)

    def _runs(self, values: np.ndarray) -> list[tuple[np.ndarray, int]]:
        """Split one value for each step of the ring, oldest first, into runs with their first slots."""
        slot = self._ring_first % self._ring
        return [(values[: self._ring - slot], slot), (values[self._ring - slot :], 0)]
