import asyncio
import json
import socket

import pytest

from headrace_agents import Agent, HeadraceError, UnavailableError
from tests.support.publisher import StandIn, assert_start_fails
from tests.support.scripts import run_script

A = [1, 0, 0, 0]


def test_a_wrong_address_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=f"no answer from Kafka at {address}"):
            Agent("pricing", address, timeout_seconds=0.2)


def test_a_missing_topic_is_named(cluster):
    assert_start_fails("misspelt", cluster, "has no topic misspelt.rollout. Check the name")
    assert "misspelt.rollout" not in cluster.admin().list_topics(timeout=10).topics


def test_a_loop_without_a_policy_says_so(cluster):
    with StandIn(cluster) as stand_in:
        assert_start_fails(stand_in.topics.name, cluster, "has not published one yet")


def test_an_unusable_state_folder_is_named(stand_in, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(HeadraceError, match=r"cannot keep a spool in .*Set state_dir"):
        stand_in.agent(state_dir=tmp_path / "file")


def test_close_delivers_and_then_refuses_further_steps(stand_in, agent):
    ready, acted = agent.episode(A), agent.episode(A)
    acted.act()
    ready.record(0, A, 1)
    assert agent.close() == agent.close() == agent.delivery == (1, 0, 0)
    calls = [
        lambda: agent.episode(A),
        lambda: agent.act([ready]),
        ready.act,
        lambda: ready.record(0, A, 2),
        lambda: acted.observe(A, 2),
    ]
    for call in calls:
        with pytest.raises(HeadraceError, match="the agent is closed"):
            call()
    assert stand_in.steps()["reward"].tolist() == [1]


def test_a_program_that_never_closes_its_agent_delivers_and_loads_no_torch(stand_in):
    result = run_script(
        stand_in,
        """
        import gc
        record(connect(), range(100))
        gc.collect()
        print(sorted({"torch", "rocksdict"} & set(sys.modules)))
        """,
    )
    assert (result.stdout, result.stderr) == ("[]\n", "")
    assert stand_in.steps()["reward"].tolist() == list(range(100))


def test_close_releases_threads_and_descriptors(stand_in):
    source = """
        import gc, json, psutil, time
        gc.disable()
        process, kept = psutil.Process(), []
        def use():
            with connect() as agent:
                record(agent, [1])
            kept.append(agent)
        def held():
            return [process.num_threads(), process.num_fds()]
        import onnx
        before = held()
        for _ in range(3):
            use()
        deadline = time.monotonic() + 20
        while held() != before and time.monotonic() < deadline:
            time.sleep(0.02)
        print(json.dumps([before, held()]))
    """
    before, after = json.loads(run_script(stand_in, source).stdout)
    assert after == before
    assert len(stand_in.steps()) == 3


def test_a_signal_handler_may_close_the_agent(stand_in):
    source = """
        import itertools, signal
        from headrace_agents import HeadraceError
        agent = connect()
        def close(_, frame):
            if frame.f_code.co_name == "add":
                signal.setitimer(signal.ITIMER_REAL, 0)
                print(*agent.close())
        signal.signal(signal.SIGALRM, close)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        try:
            record(agent, itertools.count())
        except HeadraceError as error:
            print(error)
    """
    assert run_script(stand_in, source).stdout == f"{len(stand_in.steps())} 0 0\nthe agent is closed\n"


def test_a_signal_handler_may_close_agents_while_a_report_holds_the_lock_of_one(stand_in):
    source = """
        import signal
        from headrace_agents import HeadraceError
        agent, other = connect(policy=False), connect()
        record(other, range(3))
        def close(*_):
            if agent._parts.sender._lock._is_owned():
                signal.setitimer(signal.ITIMER_REAL, 0)
                print(*other.close(), agent.close(0).lost)
        signal.signal(signal.SIGALRM, close)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        try:
            while True:
                agent.reward("decision", 1.0)
        except HeadraceError as error:
            print(error)
    """
    assert run_script(stand_in, source).stdout == "3 0 0 0\nthe agent is closed\n"


def test_tasks_of_one_event_loop_share_an_agent(stand_in):
    async def play(agent, reward):
        episode = agent.episode(A)
        for _ in range(10):
            episode.act()
            await asyncio.sleep(0)
            episode.observe(A, reward)
        await agent.aflush()

    async def main():
        async with await asyncio.to_thread(stand_in.agent) as agent:
            await asyncio.gather(*[play(agent, reward) for reward in range(20)])
            assert agent.delivery == (200, 0, 0)
            agent.episode(A).record(0, A, 20)

    asyncio.run(main())
    assert sorted(stand_in.steps()["reward"]) == [*sorted(list(range(20)) * 10), 20]
