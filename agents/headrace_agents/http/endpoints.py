"""What each path does, apart from HTTP."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from headrace_agents import decisions
from headrace_agents.agent import Agent
from headrace_agents.checks import InputError
from headrace_agents.http import bodies
from headrace_agents.http.batching import Batcher
from headrace_schemas.decisions import Event

GivenT = TypeVar("GivenT")
CheckedT = TypeVar("CheckedT")


class Replica:
    def __init__(self, agent: Agent, max_waiting: int) -> None:
        self.agent, self._batcher = agent, Batcher(agent, max_waiting)

    async def decide(self, body: bodies.Decide) -> bodies.Decision:
        self._batcher.require_room(1)
        return _plain((await self._batcher.decide([self._question(body)]))[0])

    async def decide_batch(self, body: bodies.DecideBatch) -> bodies.Decisions:
        self._batcher.require_room(len(body.decisions))
        questions = _check_each("decisions", self._question, body.decisions)
        return bodies.Decisions(list(map(_plain, await self._batcher.decide(questions))))

    async def reward(self, body: bodies.Reward) -> bodies.Accepted:
        self.agent.report([_outcome(body)])
        return bodies.Accepted(1)

    async def reward_batch(self, body: bodies.RewardBatch) -> bodies.Accepted:
        self.agent.report(_check_each("rewards", _outcome, body.rewards))
        return bodies.Accepted(len(body.rewards))

    async def applied(self, body: bodies.Applied) -> bodies.Accepted:
        self.agent.applied(body.decision_id, body.action)
        return bodies.Accepted(1)

    async def end(self, body: bodies.End) -> bodies.Accepted:
        self.agent.end(body.episode_id, body.observation, truncated=body.truncated)
        return bodies.Accepted(1)

    def _question(self, body: bodies.Decide) -> decisions.Question:
        return self.agent.question(body.observation, id=body.id, episode_id=body.episode_id, mask=body.mask)


def _plain(decision: decisions.Decision) -> bodies.Decision:
    name, action, probability, version = decision
    return bodies.Decision(name, action if isinstance(action, int) else action.tolist(), probability, version)


def _outcome(body: bodies.Reward) -> Event:
    return decisions.reward(body.decision_id, body.reward, body.reward_id, body.sender)


def _check_each(field: str, check: Callable[[GivenT], CheckedT], items: Sequence[GivenT]) -> list[CheckedT]:
    """All are checked before any is taken, so a refused batch can be mended and sent again."""
    checked: list[CheckedT] = []
    try:
        for item in items:
            checked.append(check(item))
    except InputError as error:
        raise InputError(f"{field}[{len(checked)}].{error}") from None
    return checked


class Endpoint(NamedTuple):
    summary: str
    call: Callable[[Replica, Any], Awaitable[object]]
    body: type
    answer: type = bodies.Accepted

    @property
    def status(self) -> int:
        return 202 if self.answer is bodies.Accepted else 200


ENDPOINTS = {
    "/decide": Endpoint("Choose an action", Replica.decide, bodies.Decide, bodies.Decision),
    "/decide/batch": Endpoint("Choose many actions", Replica.decide_batch, bodies.DecideBatch, bodies.Decisions),
    "/reward": Endpoint("Report a decision's reward", Replica.reward, bodies.Reward),
    "/reward/batch": Endpoint("Report many rewards", Replica.reward_batch, bodies.RewardBatch),
    "/applied": Endpoint("Report the action that overrode a decision", Replica.applied, bodies.Applied),
    "/end": Endpoint("End an episode", Replica.end, bodies.End),
}
