"""The SDK's entry point."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from headrace_agents import checks
from headrace_agents.choosing import Action
from headrace_agents.connection import CLOSE_SECONDS, Connection, Options, Parts
from headrace_agents.episode import Episode, act_together
from headrace_agents.packing import Observation, Packer
from headrace_agents.sender import Delivery
from headrace_infra import folders
from headrace_infra.kafka import Cluster
from headrace_schemas.topics import Topics

_MAX_AGENT_ID_CHARACTERS = 200


class Agent:
    """Acts on the loop's newest policy, and publishes each step. Safe to share between threads.

    Args:
        name: The loop's name, as in the learner's settings.
        bootstrap_servers: Kafka brokers, separated by commas.
        agent_id: Names this agent in its steps. By default, the host name and process id.
        timeout_seconds: How long to wait for a first policy, from Kafka or from the cache.
        state_dir: Holds the spool and the cached policy. By default `HEADRACE_STATE_DIR`, or else
            the user's state folder.
        spool_bytes: The most that this process keeps on disk while Kafka is away.
        seed: Seeds exploration.
    """

    def __init__(
        self,
        name: str,
        bootstrap_servers: str = "localhost:9092",
        *,
        agent_id: str | None = None,
        timeout_seconds: float = 30.0,
        state_dir: str | os.PathLike[str] | None = None,
        spool_bytes: int = 2**30,
        seed: int | None = None,
    ) -> None:
        if not isinstance(bootstrap_servers, str) or not bootstrap_servers:
            raise checks.refuse("bootstrap_servers", "text such as 'host1:9092,host2:9092'", bootstrap_servers)
        if agent_id is not None and not (
            isinstance(agent_id, str) and agent_id.isprintable() and len(agent_id) <= _MAX_AGENT_ID_CHARACTERS
        ):
            raise checks.refuse("agent_id", f"up to {_MAX_AGENT_ID_CHARACTERS} printable characters", agent_id)
        if not isinstance(spool_bytes, int | float) or not spool_bytes >= 0:
            raise checks.refuse("spool_bytes", "a number that is 0 or more", spool_bytes)
        if not isinstance(state_dir, str | os.PathLike | None):
            raise checks.refuse("state_dir", "a path", state_dir)
        try:
            topics = Topics(name)
        except ValueError as error:
            raise checks.InputError(str(error)) from None
        folder = Path(state_dir or folders.state_dir()).absolute()
        options = Options(Cluster(bootstrap_servers), topics, agent_id, folder, spool_bytes, checks.seed(seed))
        self._connection = Connection(options, checks.seconds(timeout_seconds))
        self.spaces = self._parts.follower.serving.policy.spaces
        self._packer = Packer(self.spaces)

    @property
    def version(self) -> int:
        """The policy version that the next `act` uses."""
        return self._parts.follower.serving.policy.version

    @property
    def exploration(self) -> float:
        """The chance that the next `act` is random; for a Box, the bound of its noise as a share of the range."""
        return self._parts.follower.serving.exploration

    @property
    def delivery(self) -> Delivery:
        """How many steps are acknowledged, waiting and lost."""
        return self._parts.sender.delivery

    @property
    def offsets(self) -> dict[int, int]:
        """For each partition that this agent writes to, the offset after its last acknowledged message."""
        return self._parts.sender.courier.offsets

    def episode(self, observation: Observation) -> Episode:
        """Start an episode at its first observation."""
        return Episode(self._connection, self._packer, observation)

    def act(self, episodes: Iterable[Episode], masks: Any = None) -> list[Action]:
        """`Episode.act` for many episodes, in one inference. `masks` has a mask, or None, for each."""
        if not isinstance(episodes, Iterable):
            raise checks.refuse("episodes", "a list of episodes", episodes)
        return act_together(self._connection, list(episodes), masks)

    def flush(self, timeout_seconds: float = 30.0) -> None:
        """Return once Kafka has acknowledged every step so far, or raise `DeliveryError`."""
        self._parts.sender.flush(checks.seconds(timeout_seconds))

    def close(self, timeout_seconds: float = CLOSE_SECONDS) -> Delivery:
        """Flush and stop. What Kafka does not take in time stays in the spool, and is logged and returned."""
        return self._connection.close(checks.seconds(timeout_seconds))

    async def aflush(self, timeout_seconds: float = 30.0) -> None:
        """`flush`, without blocking the event loop."""
        import asyncio  # Only programs that have already paid for it get here.

        await asyncio.to_thread(self.flush, timeout_seconds)

    async def aclose(self, timeout_seconds: float = CLOSE_SECONDS) -> Delivery:
        """`close`, without blocking the event loop."""
        import asyncio

        return await asyncio.to_thread(self.close, timeout_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def _parts(self) -> Parts:
        return self._connection.parts or self._connection.closed or self._connection.revive()
