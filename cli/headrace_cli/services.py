"""The commands for live services: joining late rewards, looking at those that were not joined, and HTTP."""

import os
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from headrace_cli.arguments import Config, ProbeHost, ProbePort, agent_maker, load, start_probes
from headrace_cli.output import Json, report, timestamp

if TYPE_CHECKING:
    from headrace_infra.kafka import Cluster
    from headrace_schemas.topics import Topics


def join(
    config: Config,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Exit once all that is due has been joined.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print no report at the end.")] = False,
    probe_port: ProbePort = None,
    probe_host: ProbeHost = "127.0.0.1",
    as_json: Json = False,
) -> None:
    """Join decisions with their late rewards. Several share the work; `headrace learn` runs one by itself."""
    from headrace_infra.processes import stop_on_signals

    with stop_on_signals() as stop:
        settings, cluster = load(config)
        from headrace_learner.join.service import run_joiner

        start_probes(settings, probe_host, probe_port)
        run_joiner(config, stop, until_idle)
    if until_idle and not quiet:
        report(_counts(cluster, settings.topics), as_json)


def rewards(
    config: Config,
    count: Annotated[int, typer.Option(min=0, max=100_000, help="How many of the newest to list.")] = 20,
    as_json: Json = False,
) -> None:
    """Show how rewards are joined. It lists those that came late or matched no decision."""
    from headrace_infra.reading import PartitionReader
    from headrace_schemas.decisions import Unjoined

    settings, cluster = load(config)
    settings.rewards.rules()
    with PartitionReader(cluster, settings.topics.unjoined) as reader:
        rows = [msgspec.structs.asdict(record) for record, _ in islice(reader.backwards(Unjoined), count)]
    unjoined = [
        {key: value for key, value in row.items() if key != "shard"} | {"time": timestamp(row["time"])} for row in rows
    ]
    report(_counts(cluster, settings.topics) | {"unjoined": unjoined}, as_json)


def serve(
    config: Config,
    host: Annotated[str, typer.Option(help="Anything but loopback needs HEADRACE_SERVE_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    max_waiting: Annotated[int, typer.Option(min=1, help="Decisions that may queue before 429 is answered.")] = 1024,
) -> None:
    """Decide and take rewards over HTTP. Services in any language can call it."""
    from headrace_agents.http.server import Options, run_server

    settings, _ = load(config)
    settings.rewards.rules()
    token = os.environ.get("HEADRACE_SERVE_TOKEN", "").strip() or None
    run_server(Options(settings.name, agent_maker(settings), host, port, token, max_waiting))


def _counts(cluster: "Cluster", topics: "Topics") -> dict[str, Any]:
    from headrace_learner.join.progress import Progress

    progress = Progress.read(cluster, topics)
    return progress.counts | {"alerts": list(filter(None, progress.alerts(0).values()))}
