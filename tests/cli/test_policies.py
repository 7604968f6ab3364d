import getpass
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace_agents import HeadraceError
from headrace_infra.reading import PartitionReader
from headrace_learner.release import steering
from headrace_learner.release.orders import Orders
from tests.support.doors import history, rule
from tests.support.loop import headrace
from tests.support.waiting import wait_until


@pytest.fixture
def grow(loop):
    """Each call leaves one more version, and no learner running."""
    loop.configure(training={"min_steps": 10}, algorithm={"hidden": [16]}, rollout={"interval_seconds": 1000})
    loop.learn()

    def one_more():
        loop.send(20)
        return loop.learn()

    return one_more


def test_a_rollback_works_with_the_learner_down_and_pauses_promotion_until_resume(loop, grow, caplog):
    assert [grow()["live_version"] for _ in range(3)] == [2, 3, 4]
    plain, ruled = loop.agent(), loop.agent(baseline=rule)
    change = loop.run("policies rollback", "--reason", "[bold]prices fell")
    assert (change["live_version"], change["by"].partition("@")[0]) == (3, getpass.getuser())
    wait_until(lambda: plain.version == ruled.version == 3, "running agents to follow")
    assert loop.agent().version == loop.here("status")["live_version"] == 3
    assert loop.here("export", "--output", loop.folder / "live.onnx")["version"] == 3
    assert loop.here("policies rollback")["live_version"] == 2

    status = grow()
    assert (status["live_version"], status["latest_version"], "paused" in status["rollout"]) == (2, 5, True)
    loop.here("policies rollback", "--baseline")
    wait_until(lambda: ruled.version == 0 and "this agent has none" in caplog.text, "the baseline")
    assert plain.version == 2
    listing = loop.here("policies list")
    assert (listing["paused"], listing["baseline_serves"], len(listing["versions"])) == (True, True, 5)
    assert "[bold]prices fell" in headrace("policies", "list", loop.config).stdout

    loop.here("policies resume")
    assert grow()["live_version"] == 6
    wait_until(lambda: plain.version == ruled.version == 6, "promotion to go on")
    kinds = [change.kind for change in history(loop)]
    assert kinds == ["promoted"] * 4 + ["rolled_back"] * 3 + ["resumed", "promoted"]


def test_a_rollback_to_a_time_or_a_label(loop, grow):
    grow()
    grow()
    third = history(loop)[-1]
    orders = Orders(loop.cluster, loop.topics)
    assert [orders.live_before(third.created_at + by)[0] for by in (-1, 0)] == [2, 3]
    loop.here("policies label", 2, "good one")
    assert loop.here("policies rollback", "--version", "good one")["live_version"] == 2
    assert loop.here("policies rollback", "--time", "2999-01-01 09:30Z")["live_version"] == 2
    shown = loop.here("policies show", "good one")
    assert (shown["version"], shown["role"], shown["labels"]) == (2, "live", ["good one"])
    assert [change["change"] for change in shown["changes"]] == ["promoted", "labelled", "rolled back", "rolled back"]
    assert "good one" in headrace("policies", "show", loop.config, 2).stdout
    for arguments, message in [
        (["rollback", "--time", "2001-01-01"], "was live by then"),
        (["rollback", "--time", "yesterday"], "--time: expected"),
        (["rollback", "--version", 99], "there is no version 99"),
        (["rollback", "--version", 1, "--baseline"], "only one of"),
        (["promote", "nameless"], "no version is labelled 'nameless'"),
        (["promote", 0], "stands for your own rule"),
        (["label", 2, "17"], "label: expected"),
        (["label", 1, "good one", "--remove"], "is not labelled"),
    ]:
        with pytest.raises(HeadraceError, match=message):
            loop.here(f"policies {arguments[0]}", *arguments[1:])


def test_under_manual_only_an_operator_promotes(loop, grow):
    loop.configure(rollout={"strategy": "manual"})
    agent = loop.agent(baseline=rule)
    assert (grow()["live_version"], agent.version) == (1, 0)
    loop.here("policies promote", 2)
    wait_until(lambda: agent.version == 2, "the promotion")
    assert (grow()["live_version"], loop.here("policies list")["paused"]) == (2, False)
    for version in (3, 2):
        loop.here("policies promote", version)
    assert loop.here("policies rollback")["live_version"] == 3
    loop.here("policies rollback", "--version", 1)
    assert loop.here("policies list")["baseline_serves"]


def test_orders_given_at_once_are_all_kept(loop, grow):
    grow()
    orders = [
        lambda: Orders(loop.cluster, loop.topics).roll_back(1),
        *(lambda name=name: Orders(loop.cluster, loop.topics).label(2, name, False) for name in "ab"),
    ]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda order: order(), orders))
    listing = loop.here("policies list")
    assert (listing["live_version"], listing["versions"][0]["labels"]) == (1, ["a", "b"])


def test_old_versions_are_pruned_but_for_the_live_the_labelled_and_the_recent(loop, grow, monkeypatch):
    monkeypatch.setattr(steering, "PRUNE_SECONDS", 0)
    loop.configure(rollout={"strategy": "manual", "keep_versions": 2})
    grow()
    loop.here("policies label", 2, "keep")
    for _ in range(4):
        grow()
    loop.learn()
    with PartitionReader(loop.cluster, loop.topics.policies) as reader:
        left = {message.key(): message.value() for message in reader.read()}
    assert sorted(key for key, value in left.items() if value) == [b"1/0", b"2/0", b"5/0", b"6/0"]
    assert [row["version"] for row in loop.here("policies list")["versions"]] == [6, 5, 2, 1]
    assert loop.agent().version == 1
    with pytest.raises(HeadraceError, match="version 3 has been pruned"):
        loop.here("policies rollback", "--version", 3)
    assert loop.here("policies promote", "keep")["live_version"] == 2
