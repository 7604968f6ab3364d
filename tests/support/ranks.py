"""A learner of several ranks, under torchrun."""

import sys
from contextlib import suppress
from functools import partial

import psutil
from filelock import FileLock

from headrace_learner.checkpoints import catalog
from headrace_learner.checkpoints.location import locations


def torchrun(loop, *options, ranks=2, restarts=0):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--max-restarts={restarts}", "-m", "headrace_cli", "learn", loop.config, *options]
    loop.learner = loop.spawn("ranks", command)
    loop.on_exit(partial(_end, psutil.Process(loop.learner.process.pid)))
    return loop.learner


def _end(launcher):
    """Ranks have sessions of their own, and would outlive a launcher that is killed."""
    if launcher.is_running():
        for process in [launcher, *launcher.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def kill_all(loop):
    """The ranks are not this process's children, and rank 0 holds the loop's lock until its last thread has ended."""
    _end(psutil.Process(loop.learner.process.pid))
    loop.learner.process.wait()
    with FileLock(loop.settings.loop_dir / "lock", timeout=60):
        pass


def rank_process(loop, rank):
    children = psutil.Process(loop.learner.process.pid).children()
    return next(child for child in children if child.environ().get("RANK") == str(rank))


def newest_parts(loop):
    found = catalog.complete(catalog.copies(locations(loop.settings), print))
    return catalog.readable(next(iter(found.values())), deep=True)


def agent_of_rank(loop, rank, ranks=2):
    """An agent's partition is left to chance, so this tries until one suits. Each try records a step."""
    for _ in range(60):
        agent = loop.agent()
        episode = agent.episode([0.0] * 4)
        episode.record(0, [0.0] * 4, 0.0, False, True)
        agent.flush()
        loop.tried = getattr(loop, "tried", 0) + 1
        if next(iter(agent.offsets)) % ranks == rank:
            return agent
        agent.close()
    raise AssertionError(f"no agent came to rank {rank}")
