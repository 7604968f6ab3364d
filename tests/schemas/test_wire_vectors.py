import json
from importlib.resources import files

import pytest

from headrace_schemas.errors import MalformedError
from headrace_schemas.records import Rollout, decode
from headrace_schemas.steps import ARMS
from tests.support import wire_vectors

VECTORS = json.loads(wire_vectors.PATH.read_text())


def test_the_published_vectors_are_what_the_python_code_gives():
    assert wire_vectors.PATH.read_text() == wire_vectors.text(), "run: python -m tests.support.wire_vectors"


def test_they_cover_every_schema_and_every_arm_that_can_be_drawn():
    schemas = {file.name for file in files("headrace_schemas").joinpath("avro").iterdir()}
    assert {f"{name}.avsc" for name in VECTORS["headers"]} == schemas
    assert {case["arm"] for case in VECTORS["arms"]} == set(ARMS) - {"baseline"}


@pytest.mark.parametrize("case", VECTORS["unreadable_rollouts"], ids=lambda case: case["why"])
def test_the_unreadable_ones_are_refused(case):
    with pytest.raises(MalformedError):
        decode(bytes.fromhex(case["hex"]), Rollout)
