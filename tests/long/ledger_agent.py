"""An agent process that numbers its steps, and notes in a file how many it has made and had acknowledged."""

import logging
import struct
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from headrace_agents import Agent, DeliveryError
from headrace_infra.processes import stop_on_signals

_ENTRY = struct.Struct("<3q")
_BURST_STEPS, _BURST_SECONDS = 20, 0.05


class Ledger:
    """One agent process's entry. The number of each step is in its observation, beside the agent's."""

    def __init__(self, loop, number):
        self.number, self._path = number, loop.folder / f"ledger-{number}"
        self._path.write_bytes(_ENTRY.pack(0, 0, 0))
        arguments = [loop.topics.name, loop.cluster.bootstrap_servers, number, self._path]
        self.child = loop.spawn(f"agent-{number}", [sys.executable, __file__, *arguments])

    def read(self):
        """Steps made, steps acknowledged, and the policy version in use."""
        return _ENTRY.unpack(self._path.read_bytes())


def audit(steps, ledgers):
    """Every acknowledged step is stored, and no step twice. Returns how many were acknowledged."""
    identities = np.rint(steps["observation"][:, :2] * [1e3, 1e6]).astype(int)
    counts = Counter(map(tuple, identities.tolist()))
    assert not [identity for identity, count in counts.items() if count > 1][:10], "doubled"
    acknowledged = {(ledger.number, step) for ledger in ledgers for step in range(ledger.read()[1])}
    assert not sorted(acknowledged - counts.keys())[:10], "lost"
    return len(acknowledged)


def main(name, bootstrap_servers, number, path):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    made = acknowledged = 0

    def observation():
        return [int(number) / 1e3, made / 1e6, made % 2, 0.0]

    with (
        stop_on_signals() as stop,
        Agent(name, bootstrap_servers, timeout_seconds=120) as agent,
        # Mapped, so that the entry can still be written when the process is denied the disk.
        Path(path).open("r+b") as file,
    ):
        entry = np.memmap(file, np.int64)
        episode = agent.episode(observation())
        while not stop.wait(_BURST_SECONDS):
            for _ in range(_BURST_STEPS):
                reward = float(episode.act() == made % 2)
                made += 1
                episode.observe(observation(), reward, terminated=made % 30 == 0)
                episode = agent.episode(observation()) if episode.done else episode
            with suppress(DeliveryError):
                agent.flush(0.05)
                acknowledged = made
            entry[:] = made, acknowledged, episode.version
        agent.flush()
        entry[1] = made


if __name__ == "__main__":
    main(*sys.argv[1:])
