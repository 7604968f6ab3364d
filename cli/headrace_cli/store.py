"""`headrace store`. Each command reads a snapshot, so it works beside a running learner."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headrace_cli.arguments import Config, load
from headrace_cli.output import Json, report
from headrace_schemas.errors import HeadraceError

if TYPE_CHECKING:
    from headrace_learner.replay.store import ReplayStore

app = typer.Typer(help="Look into the replay store.", no_args_is_help=True)
Rank = Annotated[int, typer.Option(min=0, help="Whose store, if the learner has several ranks.")]


@app.command()
def info(config: Config, rank: Rank = 0, as_json: Json = False) -> None:
    """Show what the store holds, and how far it has read each partition."""
    from headrace_learner.replay import inspection

    report(_inspect(config, rank, inspection.describe), as_json)


@app.command()
def verify(config: Config, rank: Rank = 0, as_json: Json = False) -> None:
    """Check every block's checksum, place and values."""
    from headrace_learner.replay import inspection

    report(_inspect(config, rank, inspection.verify), as_json)


@app.command()
def sample(
    config: Config,
    count: Annotated[int, typer.Option(min=1, max=100_000, help="How many steps.")] = 10,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
    rank: Rank = 0,
    as_json: Json = False,
) -> None:
    """Show stored steps, drawn uniformly."""
    from headrace_learner.replay import inspection

    report(_inspect(config, rank, lambda store: {"steps": inspection.sample(store, count, seed)}), as_json)


def _inspect(config: Config, rank: int, look: "Callable[[ReplayStore], dict[str, Any]]") -> dict[str, Any]:
    from headrace_learner.checkpoints.recovery import store_path, stores
    from headrace_learner.replay.inspection import beside_learner

    settings = load(config)[0]
    here = stores(settings)
    if not (seat := next((seat for seat in here if seat.rank == rank), None)):
        if here or rank:
            raise HeadraceError(f"--rank: {settings.loop_dir} has the stores of ranks {[seat.rank for seat in here]}")
        return beside_learner(store_path(settings), look)
    return ({"rank": f"{rank} of {seat.ranks}"} if seat.ranks > 1 else {}) | beside_learner(here[seat], look)
