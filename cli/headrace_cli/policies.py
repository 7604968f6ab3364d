"""`headrace policies`, and `headrace evaluate`. All work from any machine, with the learner down too."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from headrace_cli.arguments import Config, load, micros_of
from headrace_cli.output import Json, change_document, report, timestamp
from headrace_schemas.errors import HeadraceError

if TYPE_CHECKING:
    from headrace_learner.release.orders import Orders

app = typer.Typer(help="See what the fleet runs and why, and overrule it.", no_args_is_help=True)
Version = Annotated[str, typer.Argument(metavar="VERSION", help="A number or a label.")]
Reason = Annotated[str, typer.Option(help="Recorded with the change.")]


@app.command("list")
def list_versions(
    config: Config,
    count: Annotated[int, typer.Option(min=0, max=100_000, help="How many of the newest versions and changes.")] = 10,
    as_json: Json = False,
) -> None:
    """Show live, labelled and new versions, and recent changes."""
    from headrace_learner.release.catalog import Catalog

    settings, cluster = load(config)
    catalog = Catalog(cluster, settings.topics)
    rollout = catalog.rollout
    versions = [
        {"version": (version := manifest.version), "role": catalog.role(version), "labels": catalog.labels(version)}
        | {"created_at": timestamp(manifest.created_at), "steps": manifest.steps, "updates": manifest.updates}
        for manifest in catalog.manifests(count)
    ]
    document = {
        "live_version": rollout.live.version,
        "baseline_serves": not (rollout.proven and rollout.live.version),
        "candidate_version": rollout.candidate.version if rollout.candidate else None,
        "paused": catalog.control.paused,
    }
    changes = list(map(change_document, islice(catalog.history(), count)))
    report(document | {"versions": versions, "changes": changes}, as_json)


@app.command()
def show(config: Config, version: Version, as_json: Json = False) -> None:
    """Show a version's manifest, changes and evidence."""
    from headrace_learner.release.catalog import Catalog

    settings, cluster = load(config)
    catalog = Catalog(cluster, settings.topics)
    manifest = catalog.manifest(number := _orders(config).version_called(version))
    document = {key: value for key, value in msgspec.structs.asdict(manifest).items() if key != "offsets"}
    document |= {"position": str(manifest.position), "spaces": str(manifest.spaces)}
    document |= {"created_at": timestamp(manifest.created_at), "role": catalog.role(number)}
    document |= {"labels": catalog.labels(number), "settings": msgspec.json.decode(manifest.settings)}
    changes = [change_document(change) | {"evidence": evidence} for change, evidence in catalog.story(manifest)]
    if as_json:
        return report(document | {"changes": changes}, True)
    report(document | {"settings": manifest.settings}, False)
    for change in changes:
        print()
        evidence = change.pop("evidence")
        report({key: change[key] for key in ("time", "change", "by", "reason")} | evidence, False)
    return None


@app.command()
def label(
    config: Config,
    version: Version,
    name: Annotated[str, typer.Argument(metavar="LABEL", help="It moves here if another version has it.")],
    remove: Annotated[bool, typer.Option("--remove", help="Take the label off.")] = False,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Name a version. A labelled version is never pruned."""
    orders = _orders(config, reason)
    report(change_document(orders.label(orders.version_called(version), name, remove)), as_json)


@app.command()
def promote(config: Config, version: Version, reason: Reason = "", as_json: Json = False) -> None:
    """Make a version live at once, with no canary."""
    orders = _orders(config, reason)
    report(change_document(orders.promote(orders.version_called(version))), as_json)


@app.command()
def rollback(
    config: Config,
    version: Annotated[str | None, typer.Option(help="A number or a label.")] = None,
    time: Annotated[
        str | None, typer.Option(help="What was live then, as in 2027-01-04T09:30. Local unless it names a zone.")
    ] = None,
    baseline: Annotated[bool, typer.Option("--baseline", help="The agents' own rule.")] = False,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Take the fleet back, and pause promotion until `resume`. By default, to the version before."""
    if (version is not None) + (time is not None) + baseline > 1:
        raise HeadraceError("give only one of --version, --time and --baseline")
    orders = _orders(config, reason)
    if baseline or version is not None:
        change = orders.roll_back(0 if version is None else orders.version_called(version))
    else:
        change = orders.roll_back(*orders.live_before(None if time is None else micros_of("--time", time, True)))
    report(change_document(change), as_json)


@app.command()
def pause(config: Config, reason: Reason = "", as_json: Json = False) -> None:
    """End any canary, and keep what is live until `resume`. Training goes on."""
    report(change_document(_orders(config, reason).pause()), as_json)


@app.command()
def resume(config: Config, reason: Reason = "", as_json: Json = False) -> None:
    """Let versions be promoted again. This ends a pause, a rollback or a hold for a shift in reward."""
    report(change_document(_orders(config, reason).resume()), as_json)


def evaluate(
    config: Config,
    version: Annotated[str | None, typer.Option(help="A number or a label. By default, the latest.")] = None,
    as_json: Json = False,
) -> None:
    """Validate a version as the guard does. Exits with 1 if it fails."""
    from headrace_infra import policies
    from headrace_infra.reading import PartitionReader
    from headrace_learner.validation.evaluate import evaluate as validate

    settings, cluster = load(config)
    if not ((rollout := policies.in_force(cluster, settings.topics)) and rollout.latest.version):
        raise HeadraceError(f"no version of {settings.name!r} has been published yet")
    number = rollout.latest.version if version is None else _orders(config).version_called(version)
    with PartitionReader(cluster, settings.topics.policies) as reader:
        ref = policies.find(reader, policies.keeping(cluster, settings.topics), number)
    found = validate(settings, ref, rollout.live)
    report({"passed": found.passed} | msgspec.to_builtins(found), as_json)
    if not found.passed:
        raise typer.Exit(1)


def _orders(config: Config, reason: str = "") -> "Orders":
    from headrace_learner.release.orders import Orders

    settings, cluster = load(config)
    return Orders(cluster, settings.topics, reason)
