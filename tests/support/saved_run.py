"""A store and a trainer that take checkpoints as a learner does, without a broker."""

from headrace_learner.alerts import Alerts
from headrace_learner.checkpoints import contents
from headrace_learner.checkpoints.location import locations
from headrace_learner.checkpoints.manifest import CheckpointId, Summary
from headrace_learner.checkpoints.recovery import recover
from headrace_learner.checkpoints.writer import Capture, Writer
from headrace_learner.replay.seen import Seen
from headrace_learner.settings import Settings
from headrace_learner.training.trainer import Trainer
from headrace_schemas.records import Position
from tests.support.made_steps import CPU, SPACES, append, numbered

PRODUCER = b"p" * 16


def settings_in(folder, mirrors=(), checkpoints=None, **sections):
    spaces = {"observation": {"type": "box", "shape": [2]}, "action": {"type": "discrete", "n": 3}}
    checkpoints = {"mirrors": list(map(str, mirrors))} | (checkpoints or {})
    return Settings(
        name="loop", data_dir=folder / "data", spaces=spaces, checkpoints=checkpoints, **sections
    ).resolved()


class SavedRun:
    """Resumes from whatever the settings' locations hold."""

    def __init__(self, settings):
        self.settings, self.alerts, self.places = settings, Alerts(), locations(settings)
        self.store, self.resumed, snapshot, past_branch, self.unreachable, _ = recover(settings, SPACES, self.alerts)
        self.trainer = Trainer(SPACES, settings.recipe, CPU, self.store.rows)
        if snapshot:
            self.trainer.restore(snapshot)
        self._id = CheckpointId(past_branch + 1, 0)
        self._writers = [Writer(place, self.store, settings.checkpoints) for place in self.places]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.store.close()

    def advance(self, count, updates=1):
        steps, seen = numbered(self.trainer.steps, self.trainer.steps + count), Seen(self.store.mark)
        seen.add(PRODUCER, self.store.totals.head.blocks)
        append(self.store, steps, marks=seen.marks())
        self.trainer.admit(steps)
        if updates:
            self.trainer.train(updates)

    def capture(self, created_at=0):
        self._id = self._id._replace(number=self._id.number + 1)
        snapshot, totals, recipe = self.trainer.snapshot(), self.store.totals, self.settings.recipe.model_dump_json()
        position = Position(*self._id)
        return Summary(
            self._id, created_at, position, SPACES, recipe, snapshot.progress, totals.head, totals, 1
        ), snapshot

    def save(self, created_at=0):
        """Write to every location, and return the local manifest."""
        capture = Capture(*self.capture(created_at), contents.encode_marks(self.store.marks_now()()))
        for writer in self._writers:
            writer.write(capture)
        return self.places[0].read(self._id)
