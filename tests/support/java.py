"""Builds the Java agent, and calls it through the driver in its test sources."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

from tests.support.programs import program
from tests.support.waiting import wait_until

SOURCE = Path(__file__).parents[2] / "agents" / "java"
# Short-lived JVMs on shared cores: no optimising compiler, and no collector threads.
QUICK = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]


class JavaError(Exception):
    pass


class Build:
    def __init__(self, folder):
        self.folder, self.java = folder, program("java")
        program("javac")
        # Failures of its own tests are read from their report, so that they do not hide those of the others.
        command = [program("mvn"), "--batch-mode", "--quiet", "package", "-Dmaven.test.failure.ignore"]
        environment = os.environ | {"MAVEN_OPTS": " ".join([*QUICK, os.environ.get("MAVEN_OPTS", "")])}
        result = subprocess.run(
            [*command, f"-Dheadrace.target={folder}"], cwd=SOURCE, env=environment, capture_output=True, text=True
        )
        self.output = result.stdout + result.stderr
        assert result.returncode == 0, self.output

    def command(self, main):
        classpath = os.pathsep.join(str(self.folder / part) for part in ("headrace-agent.jar", "lib/*", "test-classes"))
        # ONNX Runtime unpacks its library into the temporary folder, and a JVM that is killed leaves it there.
        properties = [f"-Djava.io.tmpdir={self.folder}", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        return [self.java, *QUICK, *properties, "-cp", classpath, main]

    def start_example(self, loop, agents, **rollout):
        """A learner with the example's settings, and that many of its agents."""
        loop.configure(**tomllib.loads((SOURCE / "cartpole.toml").read_text()) | {"name": loop.topics.name})
        loop.configure(rollout=rollout)
        loop.start()
        command = [*self.command("headrace.example.CartPole"), loop.topics.name, loop.cluster.bootstrap_servers]
        return [loop.spawn(f"java-{number}", command) for number in range(agents)]


class Driver:
    """A JVM with one agent and one episode at a time. Any attribute that is not defined here is a call to it."""

    def __init__(self, build, log):
        self._log = log
        with log.open("wb") as errors:
            command = build.command("headrace.driver.Driver")
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()

    def __getattr__(self, name):
        def call(**arguments):
            self.process.stdin.write(json.dumps({"call": name, **arguments}).encode() + b"\n")
            self.process.stdin.flush()
            line = self.process.stdout.readline()
            assert line, self.log
            if "error" in (answer := json.loads(line)):
                raise JavaError(answer["error"])
            return answer["result"]

        return call

    @property
    def log(self):
        return self._log.read_text()

    def join(self, loop, kafka=None, **options):
        """`loop` is a `Loop` or a `StandIn`."""
        self.start(
            name=loop.topics.name, kafka=kafka or {"bootstrap.servers": loop.cluster.bootstrap_servers}, **options
        )

    def choose(self, observation=(1, 0, 0, 0), mask=None):
        self.episode(observation=observation)
        return self.act(mask=mask)

    def until_version(self, version):
        wait_until(lambda: self.state()["version"] == version, lambda: f"version {version}: {self.state()}")

    def until_problem(self, text):
        wait_until(lambda: text in self.state()["problem"], lambda: f"{text!r}: {self.state()}")
