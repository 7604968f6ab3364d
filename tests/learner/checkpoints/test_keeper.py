import shutil
import threading
from contextlib import closing, contextmanager

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem

from headrace_learner.checkpoints import catalog
from headrace_learner.checkpoints import keeper as keeper_module
from headrace_learner.checkpoints.keeper import Keeper
from headrace_learner.checkpoints.location import Location
from headrace_learner.replay.seen import Seen
from headrace_learner.worker import Worker
from tests.support.made_steps import as_bytes
from tests.support.saved_run import PRODUCER, SavedRun, settings_in
from tests.support.waiting import wait_until


@contextmanager
def keeping(settings):
    with SavedRun(settings) as run, closing(Keeper(settings, run.store, run.alerts, run.resumed)) as keeper:
        yield run, keeper


def take(run, keeper, count=100, created_at=0):
    run.advance(count)
    summary, snapshot = run.capture(created_at)
    keeper.take(summary, snapshot, lambda _: True)
    wait_until(lambda: keeper.newest == summary, "the checkpoint")
    return summary


@pytest.fixture
def faulty():
    """An object store, at faulty://, that misbehaves as its `fault` says."""

    class Faulty(MemoryFileSystem):
        protocol, cachable, fault = "faulty", False, None
        store, pseudo_dirs, answers = {}, [""], threading.Event()

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("faulty://"))

        def ls(self, path, **options):
            if self.fault == "hangs":
                self.answers.wait(60)
            return super().ls(path, **options)

        def pipe_file(self, path, value):
            if self.fault == "fails":
                raise PermissionError("denied")
            super().pipe_file(path, value[::-1] if self.fault == "garbles" else value)

    fsspec.register_implementation("faulty", Faulty, clobber=True)
    yield Faulty
    Faulty.answers.set()


@pytest.mark.parametrize(("fault", "cause"), [("fails", "denied"), ("garbles", "reads back"), ("hangs", "not answer")])
def test_a_bad_location_raises_an_alert_stops_nothing_and_catches_up(tmp_path, faulty, monkeypatch, fault, cause):
    def alerts():
        keeper.check()
        return run.alerts.messages

    monkeypatch.setattr(keeper_module, "_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(keeper_module, "_SILENT_SECONDS", 0.2)
    with keeping(settings_in(tmp_path, ["faulty://bucket", tmp_path / "mirror"])) as (run, keeper):
        faulty.fault = fault
        take(run, keeper)
        wait_until(lambda: any("faulty://bucket" in alert and cause in alert for alert in alerts()), alerts)
        last = take(run, keeper)
        local, bad, mirror = run.places
        wait_until(lambda: last.id in local.ids() and last.id in mirror.ids(), "the other locations")
        faulty.fault = None
        faulty.answers.set()
        wait_until(lambda: last.id in bad.ids() and not alerts(), alerts)
        assert [finding.problem for finding in catalog.examine([catalog.Copy(last.id, bad)], True)] == [None]


def test_resume_goes_on_without_a_mirror_that_hangs(tmp_path, faulty, monkeypatch):
    settings = settings_in(tmp_path, ["faulty://bucket"])
    with SavedRun(settings) as run:
        run.advance(100)
        saved = run.save()
    faulty.fault = "hangs"
    monkeypatch.setattr(catalog, "_LIST_SECONDS", 1.0)
    with SavedRun(settings) as run:
        assert run.resumed == saved.summary
        assert list(map(str, run.unreachable)) == ["faulty://bucket/loop: no answer in 1 s"]


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(key, "testing")
    for key in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(key, raising=False)
    S3FileSystem(skip_instance_cache=True).mkdir("bucket")
    yield "s3://bucket/mirror"
    S3FileSystem.clear_instance_cache()
    server.stop()


def test_s3_mirror_is_pruned_and_brings_back_a_lost_disk(tmp_path, bucket):
    only_last = {"keep_last": 1, "keep_hourly": 0, "keep_daily": 0, "keep_weekly": 0}
    settings = settings_in(tmp_path, [bucket], only_last)
    with keeping(settings) as (run, keeper):
        for _ in range(2):
            last = take(run, keeper)
            keeper.finish(60)
        state, mirror = as_bytes(run.trainer.snapshot()), run.places[1]
        assert (mirror.ids(), run.alerts.messages) == ([last.id], ())
        assert set(mirror.objects()) == {ref.sha256 for ref in mirror.read(last.id).refs}
    shutil.rmtree(settings.data_dir)
    with SavedRun(settings) as run:
        assert as_bytes(run.trainer.snapshot()) == state


def test_a_checkpoint_waits_for_its_journal(tmp_path):
    asked, safe = [], threading.Event()
    with keeping(settings_in(tmp_path)) as (run, keeper):
        run.advance(10)
        keeper.take(*run.capture(), lambda _: asked.append(True) or safe.is_set())
        wait_until(lambda: len(asked) > 1, "a second look at the journal")
        assert run.places[0].ids() == []
        safe.set()
        wait_until(lambda: keeper.newest, "the checkpoint")


def test_checkpoints_fall_due_by_episodes_and_by_time(tmp_path):
    with keeping(settings_in(tmp_path, checkpoints={"interval_episodes": 10, "interval_seconds": 1e6})) as (
        run,
        keeper,
    ):
        assert not keeper.due(9)
        wait_until(lambda: keeper.due(10), "the tenth episode to count")
        take(run, keeper, 120)
        keeper.finish(60)
        assert (keeper.due(19), keeper.due(20)) == (False, True)
    with keeping(settings_in(tmp_path, checkpoints={"interval_seconds": 0.01})) as (run, keeper):
        wait_until(lambda: keeper.due(0), "the interval to pass")


def test_the_store_is_evicted_behind_checkpoints_and_repair_reaches_as_far_as_the_topic(tmp_path):
    with keeping(settings_in(tmp_path, replay={"capacity": 150})) as (run, keeper):
        for created_at in range(1, 6):
            take(run, keeper, created_at=created_at)
            keeper.finish(60)
        assert run.store.first_step in (200, 300)
        assert [keeper.repair_from({0: earliest}) for earliest in (0, 4, 6)] == [1, 4, None]


def test_a_worker_outlives_a_job_that_raises(caplog):
    with closing(Worker(0)) as worker:
        worker.give(lambda: 1 / 0)
        assert worker.wait(30)
    assert "ZeroDivisionError" in caplog.text


def test_a_password_in_a_url_is_not_shown():
    assert str(Location("sftp://me:secret@localhost/backups")) == "sftp://localhost/backups"


def test_messages_stored_while_a_checkpoint_is_written_are_not_duplicates_after_a_restore(tmp_path):
    settings, safe = settings_in(tmp_path), threading.Event()
    with keeping(settings) as (run, keeper):
        run.advance(10)
        keeper.take(*run.capture(), safe.wait)
        run.advance(10)
        safe.set()
        wait_until(lambda: keeper.newest, "the checkpoint")
    shutil.rmtree(settings.loop_dir / "store")
    with SavedRun(settings) as run:
        assert run.store.totals.head.steps == 10
        assert [Seen(run.store.mark).add(PRODUCER, sequence) for sequence in (0, 1)] == [False, True]
