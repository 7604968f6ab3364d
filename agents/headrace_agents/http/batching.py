"""Answers concurrent requests in one inference. Nobody waits for company: a batch is what came during the last."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from headrace_agents.agent import Agent
from headrace_agents.decisions import Decision, Question

_Request = tuple[list[Question], asyncio.Future[list[Decision]]]


class OverloadedError(Exception):
    pass


class Batcher:
    """Inference has a thread of its own, so that health checks and refusals stay quick under a slow model."""

    def __init__(self, agent: Agent, max_waiting: int) -> None:
        self._agent, self._max_waiting = agent, max_waiting
        self._thread = ThreadPoolExecutor(1, "headrace-inference")
        self._requests: list[_Request] = []
        self._waiting = 0
        self._task: asyncio.Task[None] | None = None

    def require_room(self, count: int) -> None:
        """An empty queue takes a batch of any size."""
        if self._waiting and self._waiting + count > self._max_waiting:
            raise OverloadedError(f"{self._waiting} decisions are waiting already; try again, or add a replica")

    def decide(self, questions: list[Question]) -> asyncio.Future[list[Decision]]:
        answered: asyncio.Future[list[Decision]] = asyncio.get_running_loop().create_future()
        self._requests.append((questions, answered))
        self._waiting += len(questions)
        self._task = self._task or asyncio.create_task(self._work())
        return answered

    async def _work(self) -> None:
        while self._requests:
            requests, self._requests = self._requests, []
            await self._answer(requests)
            self._waiting -= sum(len(asked) for asked, _ in requests)
        self._task = None

    async def _answer(self, requests: list[_Request]) -> None:
        questions = [question for asked, _ in requests for question in asked]
        try:
            decisions = iter(await asyncio.wrap_future(self._thread.submit(self._agent.answer, questions)))
        except Exception as error:
            # Nothing was recorded. One request that the rule cannot answer must not fail its neighbours.
            for request in requests:
                if len(requests) > 1:
                    await self._answer([request])
                elif not request[1].done():
                    request[1].set_exception(error)
            return
        for asked, answered in requests:
            share = list(islice(decisions, len(asked)))
            if not answered.done():
                answered.set_result(share)
