"""A rank's place among the others."""

import re
from typing import NamedTuple

MAX_RANKS = 64


class Seat(NamedTuple):
    rank: int = 0
    ranks: int = 1

    def owns(self, partition: int) -> bool:
        return partition % self.ranks == self.rank

    def named(self, stem: str) -> str:
        """The name of a folder of this rank's own."""
        return stem if self.ranks == 1 else f"{stem}-{self.rank}-of-{self.ranks}"

    @classmethod
    def of(cls, name: str, stem: str) -> "Seat | None":
        """The reverse of `named`."""
        match = re.fullmatch(rf"{stem}(?:-([0-9]{{1,2}})-of-([0-9]{{1,2}}))?", name)
        seat = match and cls(*map(int, filter(None, match.groups())))
        return seat if seat and seat.rank < seat.ranks and seat.named(stem) == name else None


ALONE = Seat()
