"""The learner's own models, for every kind of space, choose in Java what they choose in Python."""

import numpy as np
import pytest

from headrace_agents.environments import from_gymnasium
from headrace_learner.algorithms.assembly import Assembly
from headrace_learner.release.onnx_export import OnnxExporter
from headrace_learner.settings import Recipe
from headrace_learner.training.snapshot import Progress
from tests.support.java import JavaError
from tests.support.kinds import ACTIONS, OBSERVATIONS
from tests.support.publisher import StandIn

pytestmark = pytest.mark.long
REFUSED = ("float16", "uint32")
CASES = [(name, "discrete") for name in OBSERVATIONS if name not in REFUSED]
CASES += [("vector", name) for name in ACTIONS if name != "discrete"]


def flat(value):
    if isinstance(value, dict):
        return {key: flat(part) for key, part in value.items()}
    return np.ravel(value).astype(float).tolist()


@pytest.mark.parametrize(("observed", "chosen"), CASES)
def test_java_and_python_log_the_same_steps(java, cluster, observed, chosen):
    observations = OBSERVATIONS[observed]
    observations.seed(0)
    spaces, random = from_gymnasium(observations, ACTIONS[chosen]), np.random.default_rng(0)
    exporter = OnnxExporter(Assembly(spaces, Recipe().for_spaces(spaces)), "loop")
    with StandIn(cluster, spaces) as stand_in:
        stand_in.publish(exporter.export(Progress(masked=chosen == "many choices")))
        java.join(stand_in)
        python = stand_in.agent()
        seen = [observations.sample() for _ in range(21)]
        masks = [(random.permutation(spaces.action.n) < 2).tolist() if spaces.discrete else None for _ in seen[1:]]
        masks[:5] = [None] * 5
        episode = python.episode(seen[0])
        java.episode(observation=flat(seen[0]))
        for mask, observation in zip(masks, seen[1:], strict=True):
            episode.act(mask)
            episode.observe(observation, 1.0)
            java.act(mask=mask)
            java.observe(observation=flat(observation), reward=1.0)
        python.flush()
        java.flush()
        steps = stand_in.steps()
    ours, theirs = steps[steps["episode"] == episode.id], steps[steps["episode"] != episode.id]
    assert len(ours) == len(theirs) == 20
    assert theirs["action"] == pytest.approx(ours["action"], rel=1e-5, abs=1e-5)
    for field in set(steps.dtype.names) - {"episode", "event_time", "action", "applied"}:
        np.testing.assert_array_equal(theirs[field], ours[field], field)


@pytest.mark.parametrize("dtype", REFUSED)
def test_other_dtypes_are_refused_by_name(java, cluster, dtype):
    with StandIn(cluster, from_gymnasium(OBSERVATIONS[dtype], ACTIONS["discrete"])) as stand_in:
        stand_in.publish()
        with pytest.raises(JavaError, match=f"does not support dtype {dtype}"):
            java.join(stand_in, seconds=5)
