"""Headrace's side of each row, and the bare Kafka round trip. Each function takes one measurement."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewTopic

from benchmarks.measuring import rounds_of, synthetic_steps, trainer_on
from benchmarks.onnx_returns import returns_of
from benchmarks.targets import FRESH_EPISODES, environments_of
from benchmarks.timing import STEP_FLOATS, made_up_errors, microseconds, store_rate, warm_rate
from headrace_agents.environments import spaces_of
from headrace_agents.policy import open_session
from headrace_infra.broker.jars import classpath
from headrace_infra.policies import read_version
from headrace_learner.settings import Settings
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import PolicyVersion, now_micros
from tests.support.loop import HEADRACE, running_loop
from tests.support.waiting import wait_until

_CARTPOLE = {"env": "CartPole-v1"}
_EPISODE_STEPS, _WARM_UP_VERSIONS = 500, 5
_PATIENCE_SECONDS = 120


def settings_for(env, recipe):
    """With every default filled in, for a peer to follow."""
    given = {"name": "bench", "spaces": {"env": env}, "rollout": {"strategy": "immediate"}} | recipe
    sections = {"algorithm", "replay", "training", "exploration"}
    return Settings.model_validate(given).resolved().model_dump(mode="json", include=sections)


def to_target(env, target, seed, cap):
    """`headrace demo`, with nothing in its cache but Kafka's jars."""
    with tempfile.TemporaryDirectory() as folder:
        (cache := Path(folder, "cache")).mkdir()
        (cache / "jars").symlink_to(classpath()[0].parent)
        empty = {"HEADRACE_CACHE_DIR": str(cache), "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}
        options = ["--env", env, "--target", target, "--seed", seed, "--max-seconds", cap, "--dir", Path(folder, "run")]
        command = [*HEADRACE, "demo", *map(str, options), "--strategy", "immediate", "--json"]
        started = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | empty)
        if "solved" not in (run := json.loads(done.stdout or "{}")):
            raise HeadraceError(f"the demo failed: {done.stderr[-1000:]}")
        result = {"steps": run["steps"], "start_and_stop_seconds": time.perf_counter() - started - run["seconds"]}
        if not run["solved"] or run["seconds"] > cap:
            return result | {"value": None}
        with closing(environments_of(env, FRESH_EPISODES)) as fresh:
            returns = returns_of(Path(run["policy"]).read_bytes(), fresh)
        return result | {"value": run["seconds"], "fresh_return": returns.mean()}


def updates(env, recipe, kernel, threads, rows, seconds):
    spaces, recipe = spaces_of(env), recipe | {"training": recipe.get("training", {}) | {"threads": threads}}
    trainer = trainer_on(synthetic_steps(spaces, rows), spaces, recipe, kernel=kernel)
    return {"value": warm_rate(rounds_of(trainer), seconds)}


def draws(rows, count, alpha, beta, seconds):
    spaces, random = spaces_of(_CARTPOLE["env"]), np.random.default_rng(0)
    replay = {"capacity": rows, "priority_exponent": alpha, "importance_exponent": beta}
    held = trainer_on(synthetic_steps(spaces, rows), spaces, {"replay": replay}).working_set
    held.prioritize(torch.arange(rows), torch.from_numpy(random.exponential(size=rows)).float())
    errors = made_up_errors(1, count)

    def work():
        slots, _ = held.draw(random.random((1, count)))
        held.prioritize(slots, torch.from_numpy(next(errors)))
        return count

    return {"value": warm_rate(work, seconds)}


