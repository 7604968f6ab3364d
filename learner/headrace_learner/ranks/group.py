"""How ranks reach each other. Everything is built on one exchange, in which each gets what all gave.

So each rank adds gradients up for itself, in rank order. The sum then depends on no library's choice of algorithm,
and `headrace reproduce` gets the same bits in one process.
"""

import logging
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

logger = logging.getLogger(__name__)

# As long as the slowest rank may take to fill its store. When one dies, torchrun ends the others at once.
_PATIENCE = timedelta(minutes=30)
_FIRST_BYTES = 4096


class RankLostError(HeadraceError):
    """The ranks are out of step, so all of them have to start again."""


class OtherRankError(BaseException):
    """Another rank has left a round, and will say why. It passes through plug-ins, which are not to blame."""


class Group:
    """Of one rank."""

    seat, orphaned = ALONE, False

    def roll_call(self, present: bool = True) -> None:
        """Comes before each exchange of a round, so that a rank which fails has a known place to tell the others."""
        if self.seat.ranks > 1 and not self.gather(torch.tensor(present)).all() and present:
            raise OtherRankError

    @contextmanager
    def in_a_round(self) -> Iterator[None]:
        try:
            yield
        except RankLostError:
            raise
        except Exception:
            self.roll_call(present=False)
            raise
        self.roll_call()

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
        self.seat, self._launcher = seat, os.getppid()

    @property
    def orphaned(self) -> bool:  # type: ignore[override]
        """Ranks have sessions of their own, and would outlive a torchrun that is killed."""
        return os.getppid() != self._launcher

    def gather(self, tensor: Tensor) -> Tensor:
        try:
            # As bytes, since neither backend takes every dtype.
            mine = tensor.contiguous().view(-1).view(torch.uint8)
            rows = mine.new_empty(self.seat.ranks, len(mine))
            distributed.all_gather(list(rows), mine)
        except RuntimeError as error:
            raise RankLostError(f"rank {self.seat.rank} has lost another rank: {str(error)[:300]}") from error
        return rows.view(tensor.dtype).view(self.seat.ranks, *tensor.shape)


def under_torchrun() -> bool:
    """Other launchers set RANK and WORLD_SIZE too, for jobs that may only contain a learner."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"]) if under_torchrun() else 0


def on_one_machine() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")


@contextmanager
def joined(device: torch.device) -> Iterator[Group]:
    """The ranks that torchrun started, or else this process alone."""
    seat = Seat(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if under_torchrun() else ALONE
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
    logger.info("rank %d of %d is waiting for the others", *seat)
    store, *_ = next(rendezvous("env://", timeout=_PATIENCE))
    # Torchrun's store outlives a restart, and with it the addresses of the ranks that died.
    store = PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=_PATIENCE, world_size=seat.ranks, rank=seat.rank, store=store)
    yield _Processes(seat)
    distributed.destroy_process_group()  # Not after an error, since NCCL may wait in it for ranks that are gone.
