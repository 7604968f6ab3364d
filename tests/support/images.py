"""What infra/Dockerfile makes, read from the file itself. Its base images and apt packages are this machine's."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PREFIX = "/opt/headrace"
# Making .venv has left every pinned package in uv's cache.
UV_VARIABLES = {"UV_OFFLINE": "1", "UV_PYTHON": sys.executable}


class Image(NamedTuple):
    entrypoint: list[str]
    env: dict[str, str]
    workdir: str = "/"
    uid: int = 65534
    files: tuple[tuple[Path, Path], ...] = ()
    """Paths on this machine, each with its place in the image."""


def stages():
    """For each stage, its instructions as pairs, starting with those of a stage that it is made from."""
    found, text = {}, (ROOT / "infra/Dockerfile").read_text().replace("\\\n", " ")
    for word, rest in re.findall(r"(?m)^([A-Z]+) (.*)", text):
        if word == "FROM":
            base, _, name = rest.split()
            current = found[name] = list(found.get(base, []))
        else:
            current.append((word, rest))
    return found


def described(target, venv=None):
    """`venv` is what the target's build stage installs."""
    steps = stages()[target]
    last, pairs = dict(steps), (pair for word, rest in steps if word == "ENV" for pair in shlex.split(rest))
    env, uid = dict(pair.split("=", 1) for pair in pairs), int(last["USER"].partition(":")[0])
    # Scripts in a venv name its first path.
    files = ((venv, Path(PREFIX)), (venv, venv)) if venv else ()
    return Image(json.loads(last["ENTRYPOINT"]), env, last.get("WORKDIR", "/"), uid, files)


def built(target, folder):
    """Runs the COPY and RUN lines of the target's build stage, on what .dockerignore lets through."""
    source, venv, every = folder / "src", folder / "venv", stages()
    source.mkdir()
    allowed = re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())
    env = os.environ | UV_VARIABLES | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert ("COPY", f"--from={target}-build {PREFIX} {PREFIX}") in every[target]
    for word, rest in every[f"{target}-build"][len(every["tools"]) :]:
        if word == "COPY":
            for name in allowed if rest == ". ./" else rest.split()[:-1]:
                assert name in allowed
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
        else:
            command = re.sub(r"^--mount=\S+", "", rest).replace(PREFIX, shlex.quote(str(venv)))
            result = subprocess.run(["sh", "-c", command], cwd=source, env=env, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
    shutil.rmtree(source)
    return described(target, venv)


def from_checkout(target):
    """With the tests' own packages, since compiling torch's bytecode again takes a minute."""
    image = described(target, Path(sys.prefix))
    return image._replace(files=(*image.files, (ROOT, ROOT)))
