from functools import partial

import pytest

from headrace_learner.alerts import Alerts
from headrace_learner.training import heartbeat
from headrace_learner.watch.health import conditions_of
from headrace_learner.watch.memory import least_room

MB = 2**20


def machine(root, groups, folder, version, limit, usage, cache):
    """The kernel's files for one group. Sizes are in MB."""
    (root / "proc/self").mkdir(parents=True, exist_ok=True)
    (root / "proc/self/cgroup").write_text(groups)
    (folder := root / "sys/fs/cgroup" / folder).mkdir(parents=True, exist_ok=True)
    names, prefix = (("max", "current"), "") if version == 2 else (("limit_in_bytes", "usage_in_bytes"), "total_")
    for name, value in zip(names, (limit, usage), strict=True):
        (folder / f"memory.{name}").write_text(f"{value * MB if value else 'max'}\n")
    half = cache * MB // 2
    (folder / "memory.stat").write_text(f"anon 1\n{prefix}active_file {half}\n{prefix}inactive_file {half}\n")


@pytest.mark.parametrize(
    ("groups", "folder", "version"),
    [
        pytest.param("0::/\n", "", 2, id="container"),
        pytest.param("0::/pods/one\n", "pods/one", 2, id="host"),
        pytest.param("0::/pods/one/learner\n", "pods", 2, id="parent"),
        pytest.param("4:memory:/docker/abc\n1:cpu:/\n0::/\n", "memory", 1, id="version-1-container"),
    ],
)
def test_a_cgroup_s_limit_counts_and_its_page_cache_is_room(tmp_path, groups, folder, version):
    machine(tmp_path, groups, folder, version, limit=1000, usage=998, cache=8)
    room = least_room(tmp_path)
    assert (room.available, room.total) == (10 * MB, 1000 * MB)


def test_with_no_limit_or_no_cgroups_the_machine_counts(tmp_path):
    assert least_room(tmp_path).place == "the machine"
    machine(tmp_path, "0::/\n", "", 2, limit=None, usage=998, cache=0)
    assert least_room(tmp_path).place == "the machine"


@pytest.mark.parametrize(("cache", "conditions"), [(10, ("memory",)), (900, ())])
def test_the_condition_holds_near_the_limit(loop, tmp_path, monkeypatch, cache, conditions):
    machine(tmp_path, "0::/\n", "", 2, limit=1000, usage=1000, cache=cache)
    monkeypatch.setattr(heartbeat, "least_room", partial(least_room, tmp_path))
    heartbeat.Heartbeat(loop.cluster, loop.topics, alerts := Alerts()).measure()
    assert conditions_of(alerts) == conditions
    assert all("limited to 1,000 MB" in message for message in alerts.messages)
