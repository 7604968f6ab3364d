import numpy as np
import pytest
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from headrace_agents import HeadraceError
from headrace_agents.policy import Policy
from headrace_schemas.errors import MalformedError
from headrace_schemas.records import VersionRef, encode
from headrace_schemas.spaces import Spaces
from tests.support.publisher import assert_start_fails, linear_graph, model_of, serialised
from tests.support.waiting import wait_until

A = [1, 0, 0, 0]


def large(shift):
    return serialised(linear_graph(shift), padding=2_000_000)


def outside(place):
    """A model whose weights are in `weights.bin`, in the working folder."""
    graph = linear_graph()
    weights = TensorProto(name="weights", data_type=TensorProto.FLOAT, dims=[4, 3], data_location=TensorProto.EXTERNAL)
    weights.external_data.add(key="location", value="weights.bin")
    del graph.initializer[:]
    if place == "initializer":
        graph.initializer.append(weights)
    elif place == "attribute":
        graph.node.insert(0, helper.make_node("Constant", [], ["weights"], value=weights))
    else:
        weights.name = "inner"
        output = helper.make_tensor_value_info("copy", TensorProto.FLOAT, [4, 3])
        branch = helper.make_graph([helper.make_node("Identity", ["inner"], ["copy"])], "if", [], [output], [weights])
        graph.initializer.append(numpy_helper.from_array(np.array(True), "yes"))
        graph.node.insert(0, helper.make_node("If", ["yes"], ["weights"], then_branch=branch, else_branch=branch))
    return serialised(graph)


def test_a_swap_applies_at_the_next_act_and_so_does_a_rollback(stand_in, agent):
    episode, served = agent.episode(A), []

    def step():
        served.append((episode.act(), episode.version))
        episode.observe(A, 0)

    step()
    second = stand_in.swap(agent)
    step()
    stand_in.swap(agent)
    step()
    stand_in.roll_out(second)
    wait_until(lambda: agent.version == 2, "the rollback")
    step()
    assert served == [(1, 1), (2, 2), (0, 3), (2, 2)]
    stand_in.roll_out(second, exploration=0.5)
    wait_until(lambda: agent.exploration == 0.5, "the new exploration level")


def test_a_lower_epoch_is_ignored(stand_in, agent, errors):
    stand_in.swap(agent, epoch=5)
    stand_in.publish(epoch=4)
    # Once a refused record behind it is logged, the lower one has had its chance.
    stand_in.publish(exploration=7, epoch=5)
    wait_until(lambda: "exploration 7" in errors(), "the refusal")
    assert agent.version == 2
    stand_in.swap(agent, epoch=6)


def test_garbage_on_both_topics_is_skipped(stand_in, agent):
    parts = stand_in.parts(large(2))
    assert len(parts) == 3
    live = stand_in.send(parts[:1])
    garbage = [None, b"", b"junk", encode(parts[0])[:50]]
    for value in garbage:
        stand_in.produce(stand_in.topics.policies, value)
    stand_in.send(parts[1:])
    stand_in.roll_out(live, headers={"traceparent": b"\xff", "empty": None})
    for value in garbage * 3:
        stand_in.produce(stand_in.topics.rollout, value)
    wait_until(lambda: agent.version == 2, "the version in parts")
    assert agent.episode(A).act() == stand_in.agent().episode(A).act() == 2


