"""Two joiners are killed at random, some with their disks, while a ledger follows every decision."""

import argparse
import shutil
import threading

import numpy as np

from headrace_learner.join.progress import Progress
from headrace_schemas.transitions import TransitionCodec
from tests.support.loop import HEADRACE, running_loop
from tests.support.publisher import read_topic
from tests.support.waiting import wait_until

_WINDOW_SECONDS, _EPISODE_STEPS = 3, 5


def transitions_of(loop):
    """Straight from the topic, so that no duplicate is dropped on the way."""
    codec = TransitionCodec(loop.settings.spaces.resolve())
    rows = [codec.decode(message.value()).rows for message in read_topic(loop.cluster, loop.topics.transitions)]
    return np.frombuffer(b"".join(rows), codec.dtype)


def _send(agent, numbers):
    """Decision n is paid n, in two rewards, unless n is a multiple of 7. Every other ten are two episodes."""
    for start in range(0, len(numbers), 500):
        some = numbers[start : start + 500]
        episodes = [number // _EPISODE_STEPS if number // 10 % 2 else None for number in some]
        agent.answer([agent.question([n, 0, 0, 0], id=n, episode_id=e) for n, e in zip(some, episodes, strict=True)])
        for number, episode in zip(some, episodes, strict=True):
            if number % 7:
                agent.reward(number, number - 1, reward_id="a")
                agent.reward(number, 1, reward_id="b")
            if number % 11 == 0:
                agent.decide([number, 0, 0, 0], id=number, episode_id=episode)
                agent.reward(number, 1 if number % 7 else 0, reward_id="b")
            if episode is not None and number % _EPISODE_STEPS == _EPISODE_STEPS - 1:
                agent.end(episode)
        agent.flush()


def check_ledger(loop, decisions, kills, seed):
    """Each kill comes at a random moment while a share of the decisions is being sent, after fresh progress."""
    loop.configure(rewards={"window_seconds": _WINDOW_SECONDS, "quiet_seconds": 600}, training={"replay_ratio": 0})
    loop.here("learn", "--until-idle", "--no-join")
    agent, random = loop.agent(), np.random.default_rng(seed)

    def start(place):
        return loop.spawn(f"joiner-{place}", ["env", f"HEADRACE_DATA_DIR=disk-{place}", *HEADRACE, "join", loop.config])

    def counts():
        return Progress.read(loop.cluster, loop.topics).counts

    joiners = [start(0), start(1)]
    for share in np.array_split(np.arange(decisions).reshape(-1, 10), kills):
        numbers, place = share.ravel().tolist(), int(random.integers(2))
        sending = threading.Thread(target=_send, args=[agent, numbers])
        sending.start()
        reached = numbers[0] + random.uniform(0.05, 0.9) * len(numbers)
        wait_until(lambda reached=reached: counts()["decisions"] > reached, "fresh progress", 120)
        assert joiners[place].running, joiners[place].last_lines()
        joiners[place].process.kill()
        joiners[place].process.wait()
        if random.random() < 0.5:
            shutil.rmtree(loop.folder / f"disk-{place}", ignore_errors=True)
        joiners[place] = start(place)
        sending.join()
    wait_until(lambda: counts()["transitions"] >= decisions, counts, 180)
    for joiner in joiners:
        joiner.stop()

    steps = transitions_of(loop)
    steps = steps[np.argsort(steps["observation"][:, 0])]
    numbers = np.arange(decisions)
    assert steps["observation"][:, 0].tolist() == numbers.tolist()
    assert (steps["reward"] == numbers * (numbers % 7 != 0)).all()
    index = np.where(numbers // 10 % 2, numbers % _EPISODE_STEPS, 0)
    last = (numbers // 10 % 2 == 0) | (index == _EPISODE_STEPS - 1)
    assert (steps["index"] == index).all()
    assert (steps["terminated"] == last).all()
    assert (steps["next_observation"][:, 0] == numbers + ~last).all()
    return counts()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with running_loop() as running:
        running.stop()
        print(check_ledger(running, 100_000, options.kills, options.seed))
