"""Says when a checkpoint is due, and writes it to every location without holding up training."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from headrace_learner.alerts import Alerts
from headrace_learner.checkpoints import contents
from headrace_learner.checkpoints.location import Location, locations
from headrace_learner.checkpoints.manifest import CheckpointId, Summary
from headrace_learner.checkpoints.writer import Capture, Writer
from headrace_learner.ranks.seat import ALONE, Seat
from headrace_learner.replay.store import DamagedStoreError, ReplayStore, StoreError
from headrace_learner.settings import Settings
from headrace_learner.training.snapshot import Snapshot
from headrace_learner.worker import Worker
from headrace_schemas.errors import HeadraceError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 10.0
_JOURNAL_SECONDS = 1.0
_SILENT_SECONDS = 30.0


class Keeper:
    """Each location has its own thread, so one that fails or hangs delays no other."""

    def __init__(
        self, settings: Settings, store: ReplayStore, alerts: Alerts, resumed: Summary | None, seat: Seat = ALONE
    ) -> None:
        self._settings, self._store, self._alerts = settings.checkpoints, store, alerts
        alerts.forget("checkpoints ")  # A failing mirror may have been taken out of the settings.
        self._coordinator = Worker(0)
        self._places = {
            location: (Writer(location, store, self._settings), Worker(_RETRY_SECONDS))
            for location in (place.of_rank(seat) for place in locations(settings))
        }
        self._taken_at = time.monotonic()
        self._episodes = self._episodes_now = resumed.progress.episodes if resumed else 0
        self._closed = False
        self._damage: DamagedStoreError | None = None
        self.newest = resumed
        """The newest that is complete somewhere."""
        for location, (_, worker) in self._places.items():
            worker.give(partial(self._use, location, None))

    def check(self) -> None:
        """Call often: it reports what the background threads cannot."""
        if self._damage:
            raise self._damage
        for location in self._places:
            key = f"checkpoints silent {location}"
            if location.silent_seconds > _SILENT_SECONDS:
                self._alerts.set(key, f"{location} does not answer, and gets no checkpoints until it does")
            else:
                self._alerts.clear(key)

    def due(self, episodes: int) -> bool:
        """`episodes` are those of all ranks."""
        self._episodes_now = episodes
        by_time = time.monotonic() - self._taken_at >= self._settings.interval_seconds
        every = self._settings.interval_episodes
        by_episodes = every is not None and episodes // every > self._episodes // every
        return (by_time or by_episodes) and self._coordinator.wait(0)

    def take(
        self,
        summary: Summary,
        snapshot: Snapshot,
        journal_safe: Callable[[float], bool],
        protected: Sequence[CheckpointId] = (),
    ) -> None:
        """Call on the thread that writes the store. A checkpoint waits for the journal that explains it."""
        self._taken_at, self._episodes = time.monotonic(), max(summary.progress.episodes, self._episodes_now)
        capture = Capture(summary, snapshot, [], protected)
        self._coordinator.give(partial(self._dispatch, capture, self._store.marks_now(), journal_safe))

    def held(self) -> list[list[tuple[CheckpointId, int]]]:
        """Those in each location, with their times."""
        known = (writer.known.copy() for writer, _ in self._places.values())
        return [[(name, held.summary.created_at) for name, held in place.items()] for place in known]

    def repair_from(self, earliest: dict[int, int]) -> int | None:
        """When the oldest checkpoint was taken from whose offsets on the topic still holds everything."""
        summaries = [held.summary for writer, _ in self._places.values() for held in list(writer.known.values())]
        topic_id = self._store.totals.topic_id
        return min((s.created_at for s in summaries if s.reaches(topic_id, earliest)), default=None)

    def finish(self, timeout_seconds: float) -> None:
        """Wait for the last checkpoint: for the learner's own folder as long as it takes, for mirrors a while."""
        deadline = time.monotonic() + timeout_seconds
        if not self._coordinator.wait(timeout_seconds):
            return
        for place, (location, (_, worker)) in enumerate(self._places.items()):
            if not worker.wait(max(0.0, deadline - time.monotonic()) if place else None):
                logger.error("gave up waiting for the checkpoint in %s", location)

    def close(self) -> None:
        self._closed = True
        for writer, _ in self._places.values():
            writer.retired = True
        for worker in [self._coordinator, *(worker for _, worker in self._places.values())]:
            worker.close()
        self._coordinator.wait(None)

    def _dispatch(
        self, capture: Capture, read_marks: Callable[[], dict[bytes, bytes]], journal_safe: Callable[[float], bool]
    ) -> bool:
        if not journal_safe(_JOURNAL_SECONDS):
            time.sleep(_JOURNAL_SECONDS / 10)  # A publisher that has failed answers at once.
            return False
        try:
            capture = capture._replace(marks=contents.encode_marks(read_marks()))
            for location, (_, worker) in self._places.items():
                worker.give(partial(self._use, location, capture))
            self._store.sync()
            # What the checkpoint before this one needs stays, so a resume rarely has to refill the store.
            if self.newest:
                self._store.evict(self.newest.progress.first_step)
        except StoreError as error:
            self._alerts.event("store upkeep", str(error))
        return True

    def _use(self, location: Location, capture: Capture | None) -> bool:
        writer, key = self._places[location][0], f"checkpoints {location}"
        try:
            if capture is None:
                writer.survey()
                self._alerts.clear(key)
                return True
            writer.write(capture)
        except Exception as error:  # Whatever one location does, the others and training go on.
            if isinstance(error, DamagedStoreError):
                self._damage = error
            if not self._closed:
                cause = str(error) if isinstance(error, HeadraceError) else repr(error)
                self._alerts.set(key, f"checkpoints are failing in {location}, and are tried again: {cause}")
            return False
        self._alerts.clear(key)
        if not self.newest or capture.summary.id > self.newest.id:
            self.newest = capture.summary
        logger.debug("checkpoint %s is complete in %s", capture.summary.id, location)
        return True
