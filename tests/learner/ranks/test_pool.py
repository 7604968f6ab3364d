"""Ranks' arithmetic, with the ranks as threads."""

import numpy as np
import pytest
import torch

from headrace_learner.ranks.pool import Pool
from headrace_learner.ranks.seat import Seat
from headrace_learner.ranks.threads import in_turns
from headrace_learner.settings import Recipe
from headrace_learner.training.rebuild import hear_all
from headrace_learner.training.trainer import Trainer
from headrace_schemas.spaces import Space, Spaces
from tests.support.made_steps import CPU, SPACES, as_bytes, make_steps, numbered, source_of

BOX = Spaces.checked([Space("box", "float32", (2,))], Space("box", "float32", (1,), low=(-1.0,), high=(1.0,)))


def trained(shares, spaces=SPACES, rounds=3, updates=8, **recipe):
    """A trainer for each share of steps."""
    trainers = {}

    def work(group):
        steps = shares[group.seat.rank]
        trainer = Trainer(spaces, Recipe.model_validate(recipe), CPU, source_of(steps), group=group)
        trainers[group.seat.rank] = trainer
        trainer.admit(steps)
        hear_all(trainer, group)
        for _ in range(rounds):
            trainer.train(updates)

    in_turns(len(shares), work)
    return [trainers[rank] for rank in range(len(shares))]


def weights_of(trainer):
    return {name: value.tobytes() for name, value in trainer.assembly.save().items()}


def test_a_gradient_counts_by_the_steps_behind_it_and_an_empty_ranks_not_at_all():
    def work(group):
        pool = Pool(group, CPU)
        pool.weigh([300, 0, 100])
        return pool.average(torch.tensor([[4.0, 0.0], [np.nan, np.inf], [0.0, 8.0]][group.seat.rank]))

    assert in_turns(3, work).tolist() == [3.0, 2.0]


@pytest.mark.parametrize("sizes", [(500, 500), (990, 10), (0, 700), (300, 0, 1)])
@pytest.mark.parametrize("spaces", [SPACES, BOX], ids=["dqn", "sac"])
def test_gradients_alone_keep_weights_identical_whatever_the_skew(monkeypatch, spaces, sizes):
    monkeypatch.setattr(Pool, "settle", lambda pool, sums, state: sums)
    random = np.random.default_rng(0)
    shares = [make_steps(n, spaces, observation=random.normal(size=(n, 2)), reward=random.random(n)) for n in sizes]
    first, *others = trained(shares, spaces)

    assert all(weights_of(other) == weights_of(first) for other in others)
    assert weights_of(first) != weights_of(trained(shares, spaces, rounds=2)[0])


def test_skewed_ranks_learn_the_mean_of_all_steps_and_not_of_the_ranks():
    shares = [make_steps(count, reward=reward, terminated=True) for count, reward in ((900, 0.0), (100, 10.0))]
    algorithm = {"name": "bandit", "hidden": [8], "weight_decay": 0}
    assembly = trained(shares, rounds=10, updates=32, algorithm=algorithm)[0].assembly
    value = assembly.algorithm.policy.q(assembly.inputs([torch.zeros(1, 2)]))[0, 0].item()

    assert value / assembly.state["scales.value_gain"] + assembly.state["scales.value_centre"] == pytest.approx(1, 0.1)


def test_batch_norm_and_dropout_end_up_identical_and_repeatable():
    shares, algorithm = [numbered(0, 300), numbered(5000, 5900)], {"network": "tests.support.plugins:Noisy"}
    first, second = trained(shares, algorithm=algorithm)

    assert weights_of(first) == weights_of(second)
    assert as_bytes(trained(shares, algorithm=algorithm)[1].snapshot()) == as_bytes(second.snapshot())


def test_the_replay_ratio_counts_all_ranks_steps():
    first, second = trained([numbered(0, 700), numbered(700, 2000)], rounds=7, updates=31)

    assert first.owed(2000) == second.owed(2000) == 500 - 217
    assert first.overall.steps == 2000


def test_one_ranks_error_ends_all():
    def work(group):
        if group.seat.rank:
            raise ValueError("its own")
        group.gather(torch.zeros(1))

    with pytest.raises(ValueError, match="its own"):
        in_turns(2, work)


def test_bytes_of_any_length_are_exchanged():
    given = [b"", b"a" * 4088, bytes(range(256)) * 100]

    assert in_turns(3, lambda group: group.exchange(given[group.seat.rank])) == given


@pytest.mark.parametrize(
    ("name", "seat"),
    [("store", Seat()), ("store-1-of-3", Seat(1, 3)), ("store-3-of-3", None), ("store.replaced", None)],
)
def test_folders_name_their_rank(name, seat):
    assert Seat.of(name, "store") == seat
