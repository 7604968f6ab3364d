"""Watches the demo's loop, and tests its versions until one reaches the target."""

import statistics
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace_agents.environments import make_environments, reward_threshold, spaces_of
from headrace_agents.evaluation import greedy_returns
from headrace_agents.policy import Policy
from headrace_cli.dashboard.server import serving
from headrace_cli.demo.curve import Curve
from headrace_cli.demo.processes import CURVE, PLOT, POLICY, TOPICS, Processes
from headrace_cli.demo.view import View
from headrace_infra import policies
from headrace_infra.kafka import Cluster, UnavailableError
from headrace_infra.policies import Model
from headrace_infra.processes import interrupt_on_signals
from headrace_infra.provision import partition_bounds
from headrace_infra.reading import PartitionReader, Tail
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import NO_VERSION, Rollout, Status
from headrace_schemas.spaces import Spaces
from headrace_schemas.transitions import TransitionCodec

_EPISODES, _SCREENING_EPISODES = 20, 3
_TEST_EVERY_STEPS = 1000
_START_SECONDS = 180.0


class Plan(NamedTuple):
    env: str
    seed: int
    target: float | None
    max_seconds: float
    folder: Path
    agents: int
    strategy: str
    stay: bool


class Verdict(NamedTuple):
    model: Model
    mean_return: float
    solved: bool


class Judge:
    """A version passes on 20 fresh greedy episodes. Three come first, to spare the cores a hopeless test."""

    def __init__(self, env: str, target: float, seed: int, stack: ExitStack) -> None:
        self._target, self._seeds = target, np.random.default_rng(seed)
        self._screening = stack.enter_context(closing(make_environments(env, _SCREENING_EPISODES)))
        self._full = stack.enter_context(closing(make_environments(env, _EPISODES)))

    def test(self, model: Model) -> Verdict:
        policy = Policy(model)
        returns = greedy_returns(policy, self._screening, int(self._seeds.integers(2**31)))
        if max(returns) < self._target:
            return Verdict(model, statistics.fmean(returns), False)
        mean = statistics.fmean(greedy_returns(policy, self._full, int(self._seeds.integers(2**31))))
        return Verdict(model, mean, mean >= self._target)


def run_demo(plan: Plan) -> dict[str, Any]:
    spaces = spaces_of(plan.env)
    if (target := reward_threshold(plan.env) if plan.target is None else plan.target) is None:
        raise HeadraceError(f"{plan.env} names no return at which it is solved; give one with --target")
    curve = Curve(plan.env, target)
    with interrupt_on_signals() as shield, ExitStack() as stack:
        processes = stack.enter_context(Processes(plan.folder, plan.env, plan.seed, plan.agents, plan.strategy))
        stack.callback(shield)
        judge = Judge(plan.env, target, plan.seed, stack)
        page = stack.enter_context(serving(processes.cluster, TOPICS, 0))
        hint = "" if plan.stay else " (`--stay` keeps it up after the target)"
        print(f"Dashboard: {page}{hint}", file=sys.stderr, flush=True)
        with View(curve) as view:
            best = _watch(processes, judge, view, curve, plan.max_seconds)
        ended_at = time.time()
        if plan.stay:
            print(f"The loop goes on until Ctrl-C. Dashboard: {page}", file=sys.stderr, flush=True)
            with suppress(KeyboardInterrupt):
                while True:
                    processes.check()
                    time.sleep(0.2)
        processes.stop_agents()
        seconds = ended_at - _first_step_time(processes.cluster, spaces)
        (plan.folder / POLICY).write_bytes(best.model.onnx)
        curve.plot(plan.folder / PLOT)
        curve.save(plan.folder / CURVE)
    return {
        "solved": best.solved,
        "mean_return": best.mean_return,
        "target": target,
        "version": best.model.manifest.version,
        "steps": best.model.manifest.steps,
        "seconds": round(seconds, 3),
        "policy": str(plan.folder / POLICY),
        "plot": str(plan.folder / PLOT),
    }


def _watch(processes: Processes, judge: Judge, view: View, curve: Curve, max_seconds: float) -> Verdict:
    """Returns the version that passed or, when time is up, the best."""
    cluster, deadline = processes.cluster, time.monotonic() + _START_SECONDS
    best: Verdict | None = None
    rollout: Rollout | None = None
    tested, tested_steps, started = NO_VERSION, -_TEST_EVERY_STEPS, False
    with (
        closing(Tail(cluster, TOPICS.status, Status)) as statuses,
        closing(Tail(cluster, TOPICS.rollout, Rollout)) as rollouts,
        PartitionReader(cluster, TOPICS.policies) as versions,
    ):
        while not (best and (best.solved or time.monotonic() > deadline)):
            processes.check()
            if time.monotonic() > deadline and not started:
                raise HeadraceError(f"no step was stored within {_START_SECONDS:g} s; see the demo's logs")
            try:
                rollout = next((arrival.record for arrival in rollouts.poll(0.1)[::-1]), rollout)
                for status, _ in statuses.poll(0):
                    curve.add_status(status)
                    if status.stored and not started:
                        started, deadline = True, time.monotonic() + max_seconds
            except UnavailableError:
                time.sleep(0.1)  # The learner has not made its topics yet.
            if started and rollout and rollout.steps >= tested_steps + _TEST_EVERY_STEPS and rollout.live != tested:
                tested = rollout.live
                verdict, tested_steps = judge.test(policies.fetch(versions, rollout.live)), rollout.steps
                curve.add_test(verdict.model.manifest.steps, verdict.mean_return)
                best = verdict if not best or verdict.solved or verdict.mean_return > best.mean_return else best
            view.refresh()
    return best


def _first_step_time(cluster: Cluster, spaces: Spaces) -> float:
    codec, times = TransitionCodec(spaces), []
    for partition, (low, high) in partition_bounds(cluster, TOPICS.transitions).items():
        if high > low:
            with PartitionReader(cluster, TOPICS.transitions, partition) as reader:
                rows = codec.decode(next(reader.read(low, low + 1)).value()).rows
                times.append(int(np.frombuffer(rows, codec.dtype)["event_time"][0]) / 1e6)
    return min(times)
