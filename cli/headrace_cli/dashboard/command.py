"""The dashboard's options."""

from typing import Annotated

import typer

from headrace_cli.arguments import Config, load


def dashboard(
    config: Config,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8700,
) -> None:
    """Serve a read-only page on loopback. It shows returns, the canary, the fleet, health and episodes."""
    from headrace_cli.dashboard.server import serving
    from headrace_infra.processes import stop_on_signals

    settings, cluster = load(config)
    with serving(cluster, settings.topics, port) as address, stop_on_signals() as stop:
        print(f"Dashboard: {address}", flush=True)
        stop.wait()
