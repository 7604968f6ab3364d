"""The SDK's entry point."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, SupportsFloat

from msgspec.structs import replace
from numpy.typing import ArrayLike

from headrace_agents import checks, decisions
from headrace_agents.baseline import EXPLORATION, Baseline, checked_spaces
from headrace_agents.choosing import Action
from headrace_agents.connection import CLOSE_SECONDS, Connection, Options, Parts, checked_cluster
from headrace_agents.decisions import Decision, Name, Question
from headrace_agents.deferred import Pending
from headrace_agents.episode import Episode, act_together
from headrace_agents.packing import Observation
from headrace_agents.sender import Delivery
from headrace_agents.serving import Serving
from headrace_infra import folders, telemetry
from headrace_schemas.decisions import Event
from headrace_schemas.spaces import Spaces
from headrace_schemas.topics import Topics


class Agent:
    """Acts on the loop's newest policy, and publishes each step. Safe to share between threads.

    Args:
        name: The loop's name, as in the learner's settings.
        bootstrap_servers: Kafka brokers, separated by commas.
        kafka: librdkafka settings, such as those for TLS and SASL.
        schema_registry: A schema registry's URL, or the settings of Confluent's client for it.
        agent_id: Names this agent in its steps. By default, the host name and process id.
        timeout_seconds: How long to wait for a first policy, from Kafka or from the cache.
        state_dir: Holds the spool and the cached policy. By default `HEADRACE_STATE_DIR`, or else
            the user's state folder.
        spool_bytes: The most that this process keeps on disk while Kafka is away.
        seed: Seeds exploration in episodes.
        policy: With False, the agent starts at once and loads nothing. It can only report on decisions.
        baseline: Your own rule, from an observation to an action. It acts until a learned version has beaten it,
            and whenever no version can.
        baseline_exploration: The most exploration while the rule is live.
        spaces: Gymnasium's observation and action spaces. With a baseline, they let an agent that has never
            reached Kafka spool its steps, instead of holding them in memory.
    """

    def __init__(
        self,
        name: str,
        bootstrap_servers: str = "localhost:9092",
        *,
        kafka: Mapping[str, Any] | None = None,
        schema_registry: str | Mapping[str, Any] | None = None,
        agent_id: str | None = None,
        timeout_seconds: float = 30.0,
        state_dir: str | os.PathLike[str] | None = None,
        spool_bytes: int = 2**30,
        seed: int | None = None,
        policy: bool = True,
        baseline: Callable[..., Action] | None = None,
        baseline_exploration: float = EXPLORATION,
        spaces: Spaces | tuple[Any, Any] | None = None,
    ) -> None:
        cluster = checked_cluster(bootstrap_servers, kafka, schema_registry)
        if agent_id is not None and not (
            isinstance(agent_id, str) and agent_id.isprintable() and len(agent_id) <= checks.MAX_NAME_CHARACTERS
        ):
            raise checks.refuse("agent_id", f"up to {checks.MAX_NAME_CHARACTERS} printable characters", agent_id)
        if not isinstance(spool_bytes, int | float) or not spool_bytes >= 0:
            raise checks.refuse("spool_bytes", "a number that is 0 or more", spool_bytes)
        if not isinstance(state_dir, str | os.PathLike | None):
            raise checks.refuse("state_dir", "a path", state_dir)
        try:
            topics = Topics(name)
        except ValueError as error:
            raise checks.InputError(str(error)) from None
        folder = Path(state_dir or folders.state_dir()).absolute()
        options = Options(
            cluster,
            topics,
            agent_id,
            folder,
            spool_bytes,
            checks.seed(seed),
            checks.flag("policy", policy),
            None if baseline is None else Baseline.of(baseline, baseline_exploration),
            checked_spaces(spaces),
        )
        self._connection = Connection(options, checks.seconds(timeout_seconds))

    @property
    def serving(self) -> Serving:
        return self._parts.serving

    @property
    def spaces(self) -> Spaces:
        return self.serving.require_packer().spaces

    @property
    def version(self) -> int:
        """The live version, which the next `act` uses unless a canary takes it. 0 stands for your own rule."""
        return self.serving.version

    @property
    def exploration(self) -> float:
        """The chance that the next `act` is random; for a Box, the bound of its noise as a share of the range."""
        return self.serving.exploration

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
        return Episode(self._connection, observation)

    def act(self, episodes: Iterable[Episode], masks: Any = None) -> list[Action]:
        """`Episode.act` for many episodes, in one inference. `masks` has a mask, or None, for each."""
        if not isinstance(episodes, Iterable):
            raise checks.refuse("episodes", "a list of episodes", episodes)
        return act_together(self._connection, list(episodes), masks)

    def decide(
        self,
        observation: Observation,
        *,
        id: Name | None = None,
        episode_id: Name | None = None,
        mask: ArrayLike | None = None,
    ) -> Decision:
        """Choose an action whose reward comes later, perhaps from another process. Never touches the network.

        A retry with the same `id` counts once, and gets the same action from the same version. Decisions that
        share an `episode_id` are the steps of one episode. Without one, each is an episode of its own.
        """
        return self.answer([self.question(observation, id=id, episode_id=episode_id, mask=mask)])[0]

    def question(
        self,
        observation: Observation,
        *,
        id: Name | None = None,
        episode_id: Name | None = None,
        mask: ArrayLike | None = None,
    ) -> Question:
        """Check what `decide` takes, to be answered together with others."""
        return decisions.question(self.serving, observation, id, episode_id, mask)

    def answer(self, questions: Sequence[Question]) -> list[Decision]:
        """`decide` for many questions, in one inference."""
        parts = self._connection.parts or self._connection.revive()
        return decisions.answer(parts, self._connection.options.topics.name, questions)

    def reward(
        self, decision_id: Name, reward: SupportsFloat, *, reward_id: Name | None = None, sender: str | None = None
    ) -> None:
        """Report a decision's reward. A retry with the same `reward_id` counts once; without one, each call counts."""
        self.report([decisions.reward(decision_id, reward, reward_id, sender)])

    def applied(self, decision_id: Name, action: ArrayLike) -> None:
        """Report the action really taken, if something overrode a decision."""
        packer = self.serving.packer if self._connection.options.policy else None
        self.report([decisions.override(packer, decision_id, action)])

    def end(self, episode_id: Name, observation: Observation | None = None, *, truncated: bool = False) -> None:
        """End an episode of decisions: for good, or with `truncated` as cut short at `observation`."""
        ending = decisions.ending(episode_id, truncated)
        if observation is None:
            return self.report([ending])
        decisions.require_window(serving := self.serving)
        last = serving.see(observation).packed
        if serving.packer:
            return self.report([replace(ending, observation=last)])
        return self._parts.sender.defer(Pending([last], lambda packed: replace(ending, observation=packed)))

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

    def note_environment(self, failures: int, problem: str | None) -> None:
        """For Headrace's own runner: how often its environments have failed, and why, while they keep failing."""
        self._parts.sender.reporter.note_environment(failures, problem)

    def report(self, events: list[Event]) -> None:
        """For Headrace's own HTTP service, which checks a whole batch before it reports any of it."""
        parts = self._connection.parts or self._connection.revive()
        if parts.follower:
            decisions.require_window(parts.serving)
        parts.sender.add_events(events, [telemetry.current_context()])

    @property
    def _parts(self) -> Parts:
        return self._connection.parts or self._connection.closed or self._connection.revive()
