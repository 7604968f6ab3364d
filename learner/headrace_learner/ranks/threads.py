"""Ranks that take turns in one process, to rebuild what several processes trained."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from headrace_learner.ranks.group import Group
from headrace_learner.ranks.seat import Seat

ResultT = TypeVar("ResultT")


class _Turns(Group):
    def __init__(self, seat: Seat, turn: threading.Lock, barrier: threading.Barrier, given: list[Tensor]) -> None:
        self.seat, self._turn, self._barrier, self._given = seat, turn, barrier, given

    def gather(self, tensor: Tensor) -> Tensor:
        self._given[self.seat.rank] = tensor
        with self._others_run():
            self._barrier.wait()
            stacked = torch.stack(self._given)
            self._barrier.wait()
        return stacked

    @contextmanager
    def _others_run(self) -> Iterator[None]:
        """Torch's generators belong to the process, so each rank gets its own state back with its turn."""
        with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):  # type: ignore[no-untyped-call]
            self._turn.release()
            try:
                yield
            finally:
                self._turn.acquire()


def in_turns(ranks: int, work: Callable[[Group], ResultT]) -> ResultT:
    """Gives rank 0's result, or raises the first error of any."""
    if ranks == 1:
        return work(Group())
    turn, barrier, given = threading.Lock(), threading.Barrier(ranks), [torch.empty(0)] * ranks
    results: dict[int, ResultT] = {}
    errors: list[BaseException] = []

    def run(rank: int) -> None:
        try:
            with turn:
                results[rank] = work(_Turns(Seat(rank, ranks), turn, barrier, given))
        except BaseException as error:
            errors.append(error)
            barrier.abort()

    threads = [threading.Thread(target=run, args=[rank], daemon=True) for rank in range(ranks)]
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            thread.join()
    finally:
        barrier.abort()
    if errors:
        raise errors[0]
    return results[0]
