"""The rule that a team uses today, which serves as version 0."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from headrace_agents import checks
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Spaces

EXPLORATION = 0.05


class Baseline(NamedTuple):
    rule: Callable[..., Any]
    takes_mask: bool
    exploration: float

    @classmethod
    def of(cls, rule: Callable[..., Any], exploration: float) -> Self:
        if not callable(rule):
            raise checks.refuse("baseline", "a function from an observation to an action", rule)
        if not (isinstance(exploration, int | float) and 0 <= exploration <= 1):
            raise checks.refuse("baseline_exploration", "a number from 0 to 1", exploration)
        try:
            return cls(rule, "mask" in inspect.signature(rule).parameters, exploration)
        except ValueError:  # Some built-in functions have no signature.
            return cls(rule, False, exploration)

    def act(self, observation: Any, mask: Any) -> Any:
        try:
            return self.rule(observation, mask=mask) if self.takes_mask else self.rule(observation)
        except Exception as error:
            raise HeadraceError(f"the baseline raised {type(error).__name__}: {error}") from error


def checked_spaces(given: Spaces | tuple[Any, Any] | None) -> Spaces | None:
    if given is None or isinstance(given, Spaces):
        return given
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise checks.refuse("spaces", "a pair of Gymnasium spaces, for the observation and the action", given)
    from headrace_agents.environments import from_gymnasium  # Gymnasium is slow to import.

    return from_gymnasium(*given)
