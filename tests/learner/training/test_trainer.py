import numpy as np
import pytest
import torch

from headrace_learner.training.trainer import DivergedError
from tests.support.made_steps import as_bytes, make_steps, make_trainer, numbered, source_of

STEPS = numbered(0, 10_100)


def run_owed(trainer):
    while updates := min(trainer.owed(trainer.steps), 32):
        trainer.train(updates)


@pytest.mark.parametrize("exponent", [0, 0.5])
def test_resume_restores_only_part(exponent):
    def run(trainer, rounds):
        for _ in range(rounds):
            trainer.admit(STEPS[trainer.steps : trainer.steps + 333])
            trainer.train(25)
        return trainer.snapshot()

    straight, first, second = (
        make_trainer(source_of(STEPS), replay={"capacity": 1000, "priority_exponent": exponent}) for _ in range(3)
    )
    second.restore(run(first, 4))
    assert as_bytes(run(second, 4)) == as_bytes(run(straight, 8))
    assert second.updates == 200


@pytest.mark.parametrize(("ratio", "more"), [(0.25, 25), (1.0, 100), (0.0, 0)])
def test_burst_of_updates_after_resume(ratio, more):
    tiny = {"hidden": [], "batch_size": 1, "dueling": False}
    before = make_trainer(None, algorithm=tiny, training={"replay_ratio": 0.25})
    before.admit(STEPS[:10_000])
    run_owed(before)
    after = make_trainer(source_of(STEPS), algorithm=tiny, training={"replay_ratio": ratio})
    after.restore(before.snapshot())
    assert (after.updates, after.owed(after.steps)) == (2500, 0)
    after.admit(STEPS[10_000:])
    run_owed(after)
    assert after.updates == 2500 + more


def test_no_update_is_owed_before_the_minimum_or_for_evicted_steps():
    trainer = make_trainer(None, replay={"capacity": 2000})
    assert [trainer.owed(steps) for steps in (999, 1000, 10**6)] == [0, 250, 500]
    assert [trainer.steps_for(updates) for updates in (1, 300)] == [1000, 1200]


def test_the_seed_alone_decides_the_first_weights():
    first, other, again = (as_bytes(make_trainer(None, seed=seed).snapshot()) for seed in (1, 2, 1))
    assert first == again != other


@pytest.mark.parametrize("name", ["online.weights", "target.weights", "online.adam_mean", "online.adam_square"])
def test_state_that_is_not_finite_stops_training(name):
    trainer = make_trainer(None)
    trainer.admit(STEPS[:100])
    trainer.assembly.state[name][0] = torch.inf
    with pytest.raises(DivergedError, match="by update 2"):
        trainer.train(2)


def test_the_largest_values_that_ingest_accepts_do_not_stop_training():
    trainer = make_trainer(None)
    trainer.admit(make_steps(2, observation=[[1e15, -1e15], [0, 1]], next_observation=1e15, reward=[1e15, -1e15]))
    assert np.isfinite(trainer.train(32))
