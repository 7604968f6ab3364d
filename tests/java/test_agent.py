"""All that `make test` asks of the Java agent, in one file so that one worker builds it."""

import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pytest
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from headrace_agents.environments import make_environments
from headrace_agents.evaluation import greedy_returns
from headrace_agents.policy import Policy
from headrace_schemas.arms import draw_arm
from headrace_schemas.control import Control
from headrace_schemas.records import NO_VERSION, AgentReport, VersionRef, decode, encode
from headrace_schemas.spaces import Space, Spaces
from headrace_schemas.steps import BASELINE, CANDIDATE, COMPARED, LIVE, find_faults
from tests.support.java import JavaError
from tests.support.publisher import StandIn, linear_graph, model_of, read_topic, serialised
from tests.support.waiting import wait_until

SEEN = [1, 0, 0, 0]


def played(java, stand_in, episodes, steps=1, **options):
    """As the log has them."""
    ids = java.play(episodes=episodes, steps=steps, observation=SEEN, **options)
    java.flush()
    logged = stand_in.steps()
    assert not list(find_faults(logged, stand_in.spaces))
    logged = logged[np.isin(logged["episode"], ids)]
    assert len(logged) == len(ids) * steps
    return logged


def start_canary(java, stand_in, live, share, **fields):
    """Returns once the agent has loaded the candidate."""
    candidate = stand_in.send(stand_in.parts())
    stand_in.roll_out(live, candidate=candidate, candidate_share=share, **fields)
    wait_until(lambda: java.choose() is not None and java.chooser() == candidate.version, "the candidate")
    return candidate


def order(stand_in, *fields, **more):
    stand_in.produce(stand_in.topics.control, encode(Control(*fields, **more)))


def test_matches_the_published_vectors(build):
    [report] = build.folder.glob("surefire-reports/TEST-*VectorsTest.xml")
    counts = ElementTree.parse(report).getroot().attrib
    assert int(counts["tests"]) > 0
    assert counts["failures"] == counts["errors"] == counts["skipped"] == "0", build.output


def test_its_onnx_runtime_has_no_telemetry_uploader(build):
    [jar] = build.folder.glob("lib/onnxruntime-*.jar")
    with zipfile.ZipFile(jar) as archive:
        libraries = [name for name in archive.namelist() if name.endswith("/libonnxruntime.so")]
        assert libraries
        assert not [name for name in libraries if b"events.data.microsoft.com" in archive.read(name)]


def test_java_agents_alone_teach_a_learner_cartpole_and_obey_its_operator(build, java, loop):
    agents = build.start_example(loop, 2)

    def gymnasium_return(onnx, episodes, seed):
        with closing(make_environments("CartPole-v1", episodes)) as environments:
            policy = Policy(model_of(1, onnx, Spaces.of((4,), 2)))
            return np.mean(greedy_returns(policy, environments, seed))

    def moved_on(status):
        assert all(agent.running for agent in agents), [agent.last_lines() for agent in agents]
        return status.updates and status.live_version > version + 3

    version = 0
    while True:
        status = loop.until(moved_on, "new versions")
        # Only some versions are tested, and the faster the learner, the more steps lie between them.
        assert status.stored < 600_000, "CartPole is still not solved"
        version = status.live_version
        onnx = loop.exported("--version", version)
        if gymnasium_return(onnx, 2, seed=0) >= 475 and gymnasium_return(onnx, 100, seed=1000) >= 475:
            break

    java.join(loop)
    loop.here("policies rollback", "--version", version - 1)
    java.until_version(version - 1)
    for agent in agents:
        assert agent.stop() == 143, agent.last_lines()
        assert "ERROR" not in agent.log.read_text()
    # The learner has seen no mask, so its model holds a constant in that input's place.
    assert "mask" not in [entry.name for entry in onnxruntime.InferenceSession(onnx).get_inputs()]
    for only in (0, 1):
        assert {java.choose([0, 0, 0.1, 1], [only == 0, only == 1]) for _ in range(5)} == {only}

    status = loop.until(lambda status: not status.lag, "the last steps")
    assert (status.rejected, status.missed) == (0, 0)
    assert len(set(loop.stored_steps()["version"])) > 3
    reports = loop.records(loop.topics.agents, AgentReport)
    assert {report.agent.partition("@")[0] for report in reports} >= {str(agent.process.pid) for agent in agents}


