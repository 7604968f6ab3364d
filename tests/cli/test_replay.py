import json
import math
import os

import numpy as np
import pytest
from pyarrow import parquet

from headrace_agents import HeadraceError
from headrace_infra.kafka import Cluster
from headrace_schemas.framing import frame
from tests.support.loop import Loop, headrace
from tests.support.plain_steps import plain
from tests.support.publisher import StandIn, read_topic

HOSTILE = "[bold]=1+1"


@pytest.fixture(scope="module")
def logged(broker, tmp_path_factory):
    """Version 1 answers [1, 0, 0, 0] with 1, and version 2 with 2. Each serves one agent's episode of three steps."""
    folder = tmp_path_factory.mktemp("logged")
    with (
        StandIn(Cluster(broker.bootstrap_servers)) as stand_in,
        Loop(folder, broker.bootstrap_servers, stand_in.topics.name) as loop,
    ):
        loop.episodes = []
        for name in ("first", HOSTILE):
            stand_in.publish()
            agent = stand_in.agent(agent_id=name, state_dir=folder / "state")
            loop.episodes.append(episode := agent.episode([1, 0, 0, 0]))
            for step in range(3):
                episode.act()
                episode.observe([1, 0, 0, step], agent.version, step == 2, next_mask=[True] * 3 if step == 2 else None)
            agent.close()
        seen = {"observation": [0, 1, 0, math.nan], "next_observation": [0.0] * 4, "action": 2}
        record = plain(producer_id=os.urandom(16), agent="java", episode="order-7", version=0, reward=-1.0, **seen)
        loop.produce(loop.topics.transitions, [frame("Transition", record)] * 2 + [b"garbage"])
        yield loop


def rows(loop, *arguments):
    return loop.here("replay", *arguments)["rows"]


def test_steps_are_chosen_by_time_offset_episode_agent_or_version(logged):
    every = rows(logged)
    assert [row["agent"] for row in every] == ["java", *["first"] * 3, *[HOSTILE] * 3]
    java, first, second = every[:1], every[1:4], every[4:]
    assert (java[0]["observation"], first[2]["next_mask"], first[0]["mask"]) == ([0, 1, 0, None], [True] * 3, None)
    assert rows(logged, "--episode", logged.episodes[0].id) == rows(logged, "--version", 1) == first
    assert rows(logged, "--agent", HOSTILE) == rows(logged, "--since", second[0]["event_time"]) == second
    assert rows(logged, "--episode", "order-7") == rows(logged, "--until", "1h") == java
    offset = java[0]["offset"]
    assert rows(logged, "--partition", 0, "--from-offset", offset, "--to-offset", offset) == java
    assert rows(logged, "--agent", "first", "--version", 2) == []
    assert [row["mean_reward"] for row in rows(logged, "--by", "agent")] == [-1, 1, 2]
    assert [(row["version"], row["steps"]) for row in rows(logged, "--by", "version")] == [(0, 1), (1, 3), (2, 3)]
    assert "there are more" in logged.here("replay", "--limit", 2)["more"]


def test_a_table_json_lines_and_parquet_hold_the_same_steps(logged, tmp_path):
    assert HOSTILE in headrace("replay", logged.config).stdout
    lines = list(map(json.loads, headrace("replay", logged.config, "--format", "jsonl").stdout.splitlines()))
    assert sorted(lines, key=lambda row: row["event_time"]) == rows(logged)
    assert logged.here("replay", "--output", tmp_path / "steps.PARQUET")["rows"] == 7
    stored = parquet.read_table(tmp_path / "steps.PARQUET").to_pylist()
    for row, line in zip(stored[:6], lines, strict=False):
        assert row | {"event_time": row["event_time"].isoformat(timespec="microseconds")} == line
    for arguments in (["--agent", "nobody"], ["--topic", "rollout"], ["--by", "minute"], ["--against", 2]):
        count = logged.here("replay", "--output", tmp_path / "other.parquet", *arguments)["rows"]
        assert parquet.read_table(tmp_path / "other.parquet").num_rows == count


def test_against_shows_where_another_version_would_have_acted_differently(logged):
    document = logged.here("replay", "--against", 2)
    assert (document["compared"], document["differing"]) == (6, 3)
    assert {(row["agent"], row["action"], row["other_action"]) for row in document["rows"]} == {("first", 1, 2)}


def test_a_range_is_copied_into_another_loop_once_however_often_it_is_asked(logged, loop):
    with pytest.raises(HeadraceError, match="but these steps have"):
        logged.here("replay", "--copy-to", loop.config)
    loop.config.write_text(
        logged.config.read_text().replace("partitions = 2", "partitions = 3").replace("n = 2", "n = 3")
    )
    with pytest.raises(HeadraceError, match="expected another loop"):
        logged.here("replay", "--copy-to", loop.config)
    loop.configure(spaces=loop.values["spaces"] | {"action": {"type": "discrete", "n": 3}})
    for _ in range(2):
        assert logged.here("replay", "--version", 2, "--copy-to", loop.config)["copied"] == 3
    logged.here("replay", "--agent", "java", "--copy-to", loop.config)
    status, steps = loop.learn(), loop.stored_steps()
    assert (status["stored"], status["duplicates"] > 0, status["rejected"]) == (3, True, 1)
    assert (steps["reward"].tolist(), np.unique(steps["rollout"]).tolist()) == ([2] * 3, [0])
    [rejected] = rows(loop, "--topic", "rejected", "--agent", "java", "--since", "5m")
    assert rejected["reason"].startswith("observation: expected finite")
    assert not rows(loop, "--topic", "rejected", "--agent", "nobody")
    assert {row["record"] for row in rows(loop, "--topic", "journal")} == {
        "JournalBranch",
        "JournalRound",
        "JournalVersion",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replay", "--since", "last week"], "--since: expected a time"),
        (["replay", "--since", "1h", "--until", "2h"], "before --until"),
        (["replay", "--partition", 9], "has partitions 0 to 0"),
        (["replay", "--output", "steps.csv"], "ends in .jsonl or .parquet"),
        (["replay", "--topic", "rejected", "--episode", 1], "--episode does not apply"),
        (["replay", "--against", 9], "there is no version 9"),
        (["forget", "--yes"], "say what to forget"),
        (["forget", "--undo", 4, "--yes"], "there is no exclusion 4"),
        (["forget", "--list", "--agent", "a"], "give either"),
    ],
)
def test_a_wrong_request_is_refused_by_name_and_changes_nothing(logged, arguments, message):
    with pytest.raises(HeadraceError, match=message):
        logged.here(*arguments)
    assert not read_topic(logged.cluster, logged.topics.control)
