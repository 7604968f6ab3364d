"""The demo's folder, and the broker, learner and agents that run in it."""

import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from headrace_infra.broker.server import LocalBroker
from headrace_infra.kafka import Cluster
from headrace_infra.processes import Child
from headrace_learner.settings_file import template
from headrace_schemas.errors import HeadraceError
from headrace_schemas.topics import Topics

TOPICS = Topics("demo")
POLICY, PLOT, CURVE, CONFIG = "policy.onnx", "learning-curve.png", "learning-curve.csv", "headrace.toml"
_MARKER = ".headrace-demo"
_FOLDERS = ("kafka", "data", "agents", "logs")


class Processes:
    """Leaving the block stops them all: agents, then the learner, then the broker."""

    def __init__(self, folder: Path, env: str, seed: int, agents: int, strategy: str) -> None:
        self._folder, self._env, self._seed, self._agents = folder.absolute(), env, seed, agents
        self._values = {"seed": seed, "rollout.strategy": strategy}
        self._children: dict[str, Child] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._claim(stack)
            broker = stack.enter_context(LocalBroker(self._folder / "kafka"))
            self._children["Kafka"] = broker.child
            self.cluster = Cluster(broker.bootstrap_servers)
            values = self._values | {"kafka.bootstrap_servers": broker.bootstrap_servers}
            (self._folder / CONFIG).write_text(template(TOPICS.name, self._env, values), encoding="utf-8")
            self._start(stack, "learner", "learn")
            for number in range(self._agents):
                seed = (self._seed * self._agents + number) * 10_000
                self._start(stack, f"agent-{number + 1}", "agent", "--seed", str(seed))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_agents()
        self._stack.close()

    def stop_agents(self) -> None:
        for name, child in self._children.items():
            if name.startswith("agent"):
                child.process.terminate()

    def check(self) -> None:
        for name, child in self._children.items():
            if not child.running:
                raise HeadraceError(f"the demo's {name} stopped. {child.log} ends with:\n{child.last_lines()}")

    def _claim(self, stack: ExitStack) -> None:
        """Deletes only what an earlier demo made."""
        folder = self._folder
        taken = [name for name in (*_FOLDERS, POLICY, PLOT, CURVE, CONFIG) if (folder / name).exists()]
        if taken and not (folder / _MARKER).exists():
            raise HeadraceError(f"{folder} has a {taken[0]} that no demo made; pick another --dir")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARKER).touch()
        try:
            stack.enter_context(FileLock(folder / f"{_MARKER}.lock", timeout=0))
        except Timeout:
            raise HeadraceError(f"another demo is running in {folder}") from None
        for name in taken:
            shutil.rmtree(folder / name) if name in _FOLDERS else (folder / name).unlink()
        (folder / "logs").mkdir()

    def _start(self, stack: ExitStack, name: str, command: str, *options: str) -> None:
        # Overrides may tune the demo, but never point it at another loop.
        own = (
            "HEADRACE_NAME",
            "HEADRACE_DATA_DIR",
            "HEADRACE_KAFKA",
            "HEADRACE_SPACES",
            "HEADRACE_CHECKPOINTS__MIRRORS",
        )
        env = {key: value for key, value in os.environ.items() if not key.upper().startswith(own)}
        env["HEADRACE_STATE_DIR"] = str(self._folder / "agents")
        env.setdefault("HEADRACE_LOG_FORMAT", "text")
        env.setdefault("OTEL_SERVICE_NAME", f"headrace-{name.partition('-')[0]}")
        arguments = [sys.executable, "-m", "headrace_cli", command, str(self._folder / CONFIG), *options]
        self._children[name] = child = Child(arguments, self._folder / "logs" / f"{name}.log", env)
        stack.callback(child.stop)
