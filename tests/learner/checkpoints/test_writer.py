import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace_learner.checkpoints import catalog, contents
from headrace_learner.checkpoints.location import LocationError
from headrace_learner.checkpoints.manifest import CheckpointId
from headrace_learner.checkpoints.retention import to_keep
from headrace_learner.loop_settings import CheckpointSettings
from tests.support.made_steps import as_bytes, flip_byte, numbered
from tests.support.saved_run import SavedRun, settings_in

HOUR = 3_600_000_000
ONLY_LAST = {"keep_last": 1, "keep_hourly": 0, "keep_daily": 0, "keep_weekly": 0}


def problems(run, checkpoint):
    return [f.problem for f in catalog.examine([catalog.Copy(checkpoint.summary.id, run.places[0])], True) if f.problem]


def object_path(run, ref):
    return run.settings.loop_dir / "checkpoints" / "objects" / ref.sha256


@settings(max_examples=12)
@given(st.sampled_from([50, 3000]), st.lists(st.tuples(st.integers(0, 900), st.integers(0, 1)), min_size=3, max_size=8))
def test_every_checkpoint_reads_back_as_the_trainer_and_its_steps(capacity, rounds):
    with tempfile.TemporaryDirectory() as folder:
        small = settings_in(Path(folder), replay={"capacity": capacity}, algorithm={"batch_size": 8})
        with SavedRun(small) as run:
            for count, updates in rounds:
                run.advance(count, updates if run.trainer.steps else 0)
                checkpoint, progress = run.save(), run.trainer.progress
                assert as_bytes(contents.read_snapshot(run.places[0], checkpoint)) == as_bytes(run.trainer.snapshot())
                rows = b"".join(block.rows for block in contents.read_blocks(run.places[0], checkpoint))
                assert rows.endswith(numbered(progress.first_step, progress.steps).tobytes())
                run.store.evict(progress.first_step)


def test_bytes_written_follow_what_changed(tmp_path):
    with SavedRun(settings_in(tmp_path)) as run:
        run.advance(200_000)
        first = run.save()
        run.advance(100)
        added = set(run.save().refs) - set(first.refs)
    assert sum(ref.size for ref in first.refs) > 5_000_000
    assert sum(ref.size for ref in added) < 100_000


def test_a_restart_does_not_write_the_steps_again(tmp_path):
    with SavedRun(settings_in(tmp_path)) as run:
        run.advance(20_000)
        first = run.save()
    with SavedRun(settings_in(tmp_path)) as run:
        run.advance(100)
        assert run.save().segments[:-1] == first.segments


@pytest.mark.parametrize("part", ["segment", "priorities", "marks"])
@pytest.mark.parametrize("harm", [flip_byte, Path.unlink, lambda path: path.write_bytes(b"")])
def test_the_next_checkpoint_mends_a_damaged_shared_object(tmp_path, part, harm):
    with SavedRun(settings_in(tmp_path)) as run:
        run.advance(20_000)
        run.save()
        run.advance(20_000)
        old = run.save()
        path = object_path(run, old.segments[1].ref if part == "segment" else getattr(old, part)[0])
        harm(path)
        if path.exists():
            os.utime(path, (1, 1))  # A file system's clock may not have ticked since the write.
        assert problems(run, old)
        assert not problems(run, run.save())


def test_damage_that_leaves_no_trace_is_mended_in_its_turn(tmp_path):
    with SavedRun(settings_in(tmp_path)) as run:
        run.advance(20_000)
        old = run.save()
        path = object_path(run, old.priorities[0])
        before = path.stat()
        flip_byte(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        for _ in old.refs:
            new = run.save()
        assert not problems(run, new)


def test_pruning_leaves_only_what_kept_checkpoints_need(tmp_path):
    with SavedRun(settings_in(tmp_path, checkpoints=ONLY_LAST, replay={"capacity": 20_000})) as run:
        for _ in range(5):
            run.advance(15_000)
            last = run.save()
        assert run.places[0].ids() == [last.summary.id]
        assert set(run.places[0].objects()) == {ref.sha256 for ref in last.refs}
        assert last.segments[0].first_step == 45_000


def test_the_last_good_checkpoint_outlives_one_that_fails(tmp_path, monkeypatch):
    def refuse(_):
        raise LocationError("no space left")

    with SavedRun(settings_in(tmp_path, checkpoints=ONLY_LAST)) as run:
        run.advance(100)
        good = run.save()
        run.advance(100)
        with monkeypatch.context() as patch:
            patch.setattr(run.places[0], "write", refuse)
            with pytest.raises(LocationError):
                run.save()
        assert not problems(run, good)
        assert run.places[0].ids() == [good.summary.id]
        run.advance(100)
        assert as_bytes(contents.read_snapshot(run.places[0], run.save())) == as_bytes(run.trainer.snapshot())


def test_old_checkpoints_thin_out_to_hourly_daily_and_weekly():
    rules, kept = CheckpointSettings(keep_last=2, keep_hourly=3, keep_daily=2, keep_weekly=3), {}
    for number in range(2 * 720):
        kept[CheckpointId(1, number)] = number * HOUR // 2
        kept = {name: kept[name] for name in to_keep(kept, rules)}
    assert sorted(at / HOUR for at in kept.values()) == [336, 504, 672, 696, 717, 718, 719, 719.5]


def test_the_newest_checkpoint_is_kept_when_the_clock_goes_back():
    created_at = {CheckpointId(1, 9): 100 * HOUR, CheckpointId(2, 1): HOUR}
    assert to_keep(created_at, CheckpointSettings(**ONLY_LAST)) == {CheckpointId(2, 1)}


def test_a_new_producer_changes_one_bucket_of_marks():
    random = np.random.default_rng(0)
    marks = {producer: bytes(16) for producer in sorted(random.bytes(16) for _ in range(5000))}
    before, after = contents.encode_marks(marks), contents.encode_marks(marks | {b"n" * 16: bytes(16)})
    assert (len(before), len(set(after) - set(before))) == (8, 1)


def test_only_the_owner_can_read_checkpoints(tmp_path):
    with SavedRun(settings_in(tmp_path, [tmp_path / "mirror"])) as run:
        run.advance(10)
        run.save()
    for folder in (tmp_path / "data" / "loop" / "checkpoints", tmp_path / "mirror" / "loop"):
        assert {path.stat().st_mode & 0o777 for path in [folder, *folder.rglob("*")]} == {0o600, 0o700}
