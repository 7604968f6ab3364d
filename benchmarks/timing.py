"""How work is timed. Peers use this too, so it imports nothing of Headrace."""

import itertools
import time

import numpy as np

BLOCK_STEPS, STEP_FLOATS = 256, 17
_MOST_BLOCKS = 16_000


def rate(work, seconds=1.0):
    """Units a second, where each call of `work` returns how many it did."""
    done, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        done += work()
    return done / elapsed


def warm_rate(work, seconds):
    """Leaves out the first calls, in which a side may compile."""
    work(), work(), rate(work, seconds / 4)
    return rate(work, seconds)


def microseconds(call, count):
    times = np.empty(count)
    for number in range(count):
        started = time.perf_counter_ns()
        call()
        times[number] = time.perf_counter_ns() - started
    return times / 1000


def store_rate(write, await_stored, seconds):
    """Steps a second, from the first `write` of a block until the store has said that it holds the last."""
    random = np.random.default_rng(0)
    # Enough different observations that compression finds no repeats which real steps would not have.
    pool = random.standard_normal((500, BLOCK_STEPS, STEP_FLOATS), np.float32)
    actions, rewards, blocks = random.integers(2, size=BLOCK_STEPS), random.random(BLOCK_STEPS), 0
    for duration in (seconds / 4, seconds):  # The first pass only warms up.
        started, before = time.perf_counter(), blocks
        while time.perf_counter() - started < duration and blocks - before < _MOST_BLOCKS:
            write(actions, pool[blocks % len(pool)], rewards)
            blocks += 1
        await_stored(blocks * BLOCK_STEPS)
    return (blocks - before) * BLOCK_STEPS / (time.perf_counter() - started)


def made_up_errors(*shape):
    """An endless supply of errors to set priorities from."""
    return itertools.cycle(np.random.default_rng(0).exponential(size=(64, *shape)).astype(np.float32))
