"""Topics that an administrator has made."""

import json

import pytest
from confluent_kafka.admin import NewTopic

from headrace_infra.provision import describe_topic
from headrace_infra.topic_plan import misfits, plan_topics
from headrace_schemas.errors import HeadraceError
from headrace_schemas.topics import Topics
from tests.support.loop import headrace


def make_by_hand(loop, kind=None, partitions=None, **changes):
    """From what `headrace topics` lists, but for `changes` to one topic. Gives their ids."""
    loop.configure(kafka={"replicas": 1}, rewards={"window_seconds": 1})
    admin, new = loop.cluster.admin(), []
    for topic in loop.here("topics")["topics"]:
        if topic["name"].endswith(f".{kind}"):
            topic["settings"] |= {key.replace("_", "."): value for key, value in changes.items()}
            topic["partitions"] = partitions or topic["partitions"]
        new.append(NewTopic(topic["name"], topic["partitions"], topic["replicas"], config=topic["settings"]))
    for made in admin.create_topics(new).values():
        made.result(30)
    return {topic.topic: describe_topic(admin, topic.topic).id for topic in new}


def test_topics_made_from_the_listing_are_used_as_they_are(loop, caplog):
    ids, admin = make_by_hand(loop, "transitions", 7, retention_ms="1000"), loop.cluster.admin()
    checked = loop.here("topics", "--create")

    assert checked["topics"] == len(ids) == 14
    assert [(one["problem"], one["fatal"]) for one in checked["problems"]] == [("retention.ms=1000", False)]
    assert f"{loop.topics.transitions} has retention.ms=1000: set it to 2592000000" in caplog.text
    assert {name: describe_topic(admin, name).id for name in ids} == ids


def test_a_wrong_topic_stops_the_start_with_its_remedy(loop):
    make_by_hand(loop, "policies", 3, cleanup_policy="delete", message_timestamp_type="CreateTime", max_message_bytes=9)
    name = loop.topics.policies
    with pytest.raises(HeadraceError) as raised:
        loop.here("join")
    assert str(raised.value).startswith(
        f"{name} has 3 partitions: create it again with 1; {name} has cleanup.policy=delete: set it to compact; "
        f"{name} has message.timestamp.type=CreateTime: set it to LogAppendTime; and 1 more."
    )

    result = headrace("topics", loop.config, "--check", "--json", check=False)
    assert result.returncode == 1
    assert json.loads(result.stdout)["problems"][3]["remedy"] == "set it to 1048588 or more"


def test_more_replicas_than_brokers_are_refused_before_anything_is_made(loop):
    loop.configure(kafka={"replicas": 3})
    with pytest.raises(HeadraceError, match=r"kafka\.replicas is 3, but the cluster has 1 running"):
        loop.here("topics", "--create")
    assert loop.topics.transitions not in loop.cluster.admin().list_topics(timeout=30).topics


@pytest.mark.parametrize(("replicas", "in_sync"), [(1, "1"), (2, "1"), (3, "2"), (5, "2")])
def test_a_write_needs_two_replicas_once_one_can_be_spared(replicas, in_sync):
    plans = plan_topics(Topics("a"), 4, 30, True, replicas)
    assert {plan.settings["min.insync.replicas"] for plan in plans} == {in_sync}


@pytest.mark.parametrize(
    ("replicas", "changes", "found"),
    [
        (3, {"retention.ms": "-1", "max.message.bytes": "2097164", "retention.bytes": None}, []),
        (3, {"cleanup.policy": "compact,delete"}, [("cleanup.policy=compact,delete", True)]),
        (3, {"retention.bytes": "5000"}, [("retention.bytes=5000", False)]),
        (3, {"min.insync.replicas": "1"}, [("min.insync.replicas=1", False)]),
        (3, {"unclean.leader.election.enable": "true"}, [("unclean.leader.election.enable=true", False)]),
        (1, {}, [("min.insync.replicas=2", True), ("a replication factor of 1", False)]),
    ],
)
def test_what_breaks_the_loop_is_told_from_what_only_weakens_it(replicas, changes, found):
    plan = plan_topics(Topics("a"), 4, 30, False, 3)[0]
    assert [(one.problem, one.fatal) for one in misfits(plan, 4, replicas, plan.settings | changes)] == found
