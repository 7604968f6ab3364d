"""Runs a few lines of a user's program in a process of their own."""

import subprocess
import sys
from textwrap import dedent

_PREAMBLE = """\
import sys
from headrace_agents import Agent
def connect(**options):
    return Agent(*sys.argv[1:3], **options)
def record(agent, rewards):
    episode = agent.episode([0, 0, 0, 0])
    for reward in rewards:
        episode.record(0, [0, 0, 0, 0], reward)
"""


def script_command(stand_in, source):
    """`source` can call `connect()` for an agent, and `record(agent, rewards)`."""
    return [sys.executable, "-c", _PREAMBLE + dedent(source), stand_in.topics.name, stand_in.cluster.bootstrap_servers]


def run_script(stand_in, source, **options):
    result = subprocess.run(script_command(stand_in, source), capture_output=True, text=True, timeout=90, **options)
    assert result.returncode == 0, result.stderr
    return result
