"""`headrace checkpoints`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from headrace_cli.arguments import Config, load
from headrace_cli.output import Json, report, timestamp
from headrace_schemas.errors import HeadraceError

if TYPE_CHECKING:
    from headrace_learner.checkpoints.manifest import Summary


app = typer.Typer(help="List, verify and roll back to checkpoints.", no_args_is_help=True)


@app.command("list")
def list_checkpoints(config: Config, as_json: Json = False) -> None:
    """Show every copy of every checkpoint, newest first."""
    report(_survey(config, deep=False), as_json)


@app.command()
def verify(config: Config, as_json: Json = False) -> None:
    """Read every copy whole and check its hashes. Exits with 1 if any is damaged or out of reach."""
    document = _survey(config, deep=True)
    report(document, as_json)
    if document["unreachable"] or any(row["problem"] for row in document["checkpoints"]):
        raise typer.Exit(1)


@app.command()
def restore(
    config: Config,
    checkpoint: Annotated[str | None, typer.Argument(metavar="[ID]", help="As `list` shows it.")] = None,
    episode: Annotated[
        int | None, typer.Option(min=0, help="The last checkpoint with at most this many episodes.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Even if steps since then may be lost.")] = False,
    as_json: Json = False,
) -> None:
    """Roll back, with the learner stopped. Its next start publishes those weights and trains on from them."""
    from headrace_infra import policies
    from headrace_infra.provision import describe_topic, partition_bounds
    from headrace_learner.checkpoints import catalog

    if (checkpoint is None) == (episode is None):
        raise HeadraceError("give either a checkpoint's id or --episode")
    settings, cluster = load(config)

    def require_in_reach(chosen: "Summary") -> None:
        if not chosen.totals.agrees_with(policies.orders(cluster, settings.topics).exclusions):
            raise HeadraceError(
                f"checkpoint {chosen.id} differs from what `headrace forget` covers now, so no learner "
                "resumes from it. Pick an earlier one."
            )
        topic = settings.topics.transitions
        earliest = {partition: low for partition, (low, _) in partition_bounds(cluster, topic).items()}
        if not chosen.reaches(describe_topic(cluster.admin(), topic).id, earliest):
            raise HeadraceError(
                f"{topic} no longer holds all the steps since checkpoint {chosen.id}, so some may be "
                "lost. Pick a later one, or pass --force."
            )

    restored = catalog.restore(settings, checkpoint, episode, (lambda _: None) if force else require_in_reach)
    report({"id": str(restored.id), **_facts(restored)}, as_json)


def _survey(config: Config, deep: bool) -> dict[str, Any]:
    from headrace_learner.checkpoints import catalog
    from headrace_learner.checkpoints.location import locations

    unreachable: list[str] = []
    found = catalog.copies(locations(load(config)[0]), lambda error: unreachable.append(str(error)))
    rows = [
        {
            "id": str(copy.id),
            **_facts(checkpoint.summary if checkpoint else None),
            "location": str(copy.location),
            "problem": problem,
        }
        for copy, checkpoint, problem in catalog.examine(found, deep)
    ]
    return {"unreachable": unreachable, "checkpoints": rows}


def _facts(summary: "Summary | None") -> dict[str, Any]:
    return {
        "taken": summary and timestamp(summary.created_at),
        **{key: summary and getattr(summary.progress, key) for key in ("steps", "episodes", "updates")},
        "restored_from": summary and summary.restored_from and str(summary.restored_from),
    }