def test_bad_versions_are_refused_and_the_last_good_one_is_kept(stand_in, agent, errors, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.bin").write_bytes(np.eye(4, 3, dtype=np.float32).tobytes())
    cases = [
        ("is corrupt", lambda: [replace(stand_in.parts()[0], model=b"other bytes")]),
        ("is incomplete", lambda: stand_in.parts(large(0))[:2]),
        ("is incomplete", lambda: stand_in.parts(large(0))[::2]),
        ("is above the limit", lambda: [replace(stand_in.parts()[0], parts=10_000)]),
        ("is refused", lambda: stand_in.parts(b"not a model")),
        ("is refused", lambda: stand_in.parts(serialised(linear_graph(batch=2)))),
        ("is refused", lambda: stand_in.parts(serialised(linear_graph(size=5)))),
        ("is for other spaces", lambda: stand_in.parts(serialised(linear_graph(size=5)), Spaces.of((5,), 3))),
        ("is refused: tensor 'weights' reads an outside file", lambda: stand_in.parts(outside("initializer"))),
        ("is refused: tensor 'weights' reads an outside file", lambda: stand_in.parts(outside("attribute"))),
        ("is refused: tensor 'inner' reads an outside file", lambda: stand_in.parts(outside("subgraph"))),
    ]
    for reason, make in cases:
        good = agent.version
        # From a higher epoch, which must not shut out the good versions that follow.
        bad = stand_in.roll_out(stand_in.send(make()), epoch=9)
        message = f"keeping version {good}: version {bad.version} {reason}"
        wait_until(lambda message=message: message in errors(), lambda message=message: f"{message}\n{errors()}", 20)
        assert (agent.version, agent.episode(A).act()) == (good, good % 3)
        stand_in.swap(agent)


@pytest.mark.parametrize("offset", [-1, 0, 2, 1000])
def test_a_rollout_of_a_missing_version_does_not_hold_up_later_ones(stand_in, agent, errors, offset):
    second = stand_in.send(stand_in.parts())
    stand_in.roll_out(VersionRef(99, offset), epoch=9)
    wait_until(lambda: "keeping version 1" in errors(), "the refusal")
    stand_in.roll_out(second)
    wait_until(lambda: agent.version == 2, "the good version", 20)


def test_a_version_that_arrives_after_its_rollout_is_applied(stand_in, agent, errors):
    stand_in.roll_out(VersionRef(2, 1))
    wait_until(lambda: "version 2 is not at offset 1" in errors(), "the first attempt")
    stand_in.send(stand_in.parts())
    wait_until(lambda: agent.version == 2, "the late version")


@pytest.mark.parametrize("rollouts", [1, 5])
def test_a_running_agent_follows_a_new_loop_under_the_same_name(stand_in, agent, rollouts):
    """The new version has the old one's number and offset, and the new log is shorter or longer than the old."""
    stand_in.roll_out(VersionRef(1, 0), exploration=0.5, epoch=7)
    wait_until(lambda: agent.exploration == 0.5, "the higher epoch")
    agent.episode(A).record(0, A, 1)
    agent.flush()

    stand_in.recreate()
    live = stand_in.send(stand_in.parts(serialised(linear_graph(2))))
    for _ in range(rollouts):
        stand_in.roll_out(live)
    wait_until(lambda: agent.exploration == 0, "the new loop's rollout", 30)
    assert agent.episode(A).act() == 2
    stand_in.swap(agent)
    agent.episode(A).record(0, A, 2)
    agent.flush()
    assert stand_in.steps()["reward"].tolist() == [2]


def test_a_new_agent_says_why_it_refuses_the_live_version(stand_in):
    stand_in.publish(b"not a model")
    assert_start_fails(stand_in.topics.name, stand_in.cluster, "version 2 is refused")


def test_an_action_outside_the_space_never_reaches_the_caller(stand_in, agent):
    graph = linear_graph()
    graph.initializer[0].CopyFrom(numpy_helper.from_array(np.eye(4, dtype=np.float32), "weights"))
    stand_in.swap(agent, serialised(graph))
    fine, odd = agent.episode(A), agent.episode([0, 0, 0, 1])
    for call in (odd.act, lambda: agent.act([fine, odd])):
        with pytest.raises(HeadraceError, match="version 2 chose 3"):
            call()
    assert fine.act() == 0


@pytest.mark.parametrize(("domain", "operator"), [("", "Loop"), ("com.example", "Custom")])
def test_operators_that_may_do_more_than_compute_are_refused(domain, operator):
    graph = linear_graph()
    graph.node.append(helper.make_node(operator, [], ["unused"], domain=domain))
    with pytest.raises(MalformedError, match=f"{operator} is not allowed"):
        Policy(model_of(1, serialised(graph)))
