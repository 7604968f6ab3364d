"""Installs each peer in an environment of its own, and asks it for measurements there."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

ROOT = Path(__file__).parents[2]
_HOME, _PINS = user_cache_path("headrace-bench"), ROOT / "benchmarks" / "peers" / "pins"
_UV = Path(sys.executable).with_name("uv")
# Reverb's server listens on every interface and has no option for fewer, so it gets a network with only loopback.
_ALONE = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_NETWORKED = ("reverb", "rllib")
_ENVIRONMENT = {
    "HOME": str(_HOME),  # RLlib leaves a folder there for each run.
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # On any system, this makes Ray take loopback for its address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class PeerError(Exception):
    pass


def pinned(peer, package):
    return dict(line.split("==") for line in (_PINS / f"{peer}.txt").read_text().split())[package]


@cache
def _installed(peer):
    python = _HOME / peer / "bin" / "python"
    for arguments in (
        ["venv", "--allow-existing", "--python", "3.11", _HOME / peer],  # Reverb has no wheel for a later Python.
        ["pip", "sync", "--python", python, _PINS / f"{peer}.txt"],
    ):
        if (done := subprocess.run([_UV, "--quiet", *arguments], capture_output=True, text=True)).returncode:
            raise PeerError(f"cannot install {peer}: {done.stderr.strip()}")
    return python


class Peers(ExitStack):
    """A process for each peer and thread count. Between questions it only waits."""

    def __init__(self):
        super().__init__()
        self._processes = {}

    def ask(self, peer, job, threads, **arguments):
        process, log = self._processes.get((peer, threads)) or self._start(peer, threads)
        print(json.dumps([job, arguments]), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            del self._processes[peer, threads]
            process.wait()
            raise PeerError(f"{peer} stopped. {log} ends with: {''.join(log.read_text().splitlines()[-1:])}")
        return json.loads(line)

    def _start(self, peer, threads):
        command = [*(_ALONE if peer in _NETWORKED else []), _installed(peer), "-m", f"benchmarks.peers.{peer}"]
        env = os.environ | _ENVIRONMENT | dict.fromkeys(["OMP_NUM_THREADS", "PJRT_NPROC"], str(threads))
        log, pipe = _HOME / f"{peer}-{threads}.log", subprocess.PIPE
        with log.open("w") as errors:
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, cwd=ROOT, env=env, text=True)
        self.enter_context(process)
        self.callback(process.kill)
        self._processes[peer, threads] = process, log
        return process, log
