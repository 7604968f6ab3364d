import os
import shutil
import subprocess

import pytest


def program(name, *trial):
    """Its path. `make test` promises to need only Python, so a test that wants more is skipped, except in CI.

    `trial` is arguments with which it must succeed, for a program that a machine may have but forbid to work.
    """
    problem = f"{name} is not installed"
    if path := shutil.which(name):
        if not trial or (result := subprocess.run([path, *trial], capture_output=True, text=True)).returncode == 0:
            return path
        problem = f"{name} does not work here: {result.stderr}"
    assert not os.environ.get("REQUIRE_TEST_PROGRAMS"), problem
    return pytest.skip(problem)
