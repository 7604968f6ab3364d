import os
import shutil

import pytest


def program(name):
    """Its path. `make test` promises to need only Python, so a test that wants more is skipped, except in CI."""
    if path := shutil.which(name):
        return path
    assert not os.environ.get("REQUIRE_TEST_PROGRAMS"), f"{name} is not installed"
    return pytest.skip(f"{name} is not installed")
