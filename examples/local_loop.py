"""Runs an example's broker and learner for it. In a deployment these are `headrace learn` and your own Kafka."""

import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from headrace_agents import Agent, Pacer
from headrace_infra.broker.server import LocalBroker
from headrace_infra.processes import Child


class Machine:
    """Has Kafka at `servers`, and the learner for the settings file beside a script."""

    def __init__(self, script, stack):
        self.config, self._stack = Path(script).with_suffix(".toml"), stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.servers = stack.enter_context(LocalBroker(self.folder / "kafka")).bootstrap_servers
        self.start("learn")

    def start(self, command, *options):
        folders = dict.fromkeys(["HEADRACE_DATA_DIR", "HEADRACE_STATE_DIR"], str(self.folder))
        variables = os.environ | folders | {"HEADRACE_KAFKA__BOOTSTRAP_SERVERS": self.servers}
        variables["HEADRACE_LOG_FORMAT"] = "text"
        arguments = [sys.executable, "-m", "headrace_cli", command, self.config, *options]
        self._stack.callback(Child(arguments, self.folder / "log", variables).stop)

    def agent(self, **options):
        return Agent(self.config.stem, self.servers, state_dir=self.folder, timeout_seconds=120, **options)


@contextmanager
def local_machine(script):
    """Nothing is left behind."""
    with ExitStack() as stack:
        machine = Machine(script, stack)
        try:
            yield machine
        except Exception:
            print(f"The log ends with:\n{(machine.folder / 'log').read_text()[-3000:]}", file=sys.stderr)
            raise


@contextmanager
def local_loop(script):
    with local_machine(script) as machine, machine.agent(seed=0) as agent, Pacer(agent) as pacer:
        yield agent, pacer
