"""Runs a container's command as a local process, with only its addresses and ports changed.

Bubblewrap gives it the rest: its mounts at their own paths, a read-only root, process id 1, a host name, and a uid with
no passwd entry. Each has a loopback address to itself, so a listener that others could not reach fails here too.
"""

import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

from headrace_infra.broker.server import free_port
from headrace_infra.processes import Child
from tests.support.programs import program
from tests.support.waiting import wait_until

_SYSTEM = ["/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/alternatives", "/etc/ld.so.cache"]
_PORT = re.compile(r"(:|port ?= ?|/dev/tcp/[\d.]+/)(\d{4,5})\b")


class Site(ExitStack):
    """The network and the disks of one deployment. `outside` maps addresses to services that a test has started."""

    def __init__(self, folder, names, outside=None):
        super().__init__()
        self.folder, self._names, self._outside = folder, names, outside or {}
        self.hosts = defaultdict(lambda: f"127.77.0.{len(self.hosts) + 1}")
        self._ports = {}
        self.containers = []

    def port(self, number):
        while int(number) not in self._ports:
            if (free := free_port()) not in self._ports.values():
                self._ports[int(number)] = free
        return self._ports[int(number)]

    def url(self, name, port):
        return f"http://{self.hosts[name]}:{self.port(port)}"

    def localise(self, text, name):
        """As the container of that name must read it."""
        text = _PORT.sub(lambda match: f"{match[1]}{self.port(match[2])}", text)
        for address, real in self._outside.items():
            host, _, port = address.partition(":")
            text = text.replace(f"{host}:{self.port(port)}", real)
        text = re.sub(r"\b([a-z-]+)(?=:\d)", lambda m: self.hosts[m[1]] if m[1] in self._names else m[1], text)
        return text.replace("0.0.0.0", self.hosts[name])

    def volume(self, name):
        (path := self.folder / "volumes" / name).mkdir(parents=True, exist_ok=True)
        return path

    def until(self, condition, what, seconds=150.0):
        """Fails at once if a container that should be running is not."""

        def met():
            for container in self.containers:
                assert container.child.running, f"{container.name} ended:\n{container.child.last_lines(40)}"
            return condition()

        def details():
            return "\n".join([what, *(f"{one.name}:\n{one.child.last_lines(8)}" for one in self.containers)])

        return wait_until(met, details, seconds)


class Container:
    def __init__(self, site, name, image, command, env):
        self.site, self.name, self._image = site, name, image
        self._command = [site.localise(word, name) for word in [*image.entrypoint, *command]]
        self._env = {"PATH": os.defpath} | image.env | {key: site.localise(value, name) for key, value in env.items()}
        self._mounts = []
        self.mount_files("/etc/hosts", f"127.0.0.1 localhost\n{site.hosts[name]} {name}\n")

    def mount(self, target, folder):
        self._mounts += ["--bind", folder, target]

    def mount_files(self, target, texts):
        """Read-only. `texts` is one file's, or a folder's by name."""
        path = self.site.volume(f"{self.name}-files") / target.replace("/", "-")
        for name, text in ({"": texts} if isinstance(texts, str) else texts).items():
            (path / name).parent.mkdir(exist_ok=True)
            (path / name).write_text(self.site.localise(text, self.name))
        if not path.exists():
            path.mkdir()
        self._mounts += ["--ro-bind", path, target]

    def start(self):
        self.child = Child(self._sandboxed(self._command), self.site.folder / f"{self.name}.log", self._env)
        self.site.callback(self.child.stop, 0)
        self.site.containers.append(self)

    def stop(self, grace_seconds):
        """SIGTERM to process 1, as an engine sends it. Gives the exit status, which must come within the grace."""
        self.site.containers.remove(self)
        [first] = psutil.Process(self.child.process.pid).children()
        first.send_signal(signal.SIGTERM)
        return self.child.process.wait(grace_seconds)

    def exec(self, *command):
        own = [self.site.localise(word, self.name).replace("127.0.0.1", self.site.hosts[self.name]) for word in command]
        return subprocess.run(self._sandboxed(own), env=self._env, capture_output=True, text=True, timeout=120)

    def _sandboxed(self, command):
        image = self._image
        words = [program("bwrap"), "--die-with-parent", "--unshare-user", "--unshare-pid", "--as-pid-1"]
        words += ["--unshare-uts", "--hostname", self.name]
        words += ["--uid", image.uid, "--gid", image.uid, "--proc", "/proc", "--dev", "/dev", *self._mounts]
        for source, target in [*((path, path) for path in [*_SYSTEM, sys.base_prefix]), *image.files]:
            words += ["--ro-bind-try", source, target]
        return list(map(str, [*words, "--remount-ro", "/", "--chdir", image.workdir, *command]))


def texts_of(path: Path):
    return {file.name: file.read_text() for file in path.iterdir()} if path.is_dir() else path.read_text()


def get(url, **params):
    """The response, or None while nothing answers."""
    with suppress(httpx.TransportError):
        return httpx.get(url, params=params, trust_env=False, verify=False)


def status_of(url):
    return response.status_code if (response := get(url)) is not None else None


def metric(url, name, label=""):
    """From a learner's page; 0 until it has a value."""
    page = response.text if (response := get(f"{url}/metrics")) is not None else ""
    return float(found[1]) if (found := re.search(rf"(?m)^headrace_{name}{{.*{label}.*}} (\S+)$", page)) else 0.0
