import numpy as np
import psutil

from headrace_schemas.records import Status

STEPS_PER_WAVE, WAVES, BACKLOG_WAVES = 250_000, 24, 8


def test_under_overload_memory_levels_off_lag_is_reported_and_nothing_is_lost(loop):
    """Steps come hundreds of times faster than the updates that they earn can run."""
    loop.configure(replay={"capacity": 100_000}, checkpoints={"interval_seconds": 1})
    learner = psutil.Process(loop.start().process.pid)
    agent, random = loop.agent(), np.random.default_rng(0)
    actions, observations = random.integers(2, size=1000), random.normal(size=(1000, 4)).astype(np.float32)

    def wave():
        for _ in range(STEPS_PER_WAVE // 1000):
            agent.episode(observations[0]).record_many(actions, observations, actions, truncated=True)
        agent.flush()

    learner.suspend()
    for _ in range(BACKLOG_WAVES):
        wave()
    assert loop.run("status")["lag"] > 0
    learner.resume()

    memory = []
    for number in range(BACKLOG_WAVES + 1, WAVES + 1):
        wave()
        status = loop.until(lambda status, goal=number * STEPS_PER_WAVE: status.stored >= goal, "the wave")
        memory.append(learner.memory_info().rss)

    assert (status.stored, status.rejected, status.missed) == (WAVES * STEPS_PER_WAVE, 0, 0)
    assert 0 < status.updates < 0.25 * status.stored / 10
    assert any(status.lag for status in loop.records(loop.topics.status, Status))
    # The last eight waves hold 200 MB of steps.
    assert max(memory[-8:]) - max(memory[:-8]) < 64 * 2**20
