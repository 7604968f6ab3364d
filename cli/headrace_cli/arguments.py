"""What most commands take."""

import re
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace_schemas.errors import HeadraceError

if TYPE_CHECKING:
    from headrace_agents import Agent
    from headrace_infra.kafka import Cluster
    from headrace_learner.settings import Settings

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The loop's headrace.toml.")]
ProbePort = Annotated[int | None, typer.Option(min=1, max=65535, help="Serve /health and /ready on this port.")]
ProbeHost = Annotated[str, typer.Option(help="And on this address.")]


_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def micros_of(option: str, text: str, whole_second: bool = False) -> int:
    """An ISO 8601 time, or one ago such as 15m. With `whole_second` its end, since listings show no less."""
    try:
        if ago := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd])", text.strip()):
            return round((datetime.now().timestamp() - float(ago[1]) * _UNIT_SECONDS[ago[2]]) * 10**6)
        moment = datetime.fromisoformat(text.strip())
        return round(moment.timestamp() * 10**6) + (999_999 if whole_second and not moment.microsecond else 0)
    except (ValueError, OverflowError):
        raise HeadraceError(
            f"{option}: expected a time such as 2027-01-04T09:30 or 2027-01-04T09:30Z, or one ago such as 15m, 2h or "
            f"1d; got {text[:200]!r}"
        ) from None


def load(config: Path) -> "tuple[Settings, Cluster]":
    from headrace_learner.settings_file import load_settings

    settings = load_settings(config)
    return settings, settings.kafka.cluster


def start_probes(settings: "Settings", host: str, port: int | None) -> None:
    from headrace_infra.probes import serve_probes

    if port:
        serve_probes("--probe-port", (host, port), settings.metrics.stuck_seconds)


def agent_maker(settings: "Settings") -> "partial[Agent]":
    """With the loop's baseline, if it has one."""
    from headrace_agents import Agent
    from headrace_learner import plugins

    cluster, rollout = settings.kafka.cluster, settings.rollout
    registry = cluster.registry.settings if cluster.registry else None
    make = partial(Agent, settings.name, cluster.bootstrap_servers, kafka=cluster.client, schema_registry=registry)
    if not rollout.baseline:
        return make
    rule = plugins.load("rollout.baseline", rollout.baseline).target
    return partial(
        make, baseline=rule, baseline_exploration=rollout.baseline_exploration, spaces=settings.spaces.resolve()
    )
