"""What most commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from headrace_infra.kafka import Cluster
    from headrace_learner.settings import Settings

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The loop's headrace.toml.")]


def load(config: Path) -> "tuple[Settings, Cluster]":
    from headrace_infra.kafka import Cluster
    from headrace_learner.settings_file import load_settings

    settings = load_settings(config)
    return settings, Cluster(settings.kafka.bootstrap_servers)
