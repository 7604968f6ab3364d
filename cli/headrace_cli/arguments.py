"""What most commands take."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from headrace_agents import Agent
    from headrace_infra.kafka import Cluster
    from headrace_learner.settings import Settings

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The loop's headrace.toml.")]


def load(config: Path) -> "tuple[Settings, Cluster]":
    from headrace_infra.kafka import Cluster
    from headrace_learner.settings_file import load_settings

    settings = load_settings(config)
    return settings, Cluster(settings.kafka.bootstrap_servers)


def agent_maker(settings: "Settings") -> "partial[Agent]":
    """With the loop's baseline, if it has one."""
    from headrace_agents import Agent
    from headrace_learner import plugins

    make, rollout = partial(Agent, settings.name, settings.kafka.bootstrap_servers), settings.rollout
    if not rollout.baseline:
        return make
    rule = plugins.load("rollout.baseline", rollout.baseline).target
    return partial(
        make, baseline=rule, baseline_exploration=rollout.baseline_exploration, spaces=settings.spaces.resolve()
    )
