import uuid
from collections import Counter

import numpy as np
import pytest

from headrace_agents import HeadraceError
from headrace_schemas.decisions import Decided, Outcome, encode_events, shard_of
from headrace_schemas.records import now_micros
from headrace_schemas.transitions import MAX_MESSAGE_BYTES
from tests.agents.test_wrong_input import assert_each_refused
from tests.support.publisher import StandIn, read_topic
from tests.support.scripts import run_script
from tests.support.waiting import wait_until

A = [1, 0, 0, 0]


@pytest.fixture
def stand_in(cluster):
    """Version 1 chooses action 1 for A, and decisions explore at 0.3."""
    with StandIn(cluster, decision_exploration=0.3) as made:
        made.live = made.publish()
        yield made


def outcomes(stand_in):
    return [(events.agent, outcome) for events in stand_in.events() for outcome in events.outcomes]


def test_a_retry_gets_the_same_action_on_any_replica_with_the_same_version(stand_in, agent):
    first = [agent.decide(A, id=number) for number in range(2000)]
    stand_in.roll_out(stand_in.live, exploration=0.9)
    other = stand_in.agent(seed=1)
    wait_until(lambda: other.exploration == 0.9, "another level for episodes")

    assert other.answer([other.question(A, id=str(number)) for number in range(2000)]) == first
    shares = Counter((decision.action, round(decision.probability, 6)) for decision in first)
    assert {key: count / 2000 for key, count in shares.items()} == pytest.approx(
        {(0, 0.1): 0.1, (1, 0.8): 0.8, (2, 0.1): 0.1}, abs=0.025
    )
    made_up = agent.decide(A)
    assert other.decide(A, id=made_up.id) == made_up != agent.decide(A)


def test_events_go_to_the_shard_of_their_id_beside_ordinary_steps(stand_in, agent):
    name = uuid.UUID(int=5)
    decision = agent.decide(A, id=name, episode_id="émile")
    agent.reward(name, True)
    agent.applied(decision.id, np.int64(2))
    agent.end("émile", A, truncated=True)
    agent.episode(A).record(0, A, 0)
    agent.flush()

    assert (agent.delivery.acknowledged, len(stand_in.steps()), list(agent.offsets)) == (5, 1, [0])
    partitions = {message.partition() for message in read_topic(stand_in.cluster, stand_in.topics.decisions)}
    assert partitions == {shard_of(str(name)), shard_of("émile")}
    assert [(outcome.reward, outcome.applied) for _, outcome in outcomes(stand_in)] == [(1, None), (None, 2)]


def test_a_reward_needs_no_policy_and_keeps_its_sender_and_time(stand_in):
    source = """
        with connect(policy=False, agent_id="billing") as agent:
            agent.reward("order-7", 2.5, reward_id=1)
        print({"onnxruntime", "onnx", "torch"} & set(sys.modules))
    """
    before = now_micros()
    assert run_script(stand_in, source).stdout == "set()\n"
    [(sender, outcome)] = outcomes(stand_in)
    assert (sender, outcome.decision, outcome.id, outcome.reward) == ("billing", "order-7", "1", 2.5)
    assert before < outcome.time < now_micros()
    with pytest.raises(HeadraceError, match="policy=False"):
        stand_in.agent(policy=False).decide(A)


def test_rewards_made_before_the_loop_exists_wait_in_the_spool(cluster):
    with StandIn(cluster) as stand_in:
        early = stand_in.agent(policy=False)
        early.reward(1, 1.0)
        assert early.close(0).waiting == 1
        stand_in.decision_exploration = 0.1
        stand_in.create()
        stand_in.agent(policy=False).flush()
        assert [outcome.decision for _, outcome in outcomes(stand_in)] == ["1"]


def test_wrong_input_is_refused_and_nothing_is_sent(stand_in, agent):
    names = [
        ("", "''"),
        ("a\nb", "a\\nb"),
        ("x" * 201, "xxx"),
        (1.5, "1.5"),
        (True, "True"),
        (b"a", "b'a'"),
        ("\ud800", "ud800"),
    ]
    cases = [(field, *name) for field in ("id", "episode_id") for name in names]
    assert_each_refused(
        agent.decide, {"observation": A}, [*cases, ("observation", [1], "shape"), ("mask", [0] * 3, "all 3")]
    )
    cases = [("decision_id", None, "None"), ("reward_id", "", "''"), ("reward", np.nan, "nan"), ("sender", "", "''")]
    assert_each_refused(agent.reward, {"decision_id": 1, "reward": 1}, cases)
    assert_each_refused(agent.applied, {"decision_id": 1}, [("action", 3, "3"), ("action", 0.5, "0.5")])
    assert_each_refused(
        stand_in.agent(policy=False).applied, {"decision_id": 1}, [("action", [np.inf], "inf"), ("action", "a", "a")]
    )
    assert_each_refused(agent.end, {"episode_id": 1}, [("observation", [1], "shape"), ("truncated", "no", "no")])
    assert_each_refused(agent.answer, {}, [("questions", [A], "[1, 0")])
    assert agent.close() == (0, 0, 0)


@pytest.mark.parametrize(
    "event",
    [Decided("🙂" * 200, "🙂" * 200, bytes(400_100)), Outcome("🙂" * 200, "🙂" * 200, 2**62, 1.0, None, "🙂" * 200)],
)
def test_full_messages_fit_kafkas_limit(event):
    count = 5 if isinstance(event, Decided) else 800
    messages = list(encode_events([event] * count, "🙂" * 200))
    assert (len(messages), sum(size for _, size, _ in messages)) == (3, count)
    assert max(len(value) for value, _, _ in messages) < MAX_MESSAGE_BYTES - 1000
