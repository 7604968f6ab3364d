"""A loop under a name of its own, driven through the command line as users drive it."""

import io
import json
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from pathlib import Path

import numpy as np
import tomli_w
from confluent_kafka import TopicPartition

from headrace_agents import Agent
from headrace_cli.main import app
from headrace_infra.broker.server import LocalBroker
from headrace_infra.kafka import Cluster, UnavailableError
from headrace_infra.processes import Child
from headrace_infra.provision import partition_bounds
from headrace_infra.reading import PartitionReader, Tail
from headrace_learner.checkpoints.contents import read_state
from headrace_learner.checkpoints.location import locations
from headrace_learner.checkpoints.recovery import store_path
from headrace_learner.replay.inspection import beside_learner
from headrace_learner.settings_file import load_settings
from headrace_schemas.records import Status, decode
from headrace_schemas.topics import Topics
from tests.support.waiting import wait_until

HEADRACE = [sys.executable, "-m", "headrace_cli"]
SPACES = {"observation": {"type": "box", "shape": [4]}, "action": {"type": "discrete", "n": 2}}


def headrace(*arguments, check=True, **options):
    result = subprocess.run([*HEADRACE, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options)
    assert not check or result.returncode == 0, result.stderr
    return result


class Loop:
    def __init__(self, folder, bootstrap_servers, name=None):
        self.folder, self.cluster = folder, Cluster(bootstrap_servers)
        self.topics = Topics(name or f"loop-{uuid.uuid4().hex[:8]}")
        self.config = folder / "headrace.toml"
        self.values = {"name": self.topics.name, "spaces": SPACES}
        self.configure(kafka={"bootstrap_servers": bootstrap_servers, "partitions": 2})
        self.configure(rollout={"strategy": "immediate"})
        self.learner = self._status = None
        self._stack = ExitStack()
        self._statuses = self._stack.enter_context(closing(Tail(self.cluster, self.topics.status, Status)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def configure(self, **sections):
        """Merge into the settings file. `spaces` is replaced whole."""
        for key, value in sections.items():
            merge = isinstance(value, dict) and key != "spaces"
            self.values[key] = self.values.get(key, {}) | value if merge else value
        self.folder.mkdir(exist_ok=True)
        self.config.write_text(tomli_w.dumps(self.values))

    @property
    def settings(self):
        return load_settings(self.config)

    def on_exit(self, callback):
        self._stack.callback(callback)

    def spawn(self, name, command):
        child = Child(list(map(str, command)), self.folder / f"{name}.log")
        self._stack.callback(child.stop, 0)
        return child

    def start(self, wait=True):
        """Start the learner, and by default wait for its first status."""
        branch = status.branch if (status := self.status()) else 0
        self.learner = self.spawn("learner", [*HEADRACE, "learn", self.config])
        if wait:
            self.until(lambda status: status.branch > branch and self._announced(status), "the learner to start")
        return self.learner

    def _announced(self, status):
        return status.live_version or (not status.latest_version and "no version is published" in status.reason)

    def stop(self):
        assert self.learner.stop(60) == 0, self.learner.last_lines(40)

    def kill(self):
        self.learner.process.kill()
        self.learner.process.wait()

    def run(self, command, *arguments, **options):
        """A command with this loop's settings and `--json`; gives its document."""
        return json.loads(headrace(*command.split(), self.config, *arguments, "--json", **options).stdout)

    def here(self, command, *arguments):
        """`run`, in this process, which has torch imported already. Errors are raised."""
        with redirect_stdout(io.StringIO()) as output:
            app([*command.split(), str(self.config), *map(str, arguments), "--json"], standalone_mode=False)
        return json.loads(output.getvalue())

    def verdict(self):
        """`headrace status`: its exit code and its document."""
        result = headrace("status", self.config, "--json", check=False)
        return result.returncode, json.loads(result.stdout)

    def learn(self):
        return self.here("learn", "--until-idle")

    def exported(self, *arguments):
        self.here("export", "--output", self.folder / "exported.onnx", *arguments)
        return (self.folder / "exported.onnx").read_bytes()

    def assembly(self):
        """The networks in the newest checkpoint."""
        from headrace_learner.algorithms.assembly import Assembly  # Long runs do without torch in their own process.

        settings = self.settings
        place = locations(settings)[0]
        checkpoint = place.read(place.ids()[0])
        assembly = Assembly(checkpoint.summary.spaces, settings.recipe)
        assembly.load(read_state(place, checkpoint)["algorithm"])
        return assembly

    def refusal(self, command, *arguments):
        """The message of a command that must fail, without a traceback."""
        result = headrace(*command.split(), self.config, *arguments, check=False)
        assert result.returncode == 1, result.stdout + result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result.stderr

    def status(self):
        with suppress(UnavailableError):
            while arrivals := self._statuses.poll(0):
                self._status = arrivals[-1].record
        return self._status

    def until(self, condition, what, seconds=90.0):
        """Wait for a status that meets `condition`, while the learner lives."""

        def met():
            assert not self.learner or self.learner.running, self.learner.last_lines(40)
            return (status := self.status()) and condition(status) and status

        return wait_until(met, lambda: f"{what}: {self._status}\n{self.learner and self.learner.last_lines()}", seconds)

    def agent(self, **options):
        return self._stack.enter_context(Agent(self.topics.name, self.cluster.bootstrap_servers, **options))

    def send(self, steps, seed=0):
        """Record seeded steps in episodes of 50, where action 1 pays, and wait until Kafka has them."""
        random = np.random.default_rng(seed)
        with Agent(self.topics.name, self.cluster.bootstrap_servers) as agent:
            shape = agent.spaces.observation[0].shape
            for start in range(0, steps, 50):
                actions = random.integers(2, size=min(50, steps - start))
                episode = agent.episode(random.normal(size=shape))
                episode.record_many(actions, random.normal(size=(len(actions), *shape)), actions, terminated=True)
            agent.flush()

    def produce(self, topic, values, **options):
        producer = self.cluster.producer()
        for value in values:
            producer.produce(topic, value, **options)
        assert producer.flush(30) == 0

    def records(self, topic, *kinds):
        with PartitionReader(self.cluster, topic) as reader:
            return [decode(message.value(), *kinds) for message in reader.read() if message.value()]

    def stored_steps(self):
        def read(store):
            span = range(store.first_step, store.totals.head.steps)
            return np.concatenate([np.empty(0, store.dtype), *store.rows(span)])

        return beside_learner(store_path(self.settings), read)


def expire(loop, topic):
    """As retention would."""
    ends = [TopicPartition(topic, number, end) for number, (_, end) in partition_bounds(loop.cluster, topic).items()]
    admin = loop.cluster.admin()
    for deleted in admin.delete_records(ends).values():
        deleted.result(30)


@contextmanager
def running_loop(**sections):
    """A started learner with a broker of its own, for long runs and benchmarks."""
    with tempfile.TemporaryDirectory() as name, LocalBroker(Path(name, "kafka")) as broker:
        os.environ["HEADRACE_STATE_DIR"] = str(Path(name, "agent-state"))
        with Loop(Path(name), broker.bootstrap_servers) as loop:
            loop.broker = broker
            loop.configure(**sections)
            loop.start()
            yield loop
