import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace_learner.replay.priorities import PriorityTree
from headrace_learner.replay.store import ReplayStore
from headrace_learner.replay.working_set import WorkingSet
from headrace_learner.settings import ReplaySettings
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Spaces
from tests.support.made_steps import CPU, SPACES, append, as_bytes, make_trainer, numbered, numbers_in


@given(st.sampled_from([1, 2, 16, 17, 300, 4096, 4097, 70_000]), st.integers(0, 2**32))
def test_priority_tree_agrees_with_a_running_sum(capacity, seed):
    random, tree, twin = np.random.default_rng(seed), PriorityTree(capacity, CPU), np.zeros(capacity, np.int64)
    for _ in range(6):
        values = random.integers(1, 2 ** random.integers(1, 37), random.integers(1, min(capacity, 40) + 1))
        if random.random() < 0.5:
            slot = int(random.integers(capacity - len(values) + 1))
            tree.set_run(slot, torch.tensor(values))
            twin[slot : slot + len(values)] = values
        else:
            slots = random.integers(capacity, size=len(values))
            tree.set(torch.tensor(slots), torch.tensor(values))
            twin[slots] = 0
            np.maximum.at(twin, slots, values)
        fractions = np.append(random.random(50), [0, np.nextafter(1, 0)])
        points = np.minimum((fractions * twin.sum()).astype(np.int64), twin.sum() - 1)
        assert tree.draw(torch.tensor(fractions)).tolist() == np.searchsorted(twin.cumsum(), points, "right").tolist()


@pytest.mark.parametrize("exponent", [0, 0.5])
@pytest.mark.parametrize("count", [30, 250])
def test_all_steps_within_capacity_are_drawn_and_no_others(exponent, count):
    working_set = WorkingSet(SPACES, ReplaySettings(capacity=100, priority_exponent=exponent), CPU, None)
    working_set.admit(numbered(0, count))
    slots, _ = working_set.draw(np.random.default_rng(0).random((4, 1000)))
    assert set(numbers_in(working_set, slots)) == set(range(max(0, count - 100), count))


def test_importance_weights_undo_priorities():
    working_set = WorkingSet(SPACES, ReplaySettings(capacity=2, priority_exponent=1, importance_exponent=1), CPU, None)
    working_set.admit(numbered(0, 2))
    working_set.prioritize(torch.tensor([0, 1]), torch.tensor([1.0, -9.0]))
    slots, weights = working_set.draw((np.arange(10)[None] + 0.5) / 10)
    assert slots.tolist() == [[0] + [1] * 9]
    assert weights[0].tolist() == pytest.approx([5] + [5 / 9] * 9)


def test_too_small_a_budget_is_refused_with_one_that_works():
    spaces = Spaces.of((10_000,), 2)
    with pytest.raises(HeadraceError, match=r"replay\.memory_mb: expected at least 40 "):
        WorkingSet(spaces, ReplaySettings(memory_mb=1), CPU, None)
    WorkingSet(spaces, ReplaySettings(memory_mb=40), CPU, None)


# BUDGET is the half of 2 MB that is left to tensors.
CAPACITY, STORED, BUDGET = 150_000, 180_000, 2**20


@pytest.fixture
def store(tmp_path):
    with ReplayStore(tmp_path / "store", SPACES) as store:
        for start in range(0, STORED, 1000):
            append(store, numbered(start, start + 1000))
        yield store


def tensor_bytes(value):
    if isinstance(value, torch.Tensor):
        return {value.untyped_storage().data_ptr(): value.untyped_storage().nbytes()}
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    parts = value if isinstance(value, list) else fields.values()
    return {key: size for part in parts for key, size in tensor_bytes(part).items()}


@pytest.mark.parametrize("exponent", [0, 0.5])
def test_replay_must_fit_in_memory(store, exponent):
    settings = ReplaySettings(capacity=CAPACITY, memory_mb=2, priority_exponent=exponent)
    working_set, random = WorkingSet(SPACES, settings, CPU, store.rows), np.random.default_rng(0)
    assert CAPACITY * store.dtype.itemsize >= 4 * settings.memory_mb * 2**20
    for end in range(10_000, STORED + 1, 10_000):
        working_set.admit(numbered(end - 10_000, end))
        drawn = numbers_in(working_set, working_set.draw(random.random((1, 1000)))[0])
        assert end - CAPACITY <= drawn.min() <= drawn.max() < end
    store.evict(working_set.first)
    drawn = np.concatenate([numbers_in(working_set, working_set.draw(random.random((8, 512)))[0]) for _ in range(40)])
    assert BUDGET / 2 < sum(tensor_bytes(working_set).values()) <= BUDGET
    assert STORED - CAPACITY <= drawn.min() < STORED - CAPACITY + 500
    assert STORED - 10 <= drawn.max() < STORED
    shares = np.histogram(drawn, 10, (STORED - CAPACITY, STORED))[0] / len(drawn)
    assert shares == pytest.approx([0.1] * 10, abs=0.015)


def test_replay_must_fit_in_memory_and_resumes_bit_for_bit_while_rotating(store):
    def run(trainer, ends):
        for end in ends:
            trainer.admit(numbered(trainer.steps, end))
            trainer.train(4)
        return trainer.snapshot()

    straight, resumed = (make_trainer(store.rows, replay={"capacity": CAPACITY, "memory_mb": 1}) for _ in range(2))
    halfway = run(straight, [5000, 50_000, 149_000, 160_003])
    store.evict(halfway.progress.first_step)
    resumed.restore(halfway)
    later = [160_003, 161_000, 170_007, STORED]
    assert as_bytes(run(resumed, later)) == as_bytes(run(straight, later))


@pytest.mark.parametrize("exponent", [0, 0.5])
def test_batches_are_made_on_the_training_device(exponent):
    """Meta tensors stand in for a GPU's: they have no values, and do not mix with the CPU's."""
    meta = torch.device("meta")
    working_set = WorkingSet(SPACES, ReplaySettings(capacity=300, priority_exponent=exponent), meta, None)
    working_set.admit(numbered(0, 400))
    slots, weights = working_set.draw(np.full((2, 4), 0.5))
    batches = working_set.table.gather(slots, weights, 3, 0.9)
    working_set.prioritize(slots, batches.reward)
    parts = [part[0] if isinstance(part, list) else part for part in batches]
    assert {(part.device, part.shape[:2]) for part in parts} == {(meta, (2, 4))}
