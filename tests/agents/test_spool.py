import os

import numpy as np
import pytest
from confluent_kafka import KafkaError, KafkaException

from headrace_agents import DeliveryError
from headrace_agents import courier as courier_module
from headrace_agents import sender as sender_module
from headrace_agents.courier import Courier
from headrace_agents.policy import Policy
from headrace_agents.serving import Applied, PolicyCache
from headrace_agents.spool import Sealed, Spool, message_name
from headrace_schemas.records import Rollout, VersionRef
from headrace_schemas.transitions import TransitionCodec
from tests.support.publisher import SPACES, model_of
from tests.support.waiting import wait_until

A = [1, 0, 0, 0]


@pytest.fixture
def root(agent, tmp_path):
    """Where the spools of `agent` and its like are."""
    return next(tmp_path.glob("agent-state/*/spool"))


def leave_behind(root, rewards):
    """A spool that is still locked, with one file for each reward."""
    spool, codec, producer = Spool(root, 2**20), TransitionCodec(SPACES), os.urandom(16)
    for sequence, reward in enumerate(rewards):
        steps = np.zeros(1, codec.dtype)
        steps["reward"] = reward
        value, _ = next(codec.encode(steps, producer, sequence, "earlier"))
        spool.write(message_name(sequence, producer, sequence, 1), Sealed(producer, value, {}))
    return spool, sorted(spool.folder.iterdir())


def fail(*_):
    raise RuntimeError("injected")


def test_damaged_files_are_lost_loudly_and_newer_ones_are_kept(stand_in, agent, root, errors):
    agent.close()
    spool, files = leave_behind(root, range(5))
    files[1].write_bytes(files[1].read_bytes()[:-3])
    files[2].write_bytes(b"")
    newer = files[3].read_bytes().replace(b"headrace spool 1", b"headrace spool 2")
    files[3].write_bytes(newer)
    (spool.folder / "named-by-a-later-release").write_bytes(b"data")
    (spool.folder / ".half-written.tmp").touch()
    spool.release()

    successor = stand_in.agent()
    with pytest.raises(DeliveryError, match="2 steps were lost"):
        successor.flush()
    assert successor.close() == (2, 1, 2)
    assert stand_in.steps()["reward"].tolist() == [0, 4]
    assert errors().count("is damaged") == 2
    assert "spool format 2" in errors()
    assert sorted(file.read_bytes() for file in root.glob("*/*")) == [b"data", newer]


def test_a_message_whose_acknowledgement_was_lost_is_sent_again_unchanged(stand_in, agent, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Courier, "_delivered", lambda *_: None)
        agent.episode(A).record(0, A, 1)
        wait_until(stand_in.messages, "the first copy")
        assert agent.close(0) == (0, 1, 0)
    assert stand_in.agent().close() == (1, 0, 0)
    first, second = stand_in.messages()
    assert (first.key(), first.value()) == (second.key(), second.value())


def test_a_producer_that_fails_for_good_is_replaced(stand_in, agent, monkeypatch):
    def fail_once(_):
        monkeypatch.setattr(Courier, "_send", send)
        raise KafkaException(KafkaError(KafkaError._FATAL))

    send, connect, connections = Courier._send, Courier._connect, []
    monkeypatch.setattr(Courier, "_connect", lambda courier: connections.append(courier) or connect(courier))
    agent.episode(A).record(0, A, 1)
    monkeypatch.setattr(Courier, "_send", fail_once)
    wait_until(lambda: connections, "a new producer")
    assert agent.close() == (1, 0, 0)
    assert stand_in.steps()["reward"].tolist() == [1]


def test_a_spool_is_taken_over_only_once_its_owner_has_gone(root):
    owner, files = leave_behind(root, [1, 2])
    other = Spool(root, 2**20)
    assert other.adopt() == []
    owner.release()
    assert other.adopt() == [file.name for file in files]
    assert not owner.folder.exists()
    other.release()


def test_a_busy_agent_sends_what_another_left(stand_in, agent, root, monkeypatch):
    monkeypatch.setattr(sender_module, "_ADOPT_SECONDS", 0.1)
    monkeypatch.setattr(Courier, "busy", True)
    monkeypatch.setattr(Courier, "stalled", False)
    leave_behind(root, [7])[0].release()
    wait_until(lambda: agent.delivery.acknowledged, "the spool to be taken over")
    assert stand_in.steps()["reward"].tolist() == [7]


def test_a_failure_in_sealing_is_counted_and_sending_goes_on(stand_in, agent, errors, monkeypatch):
    episode = agent.episode(A)
    with monkeypatch.context() as patch:
        patch.setattr(TransitionCodec, "encode", fail)
        episode.record(0, A, 1)
        with pytest.raises(DeliveryError, match="1 steps were lost"):
            agent.flush()
    episode.record(0, A, 2)
    assert agent.close() == (1, 0, 1)
    assert "unexpected failure in sending steps" in errors()
    assert stand_in.steps()["reward"].tolist() == [2]


def test_a_failure_in_sending_loses_nothing(stand_in, agent, root, errors, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Courier, "_send", fail)
        agent.episode(A).record(0, A, 1)
        wait_until(lambda: list(root.glob("*/[0-9]*")), "the step to reach the disk")
    agent.flush()
    assert "unexpected failure in sending steps" in errors()
    assert stand_in.steps()["reward"].tolist() == [1]


def test_no_call_hangs_when_sending_and_spooling_both_fail(agent, errors, monkeypatch):
    monkeypatch.setattr(Courier, "_send", fail)
    monkeypatch.setattr(Spool, "write", fail)
    monkeypatch.setattr(courier_module, "MEMORY_BYTES", 10_000)
    monkeypatch.setattr(sender_module, "_UNSEALED_BYTES", 10_000)
    episode = agent.episode(A)
    for _ in range(10):
        episode.record_many([0] * 200, [A] * 200, [0] * 200)
    with pytest.raises(DeliveryError):
        agent.flush(0.1)
    assert agent.close(0) == (0, 0, 2000)
    assert "injected" in errors()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: data[:-1], "is damaged"),
        (lambda data: b"", "is damaged"),
        (lambda data: data.replace(b"policy-cache 1", b"policy-cache 2"), "policy-cache format 2"),
    ],
)
def test_an_unusable_cached_policy_is_refused_by_name(tmp_path, errors, damage, reason):
    path = tmp_path / "policy"
    rollout = Rollout(1, 9, VersionRef(4, 0), 0.25, 0, 0, SPACES)
    PolicyCache(path).save(Applied(rollout, Policy(model_of(4))))
    loaded = PolicyCache(path).load()
    assert (loaded.live.version, loaded.rollout) == (4, rollout)
    path.write_bytes(damage(path.read_bytes()))
    assert PolicyCache(path).load() is None
    assert reason in errors()
    assert str(path) in errors()
