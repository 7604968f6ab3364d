"""The names of a loop's topics."""

import re
from dataclasses import dataclass

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}")


@dataclass(frozen=True)
class Topics:
    """Every topic of the loop called `name`."""

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise ValueError(
                "name: expected 1 to 200 letters, digits, '.', '_' or '-', starting with a letter or digit; "
                f"got {self.name!r}"
            )

    @property
    def transitions(self) -> str:
        return f"{self.name}.transitions"

    @property
    def decisions(self) -> str:
        return f"{self.name}.decisions"

    @property
    def unjoined(self) -> str:
        return f"{self.name}.unjoined"

    @property
    def joins(self) -> str:
        return f"{self.name}.joins"

    @property
    def rejected(self) -> str:
        return f"{self.name}.rejected"

    @property
    def policies(self) -> str:
        return f"{self.name}.policies"

    @property
    def rollout(self) -> str:
        return f"{self.name}.rollout"

    @property
    def control(self) -> str:
        return f"{self.name}.control"

    @property
    def guard(self) -> str:
        return f"{self.name}.guard"

    @property
    def history(self) -> str:
        return f"{self.name}.history"

    @property
    def agents(self) -> str:
        return f"{self.name}.agents"

    @property
    def returns(self) -> str:
        return f"{self.name}.returns"

    @property
    def journal(self) -> str:
        return f"{self.name}.journal"

    @property
    def status(self) -> str:
        return f"{self.name}.status"