def test_threads_log_each_step_once_and_in_order_while_versions_change(java, stand_in):
    stand_in.publish()
    java.join(stand_in)
    ids = []
    with ThreadPoolExecutor(1) as pool:
        publishing = pool.submit(lambda: [stand_in.publish() for _ in range(20)])
        while java.state()["version"] < 21:
            ids += java.play(episodes=10, steps=10, observation=SEEN, threads=4)
        publishing.result()
    java.close()
    steps = stand_in.steps()
    assert java.state()["delivery"] == {"acknowledged": 10 * len(ids), "waiting": 0, "lost": 0}
    assert [batch.sequence for batch in stand_in.batches()] == list(range(len(stand_in.batches())))
    by_episode = steps[np.argsort(steps["episode"], kind="stable")]
    assert by_episode["episode"][::10].tolist() == sorted(ids)
    assert (by_episode["index"].reshape(-1, 10) == np.arange(10)).all()
    assert (steps["action"] == steps["version"] % 3).all()
    assert (steps["rollout"] == steps["version"]).all()
    wait_until(lambda: not [name for name in java.threads() if re.match("headrace|kafka", name)], java.threads)


def test_logged_probabilities_are_how_often_actions_are_taken(java, stand_in):
    stand_in.publish(exploration=0.3)
    java.join(stand_in)
    for mask, expected in [(None, [0.1, 0.8, 0.1]), ([True, True, False], [0.15, 0.85, 0])]:
        steps = played(java, stand_in, 400, 10, mask=mask)
        assert np.bincount(steps["action"], minlength=3) / 4000 == pytest.approx(expected, abs=0.025)
        assert steps["probability"] == pytest.approx(np.take(expected, steps["action"]))
        assert (steps["action"] == steps["reward"]).all()
        assert (steps["exploration"] == np.float32(0.3)).all()


