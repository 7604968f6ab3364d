"""Compiled updates against the plain ones."""

import logging
import os
import time

import msgspec
import numpy as np
import pytest
import torch

from headrace_learner.algorithms.kernels import COMPILED, EAGER, Library
from headrace_learner.compiling import cache, compiler, trial
from headrace_learner.compiling.compiler import Compiler
from headrace_learner.compiling.tracing import trace
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import JOURNAL, JournalRound
from headrace_schemas.spaces import Space, Spaces
from tests.support.made_steps import SPACES, as_bytes, make_trainer
from tests.support.programs import program
from tests.support.waiting import wait_until

LEVERS = Space("box", "float32", (2,), low=(-1.0, 0.0), high=(1.0, 5.0))
BOX = Spaces.checked([Space("box", "float32", (3,))], LEVERS)
MIXED = Spaces.checked([Space("box", "float64", (20,), key="a"), Space.discrete(5, "b")], Space.discrete(17))
CASES = {
    "dqn": (SPACES, {}),
    "dqn in panels": (SPACES, {"hidden": [128, 160], "batch_size": 32, "dueling": False, "weight_decay": 5.0}),
    "bandit with an embedding, from logs": (MIXED, {"name": "bandit", "closeness": 0.3}),
    "sac": (BOX, {"hidden": [128, 32], "batch_size": 32}),
    "wide sac": (BOX, {"hidden": [256, 256], "batch_size": 256}),
    "sac from logs": (BOX, {"closeness": 0.5, "batch_size": 32}),
}


def stand_in(case, threads=1):
    spaces, algorithm = CASES[case]
    recipe = {"algorithm": algorithm, "training": {"round_updates": 4, "threads": threads}}
    return trial.stand_in(msgspec.json.decode(cache.job_of(make_trainer(None, spaces, **recipe)), type=cache.Job))


def as_library(graph, inputs, names):
    return Library(torch.no_grad()(lambda given: [graph(*given)]), tuple(inputs[0].shape), names)


@pytest.mark.parametrize("case", CASES)
def test_the_graph_that_is_compiled_does_what_the_update_does(case, monkeypatch):
    monkeypatch.setattr(trial, "_TOLERANCE", 2e-3)
    trainer = stand_in(case)
    calls = trial.first_calls(trainer)
    for place, (update, inputs) in calls.items():
        graph, names = trace(update, inputs, trainer.assembly.state)
        trainer.libraries[place] = as_library(graph, inputs, names)
        trial.check(trainer, place, inputs)

    assert len(calls) >= 2


def test_a_library_that_differs_is_refused():
    trainer = stand_in("dqn")
    update, inputs = trial.first_calls(trainer)[0]
    trainer.libraries[0] = Library(lambda given: [update(*given[:3], -given[3])], tuple(inputs[0].shape), [])

    with pytest.raises(HeadraceError, match=r"differs from the plain one in online\.weights"):
        trial.check(trainer, 0, inputs)


def test_without_a_compiler_training_goes_on_and_says_why(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_AFTER_SECONDS", 0)
    trainer = stand_in("dqn")
    waiting = Compiler(trainer)
    with caplog.at_level(logging.WARNING):
        for _ in range(4):
            waiting.step()

    assert trainer.kernel == EAGER
    assert [record.message for record in caplog.records] == [
        "updates stay uncompiled, and so slower: compiling needs no-such-compiler, which is not installed"
    ]


def test_an_embedding_is_compiled_only_for_one_thread():
    assert [stand_in("bandit with an embedding, from logs", threads).compilable for threads in (2, 1)] == [False, True]


def test_only_old_kernels_and_what_a_killed_compilation_left_are_pruned(tmp_path):
    for name, days in {"used": 29, "unused": 31, ".running": 0.1, ".left": 2}.items():
        (tmp_path / name / "inner").mkdir(parents=True)
        os.utime(tmp_path / name, (0, time.time() - days * 86_400))
    cache.prune(tmp_path)

    assert {path.name for path in tmp_path.iterdir()} == {"used", ".running"}


def test_a_learner_switches_between_rounds_and_its_version_is_rebuilt_bit_for_bit(loop, monkeypatch, tmp_path):
    program("g++")
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_LEAST_SPEEDUP", 0)
    monkeypatch.setattr(compiler.os, "setpriority", lambda *_: None)
    step, rounds = Compiler.step, iter(range(10**6))

    def ready_by_the_fourth_round(waiting):
        if next(rounds) == 3:
            monkeypatch.setattr(compiler, "_AFTER_SECONDS", 0)
            wait_until(lambda: step(waiting) or waiting._done, "the compilation", 280)
        step(waiting)

    monkeypatch.setattr(Compiler, "step", ready_by_the_fourth_round)
    loop.configure(algorithm={"hidden": [32, 32]}, rollout={"interval_seconds": 1000})
    loop.learn()
    loop.send(1100)
    status = loop.learn()
    journal = [entry for entry in loop.records(loop.topics.journal, *JOURNAL) if isinstance(entry, JournalRound)]
    arguments = "--version", status["latest_version"], "--output", tmp_path / "rebuilt.onnx", "--from-seed"
    loop.run("reproduce", *arguments)

    assert [entry.kernel for entry in journal] == [EAGER] * 3 + [COMPILED] * (len(journal) - 3)
    assert journal[-1].updates < 32
    assert (tmp_path / "rebuilt.onnx").read_bytes() == loop.exported()
    [folder] = (tmp_path / "cache" / "kernels").iterdir()
    cache.library_of(folder, 0).unlink()
    cache.library_of(folder, 0).write_bytes(b"torn")
    with pytest.raises(HeadraceError, match="is damaged"):
        cache.read_index(folder)


@pytest.mark.long
@pytest.mark.parametrize("case", list(CASES)[1:])
def test_machine_code_trains_as_the_plain_updates_do_and_the_same_each_time(case):
    program("g++")
    plain, compiled, again = (stand_in(case, 2 if case == "wide sac" else 1) for _ in range(3))
    before = plain.assembly.save()
    for trainer in (compiled, again):
        Compiler(trainer).require()
    losses = [[trainer.train(4) for _ in range(3)] for trainer in (plain, compiled, again)]

    assert as_bytes(again.snapshot()) == as_bytes(compiled.snapshot())
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)
    for name, weights in plain.assembly.save().items():
        distance = np.linalg.norm(compiled.assembly.save()[name] - weights)
        assert distance <= 0.05 * np.linalg.norm(weights - before[name]) + 1e-6, name
