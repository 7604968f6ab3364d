import pytest
from msgspec.structs import fields

from headrace_agents import Pacer, UnavailableError
from headrace_schemas.records import PartitionOffset, Status, encode
from tests.support.waiting import wait_until

A = [1, 0, 0, 0]


@pytest.fixture
def pacer(stand_in, agent):
    with Pacer(agent) as made:
        yield made


def report(stand_in, stored, wanted, offset, state="waiting"):
    values = {field.name: 0 for field in fields(Status) if field.required} | {
        "reason": "",
        "alerts": (),
        "device": "cpu",
        "reward_terms": {},
        "joined": {},
        "rollout": "",
        "canary": {},
    }
    values |= {"state": state, "stored": stored, "wanted": wanted, "offsets": (PartitionOffset(0, offset),)}
    stand_in.produce(stand_in.topics.status, encode(Status(**values)))


def test_steps_are_granted_once_and_only_by_a_running_learner(stand_in, agent, pacer):
    assert pacer.allowance() == 0
    report(stand_in, stored=0, wanted=10, offset=0)
    assert wait_until(pacer.allowance, "the first grant") == 10

    agent.episode(A).record_many([0] * 10, [A] * 10, [0] * 10)
    agent.flush()
    assert pacer.allowance() == 0
    report(stand_in, stored=10, wanted=14, offset=1)
    assert wait_until(pacer.allowance, "the second grant") == 4

    report(stand_in, stored=10, wanted=14, offset=1, state="stopped")
    wait_until(lambda: pacer.allowance() == 0, "the grant to end")


def test_a_new_loop_under_the_same_name_grants_steps(stand_in, agent, pacer):
    agent.episode(A).record(0, A, 0)
    report(stand_in, stored=1, wanted=4, offset=1)
    assert wait_until(pacer.allowance, "the old loop's grant") == 3
    stand_in.recreate()
    report(stand_in, stored=0, wanted=10, offset=0)
    wait_until(lambda: pacer.allowance() == 10, "the new loop's grant", 30)


def test_nothing_is_granted_without_a_status_topic(stand_in, agent):
    admin = stand_in.cluster.admin()
    admin.delete_topics([stand_in.topics.status])[stand_in.topics.status].result(30)
    with Pacer(agent) as pacer:
        assert pacer.allowance() == 0


def test_wait_lets_the_granted_steps_through_and_then_says_why_not(stand_in, agent, pacer):
    report(stand_in, stored=0, wanted=2, offset=0)
    for _ in range(2):
        pacer.wait(30)
        agent.episode(A).record(0, A, 0)
    with pytest.raises(UnavailableError, match="the learner has asked for no steps in 0 s"):
        pacer.wait(0)
