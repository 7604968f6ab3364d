"""Seeded faults against a real loop. `make chaos` runs 100; `make test-long` runs one of each kind."""

import argparse
import os
import random
import resource
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from headrace_infra.broker.server import LocalBroker
from headrace_infra.reading import PartitionReader, decode_or_skip
from headrace_learner.checkpoints.manifest import CheckpointId
from headrace_schemas.records import PolicyVersion
from tests.long.ledger_agent import Ledger, audit
from tests.support.loop import Loop
from tests.support.waiting import wait_until

_KEYS = (b"rollout", b"status", b"1/0", b"junk")
_LONG_SECONDS = 80


class Chaos:
    def __init__(self, loop, broker, seed):
        self.loop, self.broker, self.random = loop, broker, random.Random(seed)
        self.mirror = loop.folder / "mirror"
        loop.configure(
            # The budget is small enough for pages to rotate, and the capacity large enough to evict nothing.
            replay={"capacity": 10_000_000, "memory_mb": 1},
            training={"min_steps": 100, "replay_ratio": 0.02},
            rollout={"interval_seconds": 0.3},
            checkpoints={"interval_seconds": 2, "mirrors": [str(self.mirror)]},
        )
        loop.start()
        self.ledgers = [Ledger(loop, number) for number in range(2)]
        self.agents = list(self.ledgers)
        self.faults = [getattr(self, name) for name in dir(self) if name.startswith("fault_")]
        self.await_progress()

    def run(self, count, log=lambda line: None):
        """Each pass takes every kind of fault once, in a seeded order."""
        fired, queue = Counter(), []
        for number in range(count):
            queue = queue or self.random.sample(self.faults, len(self.faults))
            fault, started = queue.pop(), time.monotonic()
            fault()
            self.await_progress()
            fired[fault.__name__] += 1
            log(f"{number + 1} {fault.__name__}: progress after {time.monotonic() - started:.1f} s")
        return fired

    def await_progress(self):
        """Steps made from now on are acknowledged and stored, and a version made from now on reaches every agent."""
        since = time.time_ns() // 1000
        mark = self.loop.until(lambda status: status.created_at > since, "a fresh status")
        made = [ledger.read()[0] for ledger in self.agents]

        def moved(status):
            entries = [ledger.read() for ledger in self.agents]
            assert all(ledger.child.running for ledger in self.agents)
            return status.stored > mark.stored and all(
                acknowledged > before and version > mark.latest_version
                for (_, acknowledged, version), before in zip(entries, made, strict=True)
            )

        self.loop.until(moved, "fresh progress", seconds=150)

    def settle(self):
        """Stop everything cleanly and audit the store. Returns the steps acknowledged, and the last status."""
        for ledger in self.agents:
            assert ledger.child.stop() == 0, ledger.child.last_lines()
        self.loop.stop()
        status = self.loop.run("learn", "--until-idle")
        steps = self.loop.stored_steps()
        assert status["stored"] == len(steps)
        with PartitionReader(self.loop.cluster, self.loop.topics.policies) as reader:
            manifests = [part.manifest for message in reader.read() if (part := decode_or_skip(message, PolicyVersion))]
        for field in ("version", "updates"):
            values = [getattr(manifest, field) for manifest in manifests]
            assert values == sorted(set(values)), f"a published {field} count repeats or falls"
        return audit(steps, self.ledgers), status

    def fault_kill_learner(self):
        self._at_a_random_moment()
        self.loop.kill()
        self.loop.start()

    def fault_kill_agent(self):
        self._at_a_random_moment()
        self._replace_agent(self.random.randrange(len(self.agents)))

    def fault_kill_broker(self):
        self._at_a_random_moment()
        self._kill_broker()
        self._agents_act(100)
        self.broker.start()

    def fault_kill_agent_during_outage(self):
        self._kill_broker()
        self._spools_fill()
        self._replace_agent(0)
        self._agents_act(20)
        self.broker.start()

    def fault_kill_agent_before_its_acknowledgement(self):
        """The paused broker takes the messages in its socket once it wakes, and the spool sends them again."""
        with _paused(self.broker.child):
            self._spools_fill()
            self._replace_agent(0)

    def long_outages(self):
        """Each outlasts Kafka's transaction timeout of 60 s, so the test suite leaves them out."""
        for child in (self.broker.child, self.loop.learner):
            with _paused(child):
                until = time.monotonic() + _LONG_SECONDS
                while time.monotonic() < until:
                    self._agents_act(100)
            self.await_progress()

    def fault_pause_learner(self):
        with _paused(self.loop.learner):
            self._agents_act(self.random.randrange(200, 1500))

    def fault_pause_agent(self):
        with _paused(self.agents[0].child):
            self._agents_act(self.random.randrange(200, 1000), self.agents[1:])

    def fault_pause_broker(self):
        with _paused(self.broker.child):
            self._agents_act(self.random.randrange(100, 1200))

    def fault_full_learner_disk(self):
        with disk_refused(self.loop.learner):
            self.loop.until(lambda status: any("Free some space" in text for text in status.alerts), "the alert")

    def fault_full_agent_disk_during_outage(self):
        with disk_refused(self.agents[0].child), _paused(self.broker.child):
            self._agents_act(500)

    def fault_damaged_checkpoint(self):
        self._checkpointed()
        self.loop.kill()
        folder = self.loop.settings.loop_dir / "checkpoints"
        # The copy that a resume tries first: the newest, and of equals the learner's own.
        copies = [*folder.glob("*.checkpoint"), *self.mirror.glob("*/*.checkpoint")]
        self._flip(max(copies, key=lambda file: CheckpointId.parse(file.stem)))
        self._flip(self.random.choice(sorted((folder / "objects").glob("[0-9a-f]*"))))
        self.loop.start()
        assert any("skipped checkpoint" in text for text in self.loop.status().alerts)

    def fault_damaged_store(self):
        self._checkpointed()
        self.loop.kill()
        for file in (self.loop.settings.loop_dir / "store").glob("MANIFEST*"):
            file.write_bytes(self.random.randbytes(100))
        self.loop.start()
        assert any("set aside" in text for text in self.loop.status().alerts)

    def fault_lost_learner_disk(self):
        self._checkpointed()
        self.loop.kill()
        shutil.rmtree(self.loop.settings.data_dir)
        self.loop.start()

    def fault_garbage_on_every_topic(self):
        topics, before = self.loop.topics, self.loop.status().rejected
        with PartitionReader(self.loop.cluster, topics.policies) as reader:
            real = next(reader.read()).value()
        junk = [b"", None, self.random.randbytes(200), real[:10] + self.random.randbytes(50), real[:-7]]
        for kind in ("transitions", "rejected", "policies", "rollout", "journal", "status"):
            self.loop.produce(getattr(topics, kind), junk, key=self.random.choice(_KEYS))
        self.loop.until(lambda status: status.rejected >= before + len(junk), "the garbage to be rejected")

    def _at_a_random_moment(self):
        self._agents_act(self.random.randrange(20, 400))

    def _agents_act(self, steps, agents=None):
        goals = {ledger: ledger.read()[0] + steps for ledger in agents or self.agents}
        wait_until(lambda: all(ledger.read()[0] >= goal for ledger, goal in goals.items()), "agents to go on acting")

    def _spools_fill(self):
        spool = Path(os.environ["HEADRACE_STATE_DIR"])
        wait_until(lambda: len({file.parent for file in spool.glob("*/spool/*/0*")}) >= 2, "both spools to fill")

    def _checkpointed(self):
        wait_until(lambda: list(self.mirror.glob("*/*.checkpoint")), "a mirrored checkpoint")
        self.loop.until(lambda status: status.checkpoint_at, "a checkpoint")
        wait_until(lambda: list(self.loop.settings.loop_dir.glob("checkpoints/*.checkpoint")), "a local checkpoint")

    def _replace_agent(self, place):
        self.agents[place].child.process.kill()
        assert self.agents[place].child.process.wait() == -signal.SIGKILL
        self.agents[place] = Ledger(self.loop, len(self.ledgers))
        self.ledgers.append(self.agents[place])

    def _kill_broker(self):
        self.broker.child.process.kill()
        self.broker.stop()

    def _flip(self, file):
        data = bytearray(file.read_bytes())
        data[self.random.randrange(len(data) // 2, len(data))] ^= 0xFF
        file.write_bytes(data)


@contextmanager
def _paused(child):
    child.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        child.process.send_signal(signal.SIGCONT)


@contextmanager
def disk_refused(child):
    """Every write to a file fails, as on a full disk, with no need for root or a file system of its own."""
    limits = resource.prlimit(child.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(child.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        if child.running:
            resource.prlimit(child.process.pid, resource.RLIMIT_FSIZE, limits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="headrace-chaos-"))
    print(f"Working in {folder}, which stays if the run fails.", flush=True)
    os.environ["HEADRACE_STATE_DIR"] = str(folder / "agent-state")
    with LocalBroker(folder / "kafka") as broker, Loop(folder, broker.bootstrap_servers) as loop:
        chaos = Chaos(loop, broker, options.seed)
        chaos.long_outages()
        print(f"Broker and learner each came back from a pause of {_LONG_SECONDS} s.", flush=True)
        fired = chaos.run(options.faults, lambda line: print(line, flush=True))
        acknowledged, status = chaos.settle()
        print(f"{fired.total()} faults: {dict(fired)}")
        print(f"{acknowledged} steps acknowledged, none lost or doubled; last status: {status}", flush=True)
        loop.run("reproduce", "--version", status["latest_version"], "--output", folder / "rebuilt.onnx")
        print(f"Version {status['latest_version']} was rebuilt bit for bit.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
