import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace_learner.replay import inspection
from headrace_learner.replay import store as store_module
from headrace_learner.replay.blocks import Cursor
from headrace_learner.replay.seen import Seen
from headrace_learner.replay.store import DamagedStoreError, ReplayStore
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Spaces
from headrace_schemas.stored import NewerFormatError, StoredFormat
from tests.support.made_steps import SPACES, append, flip_byte, numbered
from tests.support.waiting import wait_until

ACTIONS = st.one_of(
    st.tuples(st.just("append"), st.integers(0, 40), st.integers(0, 2), st.integers(0, 6)),
    st.tuples(st.just("evict"), st.floats(0, 1)),
    st.tuples(st.just("rows"), st.floats(0, 1), st.floats(0, 1)),
    st.tuples(st.just("reopen")),
)


def read(store, span):
    return b"".join(steps.tobytes() for steps in store.rows(span))


@settings(max_examples=25)
@given(st.lists(ACTIONS, min_size=8, max_size=25))
def test_store_agrees_with_a_list(actions):
    with tempfile.TemporaryDirectory() as folder:
        store = ReplayStore(Path(folder), SPACES)
        known, cursors, first, end, evicted_before = set(), [], 0, 0, 0
        for action, *values in actions:
            if action == "append":
                count, partition, sequence = values
                seen = Seen(store.mark)
                fresh = seen.add(bytes([partition]) * 16, sequence)
                assert fresh == ((partition, sequence) not in known)
                known.add((partition, sequence))
                append(store, numbered(end, end := end + count * fresh), partition, seen.marks())
                cursors.append(store.totals.head)
            elif action == "evict":
                store.evict(step := int(values[0] * end))
                evicted_before = max(evicted_before, step)
                first = max([0] + [cursor.steps for cursor in cursors if cursor.steps < evicted_before])
            elif action == "rows":
                start, stop = (first + int(value * (end - first)) for value in sorted(values))
                assert read(store, range(start, stop)) == numbered(start, stop).tobytes()
            else:
                store.close()
                store = ReplayStore(Path(folder), SPACES)
            assert (store.first_step, store.totals.head.steps, store.totals.episodes) == (first, end, end // 10)
            assert [store.holds(cursor) for cursor in cursors] == [c.steps >= evicted_before for c in cursors]
        assert inspection.verify(store)["steps"] == end - first
        store.close()


@pytest.fixture
def path(tmp_path):
    """A closed store of 2,000 steps."""
    with ReplayStore(tmp_path / "store", SPACES) as store:
        for start in range(0, 2000, 100):
            append(store, numbered(start, start + 100), marks={b"p" * 16: bytes(16)})
    ReplayStore(tmp_path / "store", SPACES).close()
    return tmp_path / "store"


def open_and_verify(path):
    with ReplayStore(path, SPACES) as store:
        inspection.verify(store)
        return read(store, range(store.totals.head.steps))


@pytest.mark.parametrize("pattern", ["CURRENT", "MANIFEST-*", "*.sst", "*.blob", "*.log", "[0-9C]*[gT]"])
def test_missing_files_are_damage_and_never_a_new_store(path, pattern):
    for file in path.glob(pattern):
        file.unlink()
    for _ in range(2):
        with pytest.raises(DamagedStoreError):
            open_and_verify(path)


@pytest.mark.parametrize("pattern", ["CURRENT", "MANIFEST-*", "*.sst", "*.blob"])
def test_a_flipped_byte_is_reported_or_harmless(path, tmp_path, pattern):
    file, reported = max(path.glob(pattern), key=lambda file: file.stat().st_size), 0
    for place in np.linspace(0, file.stat().st_size - 1, 12).astype(int):
        copy = shutil.copytree(path, tmp_path / f"copy{place}")
        flip_byte(copy / file.name, place)
        try:
            assert open_and_verify(copy) == numbered(0, 2000).tobytes()
        except DamagedStoreError:
            reported += 1
    assert reported >= 6


def test_damage_inside_the_log_is_reported_and_a_torn_last_write_is_dropped(path, tmp_path):
    with ReplayStore(path, SPACES) as store:
        for start in range(2000, 3000, 100):
            append(store, numbered(start, start + 100))
        flipped, torn = (max(shutil.copytree(path, tmp_path / name).glob("*.log")) for name in ("flipped", "torn"))
    flip_byte(flipped)
    torn.write_bytes(torn.read_bytes()[:-50])
    with pytest.raises(DamagedStoreError):
        open_and_verify(flipped.parent)
    assert open_and_verify(torn.parent) == numbered(0, 2900).tobytes()


def test_store_that_met_damage_gives_up_its_lock_while_the_error_is_held(path):
    blob = max(path.glob("*.blob"))
    flip_byte(blob)
    with pytest.raises(DamagedStoreError) as held:
        open_and_verify(path)
    flip_byte(blob)
    assert open_and_verify(path) == numbered(0, 2000).tobytes()
    assert str(path) in str(held.value)


@pytest.mark.parametrize("text", ["", '{"raw_mo'])
def test_half_written_rocksdict_config_does_no_harm(path, text):
    (path / "rocksdict-config.json").write_text(text)
    assert open_and_verify(path) == numbered(0, 2000).tobytes()


def test_other_spaces_are_refused(path):
    with pytest.raises(HeadraceError, match=r"spaces: .*box\[2\].*box\[5\]"):
        ReplayStore(path, Spaces.of((5,), 3))


def test_newer_format_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "_SPACES", StoredFormat("store", 2, Spaces))
        ReplayStore(tmp_path, SPACES).close()
    with pytest.raises(NewerFormatError, match="store format 2"):
        ReplayStore(tmp_path, SPACES)


