"""`headrace replay` and `headrace forget`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import typer

from headrace_cli.arguments import Config, load, micros_of
from headrace_cli.output import Json, report, timestamp
from headrace_schemas.errors import HeadraceError

if TYPE_CHECKING:
    from headrace_learner.debug.search import Found
    from headrace_schemas.records import Exclusion, Selection

Since = Annotated[str | None, typer.Option(help="A time such as 2027-01-04T09:30, or one ago such as 15m or 2h.")]
Until = Annotated[str | None, typer.Option(help="The first time that is left out.")]
Agents = Annotated[list[str] | None, typer.Option("--agent", help="An agent's id. May be repeated, as may the next.")]
Senders = Annotated[list[str] | None, typer.Option("--sender", help="Steps that have a reward from this sender.")]
Episodes = Annotated[list[str] | None, typer.Option("--episode", help="An episode's id, or a lone decision's.")]
Versions = Annotated[list[int] | None, typer.Option("--version", min=0, max=2**62, help="Steps that it chose.")]
Topic = Literal["transitions", "rejected", "decisions", "unjoined", "history", "journal", "rollout", "agents"]
Offset = Annotated[int | None, typer.Option(min=0, max=2**61)]


def replay(
    config: Config,
    topic: Annotated[Topic, typer.Option(help="Which of the loop's topics.")] = "transitions",
    since: Since = None,
    until: Until = None,
    agents: Agents = None,
    senders: Senders = None,
    episodes: Episodes = None,
    versions: Versions = None,
    partition: Annotated[int | None, typer.Option(min=0)] = None,
    from_offset: Offset = None,
    to_offset: Offset = None,
    by: Annotated[
        Literal["agent", "sender", "version", "episode", "minute"] | None,
        typer.Option(help="Count steps and average their rewards, instead of listing them."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Only steps where this version would have acted otherwise.")
    ] = None,
    copy_to: Annotated[
        Path | None, typer.Option(metavar="CONFIG", help="Copy the steps into this other loop, instead.")
    ] = None,
    form: Annotated[
        Literal["table", "jsonl", "parquet"] | None, typer.Option("--format", help="By default, as --output ends.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="A file to write.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most rows. For a table, 100 by default.")] = None,
    as_json: Json = False,
) -> None:
    """Read a topic without disturbing the learner."""
    from headrace_cli import rows
    from headrace_infra.scanning import Place
    from headrace_learner.debug.search import Search

    settings, cluster = load(config)
    selection = _selection(since, until, agents, senders, episodes, versions)
    place, sink = Place(partition, from_offset or 0, to_offset), rows.Sink.of(form, output, limit, as_json)
    if topic != "transitions":
        from headrace_learner.debug.records import read_records

        if by or against or copy_to:
            raise HeadraceError("--by, --against and --copy-to apply only to the transitions topic")
        return sink.write(rows.in_columns(read_records(cluster, settings.topics, topic, selection, place)))
    search, facts = Search(cluster, settings.topics, selection, place), dict[str, Any]()
    found: Iterator[tuple[Found, dict[str, list[Any]]]] = ((one, {}) for one in search)
    if against is not None:
        from headrace_learner.debug.against import differences

        found = differences(cluster, settings.topics, against, search, facts)
    if copy_to:
        from headrace_learner.debug.copying import copy_steps

        if by or form or output or limit:
            raise HeadraceError("--copy-to takes none of --by, --format, --output and --limit")
        target = load(copy_to)[0]
        return report({"copied": copy_steps((one for one, _ in found), search, target), "to": target.name}, as_json)
    if by:
        from headrace_learner.debug.summary import summarise

        return sink.write(rows.in_columns(iter(summarise((one for one, _ in found), by))), facts)
    return sink.write((search.columns(one) | more for one, more in found), facts, search.spaces)


def forget(
    config: Config,
    since: Since = None,
    until: Until = None,
    agents: Agents = None,
    senders: Senders = None,
    episodes: Episodes = None,
    versions: Versions = None,
    undo: Annotated[int | None, typer.Option(metavar="N", help="Take an exclusion back.")] = None,
    lift: Annotated[int | None, typer.Option(metavar="N", help="Let later steps in, and keep the rest out.")] = None,
    listing: Annotated[bool, typer.Option("--list", help="Show the exclusions in force.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do it. Without this it is a dry run.")] = False,
    reason: Annotated[str, typer.Option(help="Recorded with the change.")] = "",
    as_json: Json = False,
) -> None:
    """Repair poisoned data. It excludes steps, takes the fleet back to before them, and retrains on the rest."""
    from headrace_cli.rows import with_times
    from headrace_infra import policies
    from headrace_learner.debug.forgetting import plan, require_undoable
    from headrace_learner.release.orders import Orders, exclusion_called
    from headrace_schemas.records import Selection

    settings, cluster = load(config)
    topics, selection = settings.topics, _selection(since, until, agents, senders, episodes, versions)
    if (selection != Selection()) + (undo is not None) + (lift is not None) + listing > 1:
        raise HeadraceError("give either what to forget, --undo, --lift or --list")
    orders, control = Orders(cluster, topics, reason), policies.orders(cluster, topics)
    if listing:
        return report({"exclusions": list(map(_exclusion, control.exclusions))}, as_json)
    outcome: dict[str, Any] = {"dry_run": not yes} | (
        {} if yes else {"next": "nothing has changed; run it again with --yes"}
    )
    if lift is not None:
        lifted = _exclusion(exclusion_called(control, lift))
        if yes:
            orders.lift(lift)
        return report(outcome | lifted | {"later_arrivals": "are let in"}, as_json)
    if undo is not None:
        require_undoable(cluster, topics, undone := exclusion_called(control, undo))
        if yes:
            orders.unforget(undo)
        return report(outcome | _exclusion(undone) | {"retraining": "from before those steps, with them"}, as_json)
    if (window := settings.rewards.window_seconds) and selection.since and not (agents or versions):
        # A step's time is its decision's, and a reward that went wrong then was for decisions of the window before.
        selection = msgspec.structs.replace(selection, since=selection.since - round(window * 10**6))
    planned = plan(cluster, topics, selection)
    document = {"steps": sum(row["steps"] for row in planned.by_agent), "since": timestamp(selection.since)}
    document |= {"later_arrivals": "are covered too", "fleet_goes_to_version": planned.live.version}
    document["warnings"] = planned.warnings
    if yes:
        change = orders.forget(planned.exclusion, planned.live, planned.proven)
        document["exclusion"] = msgspec.json.decode(change.evidence)["number"]
    by_agent = list(map(with_times, planned.by_agent))
    return report(outcome | document | {"retraining": planned.retraining, "by_agent": by_agent}, as_json)


def _selection(
    since: str | None,
    until: str | None,
    agents: list[str] | None,
    senders: list[str] | None,
    episodes: list[str] | None,
    versions: list[int] | None,
) -> "Selection":
    from headrace_schemas.records import Selection
    from headrace_schemas.selection import episodes_called

    first = None if since is None else micros_of("--since", since)
    end = None if until is None else micros_of("--until", until)
    if first is not None and end is not None and first >= end:
        raise HeadraceError("--since: expected a time before --until")
    if not all(name.isprintable() for name in [*(agents or ()), *(senders or ()), *(episodes or ())]):
        raise HeadraceError("--agent, --sender and --episode: expected printable text")
    numbers = tuple(number for name in episodes or () for number in episodes_called(name))
    return Selection(first, end, tuple(agents or ()), tuple(senders or ()), numbers, tuple(versions or ()))


def _exclusion(exclusion: "Exclusion") -> dict[str, Any]:
    selection = exclusion.selection
    names = {"agents": selection.agents, "senders": selection.senders, "episodes": list(map(str, selection.episodes))}
    times = {"since": timestamp(selection.since), "until": timestamp(selection.until)}
    return {
        "exclusion": exclusion.number,
        **times,
        **names,
        "versions": selection.versions,
        "lifted": bool(exclusion.lifted),
    }
