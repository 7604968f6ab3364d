"""Headrace installed outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.images import ROOT, UV_VARIABLES
from tests.support.programs import program


def run(*command, cwd):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | UV_VARIABLES
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def uv(*arguments, cwd):
    run(Path(sys.executable).with_name("uv"), *arguments, cwd=cwd)


def install(requirement, folder):
    """Gives the folder of its commands."""
    uv("venv", folder / "venv", cwd=folder)
    uv(
        "pip",
        "install",
        "--python",
        folder / "venv",
        "--constraints",
        ROOT / "constraints.txt",
        requirement,
        cwd=folder,
    )
    commands = folder / "venv" / "bin"
    assert str(folder) in run(commands / "python", "-c", "import headrace_cli as cli; print(cli.__file__)", cwd=folder)
    return commands


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, so that both must be whole."""
    uv("build", "--out-dir", folder := tmp_path_factory.mktemp("dist"), cwd=ROOT)
    [path] = folder.glob("*.whl")
    return path


def test_the_plain_install_runs_an_agent_and_names_the_extra_that_a_learner_needs(wheel, loop, tmp_path):
    commands = install(wheel, tmp_path)
    look = "from importlib.util import find_spec; print([find_spec(name) for name in ('torch', 'rocksdict')])"
    assert run(commands / "python", "-c", look, cwd=tmp_path) == "[None, None]\n"
    loop.configure(spaces={"env": "CartPole-v1"})
    loop.learn()
    options = ["--max-steps", "200", "--no-paced", "--json"]
    assert json.loads(run(commands / "headrace", "agent", loop.config, *options, cwd=tmp_path))["steps"] == 200
    assert loop.learn()["stored"] == 200
    refusal = subprocess.run([commands / "headrace", "learn", loop.config], capture_output=True, text=True)
    assert refusal.stderr.endswith("install Headrace with its [learner] extra\n")


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install(source, request, tmp_path):
    if source == "git":
        url = f"git+{ROOT.as_uri()}@{run(program('git'), 'rev-parse', 'HEAD', cwd=ROOT).strip()}"
    else:
        url = request.getfixturevalue("wheel").as_uri()
    commands = install(f"headrace[all] @ {url}", tmp_path)

    assert json.loads(run(commands / "headrace", "demo", "--json", cwd=tmp_path))["solved"]
    assert {"policy.onnx", "learning-curve.png"} <= {file.name for file in (tmp_path / "headrace-demo").iterdir()}