def test_evicted_steps_and_other_histories_are_not_served(path):
    with ReplayStore(path, SPACES) as store:
        head = store.totals.head
        assert not store.holds(Cursor(head.steps, head.blocks, head.chain + 1))
        store.evict(1050)
        with pytest.raises(DamagedStoreError, match="lacks step 999"):
            read(store, range(999, 1100))


def test_frozen_marks_ignore_later_writes_and_do_not_keep_the_lock(path):
    with ReplayStore(path, SPACES) as store:
        frozen = store.marks_now()
        append(store, numbered(0, 1), marks={b"p" * 16: b"later...", b"\xff" * 16: b"later..."})
        assert frozen() == {b"p" * 16: bytes(16)}
    with ReplayStore(path, SPACES) as store:
        assert store.marks_now()() == {b"p" * 16: b"later...", b"\xff" * 16: b"later..."}


def test_disk_use_levels_off_under_eviction(tmp_path):
    steps = numbered(0, 10_000)
    with ReplayStore(tmp_path, SPACES) as store:
        for _ in range(40):
            append(store, steps, marks={b"p" * 16: bytes(16)})
            store.evict(max(0, store.totals.head.steps - 3 * len(steps)))
        wait_until(lambda: inspection.describe(store)["disk_bytes"] < 10 * steps.nbytes, "space to come back", 5)


FULL_DISK = """
import random, resource, signal, sys
from pathlib import Path
from headrace_learner.replay.blocks import Entry
from headrace_learner.replay.store import ReplayStore, StoreError
from headrace_schemas.records import OffsetRange

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
store = ReplayStore(Path(sys.argv[1]))
entry = Entry(OffsetRange(0, 0, 1), 0, random.Random(0).randbytes(1000 * store.dtype.itemsize))
hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, hard))
errors = []
for call in [lambda: store.append([entry], {})] * 5 + [store.sync, lambda: store.evict(500)]:
    try:
        call()
    except StoreError as error:
        errors.append(error)
print(*{type(error).__name__ for error in errors}, store.totals.head.steps)
store.close()
resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
with ReplayStore(Path(sys.argv[1])) as store:
    store.append([entry], {})
    print(store.totals.head.steps)
"""


def test_failed_write_is_a_store_error_and_the_same_process_can_reopen(path):
    child = subprocess.run([sys.executable, "-c", FULL_DISK, path], capture_output=True, text=True, timeout=120)
    assert child.stdout.split() == ["StoreError", "5000", "6000"], child.stderr


def test_reader_opens_beside_a_writer(path):
    with ReplayStore(path, SPACES) as store:
        for end in (2100, 2200):
            append(store, numbered(end - 100, end))
            store.evict(end - 1000)
            assert inspection.beside_learner(path, inspection.verify)["steps"] == 1100
        drawn = inspection.beside_learner(path, lambda reader: {"steps": inspection.sample(reader, 5, 0)})["steps"]
    assert len(drawn) == 5
    assert [row["observation"][0] * 1024 for row in drawn] == [row["step"] for row in drawn]


def test_reader_creates_nothing(tmp_path):
    with pytest.raises(HeadraceError, match="there is no store"):
        ReplayStore(tmp_path / "absent", read_only=True)
    assert not (tmp_path / "absent").exists()


def test_only_the_owner_can_enter_the_store(path):
    assert path.stat().st_mode & 0o777 == 0o700