def test_follows_a_canary_at_its_share_and_draws_each_segment_as_python_does(java, stand_in):
    live = stand_in.publish()
    java.join(stand_in)
    candidate = start_canary(java, stand_in, live, 0.2, segment_steps=2)
    steps = played(java, stand_in, 2000, 4)
    drawn = [draw_arm(candidate.version, 0.2, int(step["episode"]), int(step["index"]) // 2) for step in steps]
    assert steps["arm"].tolist() == drawn
    assert np.bincount(drawn)[[LIVE, CANDIDATE, COMPARED]] / 8000 == pytest.approx([0.3, 0.2, 0.5], abs=0.04)
    assert (steps["version"] == np.where(steps["arm"] == CANDIDATE, 2, 1)).all()
    assert (steps["action"] == steps["version"]).all()


def test_an_arm_lasts_from_a_segments_start_for_as_long_as_its_candidate(java, stand_in):
    def next_arms():
        java.advance(observation=SEEN)
        java.flush()
        return stand_in.steps()["arm"][-100:].tolist()

    live = stand_in.publish()
    java.join(stand_in)
    java.hold(episodes=100, observation=SEEN)
    assert set(next_arms()) == {LIVE}
    candidate = start_canary(java, stand_in, live, 0.25)
    assert set(next_arms()) == {LIVE}
    java.hold(episodes=100, observation=SEEN)
    assert set(drawn := next_arms()) == {LIVE, CANDIDATE, COMPARED}
    java.until_version(stand_in.publish(candidate=candidate, candidate_share=0.5).version)
    assert next_arms() == drawn
    start_canary(java, stand_in, live, 0.5)
    assert set(next_arms()) == {LIVE}


def test_an_operators_rollback_holds_with_no_learner_and_ends_the_canary(java, stand_in):
    first, second = stand_in.publish(), stand_in.publish()
    java.join(stand_in)
    start_canary(java, stand_in, second, 0.5)
    order(stand_in, 1, first, paused=True)
    java.until_version(1)
    assert set(played(java, stand_in, 100)[["version", "action", "arm"]].tolist()) == {(1, 1, LIVE)}
    java.close()
    stand_in.publish(control=1)
    java.join(stand_in)
    assert java.state()["version"] == 1
    order(stand_in, 2, first)
    java.until_version(stand_in.publish(control=2).version)


def test_joins_a_model_in_parts_and_keeps_it_when_later_ones_are_bad(java, stand_in):
    parts = stand_in.parts(serialised(linear_graph(2), padding=2_000_000))
    assert len(parts) == 3
    stand_in.roll_out(stand_in.send(parts))
    java.join(stand_in)
    assert java.choose() == 2

    outside, looping, foreign = linear_graph(), linear_graph(), linear_graph()
    outside.initializer[0].data_location = TensorProto.EXTERNAL
    looping.node.append(helper.make_node("If", ["c"], ["d"], then_branch=helper.make_graph([], "g", [], [])))
    looping.node[-1].attribute[0].g.node.append(helper.make_node("Loop", [], []))
    foreign.node[0].domain = "com.example"
    whole, large = stand_in.parts(), stand_in.parts(serialised(linear_graph(), padding=2_000_000))
    bad = {
        "hash differs": [replace(whole[0], model=whole[0].model + b"\0")],
        "part 1 is missing": [large[0], large[2]],
        "outside file": stand_in.parts(serialised(outside)),
        "Loop is not allowed": stand_in.parts(serialised(looping)),
        "com.example are not allowed": stand_in.parts(serialised(foreign)),
        "not an ONNX model": stand_in.parts(b"\xff\xff"),
        "other spaces": stand_in.parts(spaces=Spaces.of((5,), 3)),
        "invalid dimensions": stand_in.parts(serialised(linear_graph(size=5))),
    }
    for reason, records in bad.items():
        stand_in.roll_out(stand_in.send(records))
        java.until_problem(reason)
        assert reason in java.log
    stand_in.roll_out(VersionRef(99, 9999))
    java.until_problem("version 99 is not yet whole")
    stand_in.publish(exploration=2.0)
    java.until_problem("out of range")
    assert (java.state()["version"], java.choose()) == (1, 2)
    java.until_version(stand_in.publish().version)
    wait_until(lambda: not java.state()["problem"], "the problem to clear")


def test_ignores_an_earlier_learner_and_follows_topics_that_are_made_again(java, stand_in):
    stand_in.publish()
    stand_in.publish(epoch=2)
    stand_in.publish(epoch=1)
    java.join(stand_in)
    assert played(java, stand_in, 1)["version"].tolist() == [2]
    stand_in.recreate()
    stand_in.publish(serialised(linear_graph(0)))
    java.until_version(1)
    assert played(java, stand_in, 1)["action"].tolist() == [0]


def test_a_baseline_serves_until_a_version_is_proven_and_after_a_rollback_to_it(java, stand_in):
    live = stand_in.publish(exploration=0.9, proven=False)
    java.join(stand_in, baseline=0)
    steps = played(java, stand_in, 200)
    assert set(steps[["version", "arm"]].tolist()) == {(0, BASELINE)}
    assert steps["probability"] == pytest.approx(0.05 / 3 + 0.95 * (steps["action"] == 0))
    start_canary(java, stand_in, live, 0.25, proven=False)
    assert set(played(java, stand_in, 200)[["version", "arm"]].tolist()) == {
        (0, BASELINE),
        (0, COMPARED),
        (2, CANDIDATE),
    }
    stand_in.roll_out(live)
    java.until_version(1)
    order(stand_in, 1, NO_VERSION, paused=True)
    java.until_version(0)


def test_with_no_baseline_it_logs_given_actions_on_version_0_and_never_goes_back_there(java, stand_in):
    stand_in.roll_out(NO_VERSION)
    java.join(stand_in)
    with pytest.raises(JavaError, match="no version to act on"):
        java.choose()
    java.take(action=2, probability=0.5, mask=[False, True, True])
    java.applied(action=0)
    java.observe(observation=[0, 2, 0, 0], reward=1.5, truncated=True, mask=[True, False, False])
    java.flush()
    [step] = stand_in.steps()
    fields = ["action", "applied", "probability", "version", "arm", "reward", "terminated", "truncated"]
    assert step[fields].tolist() == (2, 0, 0.5, 0, BASELINE, 1.5, 0, 1)
    assert (step["mask"], step["next_mask"], step["next_observation"][1]) == (0b110, 0b001, 2)
    live = stand_in.publish()
    java.until_version(1)
    start_canary(java, stand_in, live, 0.5)
    stand_in.roll_out(NO_VERSION)
    java.until_problem("this agent has none")
    assert set(played(java, stand_in, 50)["version"]) == {1}


def test_takes_a_dict_and_explores_a_box_with_its_true_density(java, cluster):
    observation = [Space("box", "uint8", (2, 2), key="camera"), Space("box", "float64", key="watts")]
    spaces = Spaces.checked(observation, Space("box", "float32", (1,), low=(0.0,), high=(10.0,)))
    graph = helper.make_graph(
        [
            helper.make_node("Cast", ["watts"], ["single"], to=TensorProto.FLOAT),
            helper.make_node("Unsqueeze", ["single", "axis"], ["action"]),
        ],
        "policy",
        [
            helper.make_tensor_value_info("camera", TensorProto.UINT8, ["batch", 2, 2]),
            helper.make_tensor_value_info("watts", TensorProto.DOUBLE, ["batch"]),
        ],
        [helper.make_tensor_value_info("action", TensorProto.FLOAT, ["batch", 1])],
        [numpy_helper.from_array(np.int64([1]), "axis")],
    )
    with StandIn(cluster, spaces) as stand_in:
        stand_in.publish(serialised(graph), exploration=0.2)
        java.join(stand_in)
        java.play(episodes=100, steps=10, observation={"camera": [0, 1, 128, 255], "watts": [9.5]})
        java.flush()
        steps = stand_in.steps()
    assert (steps["next_observation"]["camera"] == [[0, 1], [128, 255]]).all()
    assert np.quantile(steps["action"], [0, 0.5, 1]) == pytest.approx([7.5, 8.75, 10], abs=0.15)
    assert steps["probability"] == pytest.approx(10 / 2.5)
    with pytest.raises(JavaError, match=r"observation\[camera\]: expected whole numbers from 0 to 255, got 0.5"):
        java.episode(observation={"camera": [0, 0.5, 0, 0], "watts": [1]})
    with pytest.raises(JavaError, match=r"chose \[11.0\], not values from"):
        java.choose({"camera": [0, 0, 0, 0], "watts": [11]})


def test_wrong_input_is_named_and_leaves_the_episode_as_it_was(java, stand_in):
    def refused(message, call, **arguments):
        with pytest.raises(JavaError, match=re.escape(message)):
            call(**arguments)

    stand_in.publish()
    java.join(stand_in)
    refused("observation: expected 4 values, got 1", java.episode, observation=[1])
    refused("expected plain values, got a Dict of [a]", java.episode, observation={"a": SEEN})
    java.episode(observation=SEEN)
    refused("observe: expected act() or take() first", java.observe, observation=SEEN)
    refused("mask: expected 3 flags, got 1", java.act, mask=[True])
    refused("mask: expected at least one allowed action", java.act, mask=[False] * 3)
    refused("action: expected an index from 0 to 2 that the mask allows", java.take, action=1, mask=[True, False, True])
    refused("probability: expected above 0 and at most 1", java.take, action=1, probability=0)
    java.act()
    refused("act: expected observe()", java.act)
    refused("applied: expected an index from 0 to 2, got 3", java.applied, action=3)
    refused("got NaN", java.observe, observation=["NaN", 0, 0, 0])
    refused("reward: expected a finite number", java.observe, observation=SEEN, reward=1e16)
    java.observe(observation=SEEN, terminated=True)
    refused("the episode has ended", java.act)
    java.close()
    refused("the agent is closed", java.episode, observation=SEEN)
    assert stand_in.steps()[["index", "action"]].tolist() == [(0, 1)]


def test_a_start_that_fails_says_why(java, stand_in):
    def fails(reason, **options):
        # An agent that gives up before Kafka has answered cannot know the reason, so each try waits longer.
        for seconds in (0.3, 2, 8, 30):
            with pytest.raises(JavaError) as raised:
                java.start(kafka={"bootstrap.servers": stand_in.cluster.bootstrap_servers}, seconds=seconds, **options)
            if reason in str(raised.value):
                return
        raise raised.value

    name = stand_in.topics.name
    fails("name: expected 1 to 200 letters", name="a b")
    fails("there is no topic absent.rollout", name="absent")
    fails("has not published", name=name)
    stand_in.spaces = Spaces.checked([Space("box", "float16", (4,))], Space.discrete(3))
    stand_in.publish()
    fails("does not support dtype float16", name=name)
    stand_in.produce(stand_in.topics.rollout, b"\0\0\0\0\1\2")
    fails("starts with byte 0, as in a schema registry's framing", name=name)
    with pytest.raises(JavaError, match=r"cannot start: .*security.protocol"):
        java.join(stand_in, {"bootstrap.servers": stand_in.cluster.bootstrap_servers, "security.protocol": "none"})


def test_steps_that_kafka_refuses_are_kept_and_every_loss_is_reported(java, stand_in):
    stand_in.publish()
    java.join(
        stand_in, {"bootstrap.servers": stand_in.cluster.bootstrap_servers, "max.request.size": 200}, buffer=2**20
    )
    [beat] = wait_until(lambda: read_topic(stand_in.cluster, stand_in.topics.agents)[:1], "a heartbeat")
    assert decode(beat.value(), AgentReport) == AgentReport("java", 1, 1, None, 0, 0)
    java.play(episodes=500, steps=10, observation=SEEN)
    wait_until(lambda: "RecordTooLargeException" in java.log, "the error")
    with pytest.raises(JavaError, match=r"UnavailableException: .* are kept: .*RecordTooLargeException"):
        java.flush(seconds=0.1)
    delivery = java.state()["delivery"]
    assert delivery["waiting"] + delivery["lost"] == 5000 > delivery["lost"] > 0
    assert "dropping new steps" in java.log
    with pytest.raises(JavaError, match="5000 steps were lost"):
        java.close(seconds=0.1)
