import shutil

import numpy as np
import pytest
import torch

from headrace_learner.checkpoints import catalog
from headrace_learner.replay.seen import Seen
from headrace_learner.settings_file import SettingsError
from headrace_schemas.errors import HeadraceError
from headrace_schemas.stored import NewerFormatError
from tests.support.made_steps import as_bytes, flip_byte, numbers_in
from tests.support.saved_run import PRODUCER, SavedRun, settings_in


@pytest.fixture
def settings(tmp_path):
    return settings_in(tmp_path, [tmp_path / "mirror"], replay={"capacity": 150})


@pytest.fixture
def folders(tmp_path):
    return [tmp_path / "data" / "loop" / "checkpoints", tmp_path / "mirror" / "loop"]


@pytest.fixture
def states(settings):
    """The trainer at checkpoints 1-1, 1-2 and 1-3, which are 100 steps and 10 episodes apart."""
    states = []
    with SavedRun(settings) as run:
        for _ in range(3):
            run.advance(100)
            run.save()
            run.store.evict(run.trainer.progress.first_step)
            states.append(as_bytes(run.trainer.snapshot()))
    return states


def resume(settings):
    with SavedRun(settings) as run:
        return as_bytes(run.trainer.snapshot()), "\n".join(run.alerts.messages)


def test_resume_takes_the_newest_quietly(settings, states):
    assert resume(settings) == (states[2], "")


def test_priorities_lost(tmp_path):
    settings = settings_in(tmp_path, replay={"priority_exponent": 1})
    with SavedRun(settings) as run:
        run.advance(2, updates=0)
        run.trainer.working_set.prioritize(torch.tensor([0, 1]), torch.tensor([1.0, 9.0]))
        run.save()
    with SavedRun(settings) as run:
        slots, _ = run.trainer.working_set.draw(np.random.default_rng(0).random((1, 10_000)))
        assert np.bincount(numbers_in(run.trainer.working_set, slots)) / 10_000 == pytest.approx([0.1, 0.9], abs=0.01)


def test_a_damaged_copy_gives_way_to_the_mirror_and_then_to_an_older_checkpoint(settings, states, folders):
    for folder, expected in zip(folders, [states[2], states[1]], strict=True):
        flip_byte(folder / "1-3.checkpoint")
        state, alerts = resume(settings)
        assert state == expected
        assert f"skipped checkpoint 1-3: {folder}" in alerts


def test_a_checkpoint_with_damaged_weights_is_skipped_loudly_and_fails_verification(settings, states, folders):
    places = catalog.locations(settings)
    for folder in folders:
        flip_byte(folder / "objects" / places[0].read(places[0].ids()[0]).state.sha256)
    findings = catalog.examine(catalog.copies(places, pytest.fail), deep=True)
    assert [str(finding.copy.id) for finding in findings if finding.problem] == ["1-3", "1-3"]
    state, alerts = resume(settings)
    assert state == states[1]
    assert "do not match its hash" in alerts
    with pytest.raises(HeadraceError, match="1-3 is damaged everywhere"):
        catalog.restore(settings, "1-3", None, pytest.fail)


def test_a_mirror_alone_brings_back_weights_steps_offsets_and_duplicate_marks(settings, states):
    with SavedRun(settings) as run:
        totals = run.store.totals
        run.trainer.train(5)
        expected = as_bytes(run.trainer.snapshot())
    shutil.rmtree(settings.data_dir)
    with SavedRun(settings) as run:
        run.trainer.train(5)
        assert (as_bytes(run.trainer.snapshot()), run.store.totals) == (expected, totals)
        assert [Seen(run.store.mark).add(PRODUCER, sequence) for sequence in (2, 3)] == [False, True]


def test_a_damaged_store_is_set_aside_and_filled_again(settings, states):
    (settings.loop_dir / "store" / "CURRENT").unlink()
    state, alerts = resume(settings)
    assert state == states[2]
    assert "CURRENT is missing" in alerts
    assert list((settings.loop_dir / "store.replaced").glob("MANIFEST-*"))


def test_steps_stored_after_the_checkpoint_are_kept(settings, states):
    with SavedRun(settings) as run:
        run.advance(40)
    with SavedRun(settings) as run:
        assert (run.trainer.steps, run.store.totals.head.steps) == (300, 340)


def test_starting_afresh_for_want_of_any_checkpoint_is_loud(settings, states, folders):
    for folder in folders:
        shutil.rmtree(folder)
    (progress, _), alerts = resume(settings)
    assert progress.steps == 0
    assert "training starts afresh" in alerts


@pytest.mark.parametrize(("name", "episode", "number"), [("1-1", None, 1), (None, 29, 2), (None, 10, 1)])
def test_restore_makes_an_older_checkpoint_the_one_to_resume_from(settings, states, name, episode, number):
    restored = catalog.restore(settings, name, episode, lambda _: None)
    assert (str(restored.id), str(restored.restored_from)) == ("1-4", f"1-{number}")
    assert resume(settings) == (states[number - 1], "")
    shutil.rmtree(settings.data_dir)
    assert resume(settings) == (states[number - 1], "")


@pytest.mark.parametrize(("name", "episode"), [("7-7", None), (None, 9)])
def test_restore_says_when_nothing_matches(settings, states, name, episode):
    with pytest.raises(HeadraceError, match="there is no checkpoint"):
        catalog.restore(settings, name, episode, pytest.fail)


def test_restore_needs_the_learner_stopped_and_every_location(settings, states, tmp_path):
    lock = catalog.lock_loop(settings)
    with pytest.raises(HeadraceError, match="stop it first"):
        catalog.restore(settings, "1-1", None, pytest.fail)
    lock.release()
    with pytest.raises(HeadraceError, match="needs every location"):
        catalog.restore(settings_in(tmp_path, ["no-such-scheme://x"]), "1-1", None, pytest.fail)


def test_a_newer_format_is_refused_by_name_and_never_deleted(settings, states, folders):
    newer = folders[0] / "1-4.checkpoint"
    with SavedRun(settings) as run:
        newer.write_bytes((folders[0] / "1-3.checkpoint").read_bytes().replace(b"checkpoint 1 ", b"checkpoint 2 ", 1))
        before = set(folders[0].rglob("*"))
        with pytest.raises(NewerFormatError):
            run.save()
    with pytest.raises(NewerFormatError, match=r"1-4\.checkpoint has checkpoint format 2"):
        resume(settings)
    assert set(folders[0].rglob("*")) == before


@pytest.mark.parametrize(("key", "value"), [("hidden", [8]), ("dueling", False), ("layer_norm", False)])
def test_settings_that_reshape_the_weights_are_refused_by_key(settings, states, tmp_path, key, value):
    with pytest.raises(SettingsError, match=rf"algorithm\.{key}: "):
        resume(settings_in(tmp_path, algorithm={key: value}))
    assert resume(settings) == (states[2], "")


@pytest.mark.parametrize(
    ("replay", "first"), [({"capacity": 40}, 260), ({"capacity": 1000}, 150), ({"priority_exponent": 0}, 150)]
)
def test_other_replay_settings_apply_on_resume(states, tmp_path, replay, first):
    with SavedRun(settings_in(tmp_path, replay=replay)) as run:
        slots, _ = run.trainer.working_set.draw(np.linspace(0, 1, 50_000, endpoint=False)[None])
        assert set(numbers_in(run.trainer.working_set, slots)) == set(range(first, 300))
        run.advance(10)
        run.save()
        state = as_bytes(run.trainer.snapshot())
    assert resume(settings_in(tmp_path, replay=replay)) == (state, "")
