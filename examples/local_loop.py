"""Runs an example's broker and learner for it. In a deployment these are `headrace learn` and your own Kafka."""

import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from headrace_agents import Agent, Pacer
from headrace_infra.broker.server import LocalBroker
from headrace_infra.processes import Child


@contextmanager
def local_loop(script):
    """Gives an agent and a pacer for the settings file beside `script`. Nothing is left behind."""
    config = Path(script).with_suffix(".toml")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = stack.enter_context(LocalBroker(folder / "kafka")).bootstrap_servers
        overrides = {"HEADRACE_KAFKA__BOOTSTRAP_SERVERS": servers, "HEADRACE_DATA_DIR": str(folder)}
        learner = Child([sys.executable, "-m", "headrace_cli", "learn", config], folder / "log", os.environ | overrides)
        stack.callback(learner.stop)
        try:
            with (
                Agent(config.stem, servers, state_dir=folder, timeout_seconds=120, seed=0) as agent,
                Pacer(agent) as pacer,
            ):
                yield agent, pacer
        except Exception:
            print(f"The learner's log ends with:\n{learner.last_lines()}", file=sys.stderr)
            raise
