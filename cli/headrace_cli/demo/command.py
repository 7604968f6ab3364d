"""The demo's options and its result."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from headrace_cli.output import Json, report


def demo(
    env: Annotated[str, typer.Option(help="A Gymnasium id.")] = "CartPole-v1",
    seed: Annotated[int, typer.Option(min=0)] = 0,
    target: Annotated[
        float | None, typer.Option(help="The greedy mean return to reach; by default the environment's own.")
    ] = None,
    max_seconds: Annotated[float, typer.Option(min=0, help="Give up this long after the first step.")] = 300,
    folder: Annotated[
        Path,
        typer.Option("--dir", help="For the policy, the plot and logs. An earlier demo there is replaced."),
    ] = Path("headrace-demo"),
    agents: Annotated[int, typer.Option(min=1, max=64, help="How many agent processes.")] = 2,
    strategy: Annotated[Literal["immediate", "guarded"], typer.Option(help="How versions go live.")] = "immediate",
    stay: Annotated[
        bool, typer.Option("--stay", help="Go on after the target, for the dashboard, until Ctrl-C.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Solve a task with a broker, a learner and agents. Exits with 1 if the policy misses its target."""
    from headrace_cli.demo.run import Plan, run_demo

    result = run_demo(Plan(env, seed, target, max_seconds, folder, agents, strategy, stay))
    report(result, as_json)
    if not result["solved"]:
        raise typer.Exit(1)
