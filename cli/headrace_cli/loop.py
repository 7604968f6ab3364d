"""The commands that set up and run a loop's processes."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from headrace_cli.arguments import Config, ProbeHost, ProbePort, agent_maker, load, start_probes
from headrace_cli.output import Json, report
from headrace_schemas.errors import HeadraceError

logger = logging.getLogger(__name__)


def kafka(
    folder: Annotated[Path, typer.Option("--dir", help="Where topics are kept.")] = Path("headrace-kafka"),
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 9092,
) -> None:
    """Run a local Apache Kafka broker. It listens on loopback, and stays in the foreground."""
    from headrace_infra.broker.server import LocalBroker
    from headrace_infra.processes import stop_on_signals

    with LocalBroker(folder, port) as broker, stop_on_signals() as stop:
        print(f"Kafka is ready at {broker.bootstrap_servers}, with its data in {folder}", flush=True)
        while not stop.wait(0.2):
            if not broker.child.running:
                raise HeadraceError(f"Kafka stopped. {broker.child.log} ends with:\n{broker.child.last_lines()}")


def init(
    config: Annotated[Path, typer.Argument(help="The file to write.")] = Path("headrace.toml"),
    name: Annotated[str, typer.Option(help="Prefixes the topics.")] = "my-loop",
    env: Annotated[str | None, typer.Option(help="A Gymnasium id, in place of example spaces.")] = None,
) -> None:
    """Write a commented headrace.toml."""
    from headrace_learner.settings_file import template

    text = template(name, env)
    try:
        with config.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise HeadraceError(f"{config} exists already, and is left as it is") from None
    todo = "Next: " if env else "Next: put your own [spaces] in it, then "
    print(f"Wrote {config}. {todo}`headrace kafka`, then `headrace learn {config}`.")


def learn(
    config: Config,
    until_idle: Annotated[bool, typer.Option("--until-idle", help="Publish and exit once caught up.")] = False,
    max_episodes: Annotated[
        int | None, typer.Option(min=1, help="Publish and exit once the loop has learned from this many.")
    ] = None,
    join: Annotated[bool, typer.Option(help="Run a joiner too, if the loop has a reward window.")] = True,
    profile: Annotated[bool, typer.Option("--profile", help="At the end, say where the time went.")] = False,
    as_json: Json = False,
) -> None:
    """Run the learner. It creates the topics and a first version, and resumes by itself. Torchrun can start several."""
    from headrace_cli.reports import profile_of, status_document
    from headrace_infra.processes import stop_on_signals

    with stop_on_signals() as stop:
        load(config)  # A mistake in the file is reported before torch has taken seconds to load.
        from headrace_learner.training.service import run_learner

        joiner = [sys.executable, "-m", "headrace_cli", "join", str(config), "--quiet", *["--until-idle"] * until_idle]
        status = run_learner(config, stop, until_idle, max_episodes, joiner if join else None)
    if status:
        report(status_document(status) | ({"profile": profile_of(status)} if profile else {}), as_json)


def agent(
    config: Config,
    seed: Annotated[int | None, typer.Option(min=0, help="Seeds environments and exploration.")] = None,
    max_steps: Annotated[int | None, typer.Option(min=1, help="Exit after this many steps.")] = None,
    paced: Annotated[bool, typer.Option(help="Keep to the learner's pace.")] = True,
    probe_port: ProbePort = None,
    probe_host: ProbeHost = "127.0.0.1",
    as_json: Json = False,
) -> None:
    """Run the Gymnasium environment in `spaces.env` as an agent."""
    from functools import partial

    from headrace_agents.environments import make_environments
    from headrace_agents.pacing import Pacer
    from headrace_agents.runner import Patience, Runner
    from headrace_infra.processes import stop_on_signals

    settings, _ = load(config)
    if not (env := settings.spaces.env):
        raise HeadraceError(f"{config}: spaces.env: required, since `headrace agent` runs that environment")
    spaces, options = settings.spaces.resolve(), settings.environments
    start_probes(settings, probe_host, probe_port)
    with (
        agent_maker(settings)(timeout_seconds=120, seed=seed) as actor,
        Pacer(actor) as pacer,
        stop_on_signals() as stop,
    ):
        if actor.spaces != spaces:
            raise HeadraceError(f"{env} has {spaces}, but the loop's policy has {actor.spaces}")
        logger.info("running %s on version %d", env, actor.version)
        if not actor.serving.can_act:
            logger.warning("the loop starts from logs: nothing runs until it has pretrained on recorded steps")
        runner = Runner(
            actor,
            partial(make_environments, env, options.count),
            pacer.allowance if paced else lambda: 1000,
            Patience(options.timeout_seconds, options.alert_after),
            seed,
        )
        runner.run(stop, max_steps)
        delivery = actor.close()
    report({"steps": runner.steps, "failures": runner.failures, **delivery._asdict()}, as_json)
