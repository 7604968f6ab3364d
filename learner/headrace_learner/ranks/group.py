"""How ranks reach each other. Everything is built on one exchange, in which each gets what all gave.

So each rank adds gradients up for itself, in rank order. The sum then depends on no library's choice of algorithm,
and `headrace reproduce` gets the same bits in one process.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from headrace_learner.ranks.seat import ALONE, MAX_RANKS, Seat
from headrace_schemas.errors import HeadraceError

# As long as the slowest rank may take to fill its store. One that dies is noticed at once.
_PATIENCE = timedelta(minutes=30)
_FIRST_BYTES = 4096


class RankLostError(HeadraceError):
    """The ranks are out of step, so all of them have to start again."""


class Group:
    """Of one rank."""

    seat = ALONE

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked. All give the same shape."""
        return tensor.unsqueeze(0)

    def exchange(self, data: bytes) -> list[bytes]:
        """Every rank's bytes. Most are short enough to travel with their length."""
        framed = len(data).to_bytes(8, "little") + data
        starts = self._gather_bytes(framed[:_FIRST_BYTES], _FIRST_BYTES)
        ends = [8 + int.from_bytes(start[:8], "little") for start in starts]
        if max(ends) > _FIRST_BYTES:
            rests = self._gather_bytes(framed[_FIRST_BYTES:], max(ends) - _FIRST_BYTES)
            starts = [start + rest for start, rest in zip(starts, rests, strict=True)]
        return [start[8:end] for start, end in zip(starts, ends, strict=True)]

    def _gather_bytes(self, data: bytes, size: int) -> list[bytes]:
        rows = self.gather(torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8))
        return [row.tobytes() for row in rows.numpy()]


class _Processes(Group):
    def __init__(self, seat: Seat) -> None:
        self.seat = seat

    def gather(self, tensor: Tensor) -> Tensor:
        # As bytes, since neither backend takes every dtype.
        mine = tensor.contiguous().view(-1).view(torch.uint8)
        rows = mine.new_empty(self.seat.ranks, len(mine))
        try:
            distributed.all_gather(list(rows), mine)
        except RuntimeError as error:
            raise RankLostError(f"rank {self.seat.rank} has lost another rank: {str(error)[:300]}") from error
        return rows.view(tensor.dtype).view(self.seat.ranks, *tensor.shape)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def on_one_machine() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")


@contextmanager
def joined(device: torch.device) -> Iterator[Group]:
    """The ranks that torchrun started, or else this process alone."""
    seat = Seat(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
    if seat.ranks == 1:
        yield Group()
        return
    if seat.ranks > MAX_RANKS:
        raise HeadraceError(f"a learner has at most {MAX_RANKS} ranks, and torchrun started {seat.ranks}")
    if on_one_machine():  # Their ports have no authentication.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store, *_ = next(rendezvous("env://", timeout=_PATIENCE))
    # Torchrun's store outlives a restart, and with it the addresses of the ranks that died.
    store = PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=_PATIENCE, world_size=seat.ranks, rank=seat.rank, store=store)
    try:
        yield _Processes(seat)
    finally:
        distributed.destroy_process_group()