def act(hidden, calls, swaps):
    """The median is of calls before training starts. The tail is of calls while it runs and versions are swapped in."""
    observation = np.ones(4, np.float32)
    with running_loop(spaces=_CARTPOLE, algorithm={"hidden": hidden}, training={"min_steps": calls + 1}) as loop:
        agent = loop.agent()

        def timed_episode():
            episode = agent.episode(observation)
            return microseconds(lambda: (episode.act(), episode.observe(observation, 1.0)), _EPISODE_STEPS)

        def until_versions(count):
            seen, deadline = {agent.version}, time.monotonic() + _PATIENCE_SECONDS
            while len(seen) <= count:
                if time.monotonic() > deadline:
                    raise HeadraceError(f"only {len(seen) - 1} versions came in {_PATIENCE_SECONDS} s")
                yield timed_episode()
                seen.add(agent.version)

        quiet = [timed_episode() for _ in range(calls // _EPISODE_STEPS)]
        list(until_versions(1))
        p50, p99, p999 = np.percentile(list(until_versions(swaps)), [50, 99, 99.9])
    return {"value": np.median(quiet), "p50_in_swaps": p50, "p99": p99, "p99.9": p999}


def store(packed, seconds):
    """The learner trains meanwhile."""
    spaces = {"observation": {"type": "box", "shape": [STEP_FLOATS]}, "action": {"type": "discrete", "n": 2}}
    with running_loop(spaces=spaces) as loop:
        agent, first = loop.agent(), np.zeros(STEP_FLOATS, np.float32)

        def singly(actions, observations, rewards):
            episode = agent.episode(first)
            for action, observation, reward in zip(actions.tolist(), observations, rewards.tolist(), strict=True):
                episode.record(action, observation, reward, False, False)

        def at_once(*columns):
            agent.episode(first).record_many(*columns)

        def await_stored(steps):
            loop.until(lambda status: status.stored == steps, "every step")

        return {"value": store_rate(at_once if packed else singly, await_stored, seconds)}


@contextmanager
def _training_loop():
    with running_loop(spaces=_CARTPOLE, rollout={"keep_versions": 100_000}) as loop:
        loop.spawn("agent", [*HEADRACE, "agent", loop.config])
        loop.until(lambda status: status.live_version > 3, "training to start")
        yield loop


def _delays(milliseconds):
    return {"value": np.median(milliseconds), "greatest": max(milliseconds)}


def swap(versions):
    """From before a version's transaction opens until `act` has used it or a later one, while the loop trains."""
    with _training_loop() as loop:
        agent, observation = loop.agent(), np.zeros(4, np.float32)
        for _ in range(_WARM_UP_VERSIONS):  # A new agent first catches up with what came while it started.
            wait_until(lambda seen=agent.version: agent.version > seen, "a new version")
        first, used_at, deadline = agent.version + 1, {}, time.monotonic() + _PATIENCE_SECONDS + versions
        while len(used_at) < versions:
            if time.monotonic() > deadline:
                raise HeadraceError(f"only {len(used_at)} of {versions} versions came")
            time.sleep(0.0005)
            if agent.version >= first + len(used_at):
                episode = agent.episode(observation)
                episode.act()
                used_at |= dict.fromkeys(range(first + len(used_at), episode.version + 1), now_micros())
        manifests = [part.manifest for part in loop.records(loop.topics.policies, PolicyVersion)]
    return _delays([(used_at[m.version] - m.created_at) / 1000 for m in manifests if m.version in used_at])


def bare_swap(versions):
    """Under the same load, the same model is produced with no transaction, consumed, loaded and run once."""
    with _training_loop() as loop:
        cluster, inputs, delays = loop.cluster, {"observation": np.zeros((1, 4), np.float32)}, []
        model, admin, producer = read_version(cluster, loop.topics).onnx, cluster.admin(), cluster.producer()
        admin.create_topics([NewTopic("bare", 1, 1)])["bare"].result(30)
        with closing(cluster.consumer()) as consumer:
            cluster.bounds(consumer, "bare", 0)
            consumer.assign([TopicPartition("bare", 0, 0)])
            for _ in range(_WARM_UP_VERSIONS + versions):
                time.sleep(loop.settings.rollout.interval_seconds)
                started = time.perf_counter()
                producer.produce("bare", model, partition=0)
                open_session(consumer.poll(30).value()).run(["action"], inputs)
                delays.append(1000 * (time.perf_counter() - started))
        producer.flush(30)
    return _delays(delays[_WARM_UP_VERSIONS:])
