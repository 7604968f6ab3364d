"""What every algorithm must do, built in or plugged in."""

import numpy as np
import onnx
import pytest
import torch

from headrace_learner.algorithms.assembly import Assembly
from headrace_learner.replay.working_set import WorkingSet
from headrace_learner.settings import Recipe, ReplaySettings
from headrace_learner.space_settings import SpacesSettings
from tests.support.made_steps import as_bytes, make_steps, make_trainer, source_of
from tests.support.tiny import CHOICE, LEVER, actions_of, learn_from, prepare

NOISY = "tests.support.plugins:Noisy"
CASES = {
    "dqn": (CHOICE, {}),
    "sac": (LEVER, {}),
    "bandit": (CHOICE, {"name": "bandit"}),
    "dqn, close to the logs": (CHOICE, {"closeness": 0.1}),
    "sac, close to the logs": (LEVER, {"closeness": 0.01}),
    "dqn, own network": (CHOICE, {"network": NOISY}),
    "sac, own network": (LEVER, {"network": NOISY}),
    "own algorithm": (CHOICE, {"name": "tests.support.plugins:Regression", "n_step": 1}),
}
every_case = pytest.mark.parametrize(("action", "algorithm"), CASES.values(), ids=CASES)
SEEN = np.float32([[3000, 0.001], [5000, 0.003]])


def record(agent, seed):
    """The second action pays where the first value is low, and the third where it is high. As levers: 15 and 25."""
    random = np.random.default_rng(seed)
    for high in random.integers(2, size=400):
        seen = SEEN[high] + random.normal(size=2) * [50, 0.0005]
        if agent.spaces.discrete:
            action = random.integers(3)
            cents = 100 * (action == 1 + high)
        else:
            action = random.uniform(10, 30)
            cents = -((action - 15 - 10 * high) ** 2)
        agent.episode(seen).record(action, seen, cents, terminated=True)


@every_case
def test_learns_checkpoints_resumes_exports_and_reproduces(loop, action, algorithm):
    loop.configure(training={"pretrain_updates": 0})
    agent = prepare(loop, action, 400, **algorithm)
    for seed in (0, 1):
        record(agent, seed)
        status = learn_from(loop, agent)

    assert (status["branch"], status["stored"], status["updates"]) == (3, 800, 800)
    model = loop.exported()
    best = [1, 2] if action is CHOICE else pytest.approx([15, 25], abs=1.5)
    assert actions_of(model, SEEN).ravel().tolist() == best
    assert onnx.load_from_string(loop.exported("--checkpoint", "latest")).graph == onnx.load_from_string(model).graph
    loop.here("reproduce", "--version", status["live_version"], "--output", loop.folder / "rebuilt.onnx")
    assert (loop.folder / "rebuilt.onnx").read_bytes() == model


def spaces_with(action):
    return SpacesSettings(observation={"type": "box", "shape": [2]}, action=action).resolve()


def random_steps(spaces):
    random = np.random.default_rng(0)
    steps = make_steps(800, spaces, episode=np.arange(800) // 10, index=np.arange(800) % 10, reward=random.random(800))
    steps["observation"], steps["next_observation"] = random.normal(size=(2, 800, 2))
    steps["applied"] = random.integers(3, size=800) if spaces.discrete else random.uniform(10, 30, (800, 1))
    if spaces.discrete:
        steps["mask"] = random.integers(8, size=(800, 1))
    return steps


@every_case
def test_resume_restores_only_part(action, algorithm):
    """Networks, targets, optimisers, temperature and normalisation, across a refit."""

    def run(trainer, rounds):
        for _ in range(rounds):
            trainer.admit(steps[trainer.steps : trainer.steps + 100])
            trainer.train(40)
        return trainer.snapshot()

    steps = random_steps(spaces := spaces_with(action))
    settings = algorithm | {"hidden": [8], "batch_size": 16}
    straight, first, second = (make_trainer(source_of(steps), spaces, algorithm=settings) for _ in range(3))
    start = straight.snapshot()
    second.restore(run(first, 4))
    end = run(straight, 8)
    assert as_bytes(run(second, 4)) == as_bytes(end)
    unchanged = {name for name, value in end.algorithm.items() if (value == start.algorithm[name]).all()}
    assert all("frozen" in name or name.endswith(".mix") for name in unchanged)


@every_case
def test_an_update_stays_on_its_device_and_reads_no_value_back(action, algorithm):
    """A CUDA graph needs both. Meta tensors have no values, and do not mix with the CPU's."""
    meta, spaces = torch.device("meta"), spaces_with(action)
    working_set = WorkingSet(spaces, ReplaySettings(capacity=1000), meta, None)
    working_set.admit(random_steps(spaces))
    batches = working_set.table.gather(*working_set.draw(np.full((2, 4), 0.5)), 3, 0.9)
    errors = Assembly(spaces, Recipe(algorithm=algorithm), meta).learn(batches)
    assert (errors.device, errors.shape) == (meta, (2, 4))
