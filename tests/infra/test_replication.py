import threading
from itertools import count

from confluent_kafka.admin import ConfigResource

from tests.support.clusters import three_brokers
from tests.support.loop import Loop
from tests.support.waiting import wait_until


def test_three_brokers_lose_their_leader_under_load_and_every_step_is_stored_once(tmp_path):
    with (
        three_brokers(tmp_path) as brokers,
        Loop(tmp_path, ",".join(broker.bootstrap_servers for broker in brokers.values())) as loop,
    ):
        admin, topic = loop.cluster.admin(), loop.topics.transitions
        wait_until(lambda: len(admin.list_topics(timeout=30).brokers) == 3, "all three brokers")
        loop.configure(kafka={"partitions": 1}, training={"replay_ratio": 0.01}, rollout={"interval_seconds": 1})
        loop.start()
        [settings] = admin.describe_configs([ConfigResource("topic", topic)]).values()
        assert settings.result(30)["min.insync.replicas"].value == "2"
        before = admin.list_topics(topic, timeout=30).topics[topic].partitions[0]
        assert len(before.replicas) == 3

        agent, stop, numbers = loop.agent(), threading.Event(), count()

        def act():
            """Each step's reward is its number."""
            while not stop.wait(0.01):
                episode = agent.episode([0, 0, 0, 0])
                for index in range(20):
                    episode.act()
                    episode.observe([index, 0, 0, 0], next(numbers), terminated=index == 19)

        (load := threading.Thread(target=act)).start()
        try:
            loop.until(lambda status: status.stored > 2000, "steps before the failure")
            brokers[before.leader].child.process.kill()
            brokers[before.leader].child.process.wait()
            taken, version = sum(agent.delivery), agent.version
            loop.until(lambda status: status.stored > taken + 2000, "steps from after the failure")
            wait_until(lambda: agent.version > version + 1, "versions from after the failure", 120)
        finally:
            stop.set()
            load.join()
        total = next(numbers)
        assert agent.close(60) == (total, 0, 0)
        status = loop.until(lambda status: status.stored >= total, "every step")

        assert admin.list_topics(topic, timeout=30).topics[topic].partitions[0].leader != before.leader
        assert (status.stored, status.missed, status.rejected) == (total, 0, 0)
        assert sorted(loop.stored_steps()["reward"]) == list(range(total))
