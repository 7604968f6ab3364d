"""The commands that read a loop from Kafka, on any machine."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from headrace_cli.arguments import Config, load
from headrace_cli.output import Json, report, timestamp
from headrace_schemas.errors import HeadraceError

if TYPE_CHECKING:
    from headrace_infra.kafka import Cluster
    from headrace_schemas.records import Status
    from headrace_schemas.topics import Topics

Output = Annotated[Path, typer.Option(help="The ONNX file to write.")]
_SILENT_SECONDS, _NEEDS_AN_OPERATOR = 15, 3


def status_document(status: "Status") -> dict[str, Any]:
    document = msgspec.structs.asdict(status)
    del document["offsets"], document["wanted"], document["phases"]
    times = "checkpoint_at", "repair_from", "created_at", "data_at", "live_since", "latest_at"
    return document | {key: timestamp(document[key]) for key in times}


def profile_of(status: "Status") -> list[dict[str, Any]]:
    from headrace_learner.training.phases import PHASES

    total = sum(status.phases.values()) or 1
    return [
        {"phase": phase, "seconds": round(seconds, 3), "percent": round(100 * seconds / total, 1)}
        | {"spent_on": PHASES.get(phase, "")}
        for phase, seconds in sorted(status.phases.items(), key=lambda pair: -pair[1])
    ]


def current_status(cluster: "Cluster", topics: "Topics") -> "Status":
    """What the learner last reported, with the lag and the live version as they are now."""
    from headrace_infra.policies import in_force
    from headrace_infra.provision import partition_bounds
    from headrace_infra.reading import newest_record
    from headrace_schemas.records import Status, now_micros

    if (last := newest_record(cluster, topics.status, Status)) is None:
        raise HeadraceError(f"no learner has reported on {topics.name!r} yet")
    stored = {entry.partition: entry.offset for entry in last.offsets}
    bounds = partition_bounds(cluster, topics.transitions)
    now: dict[str, Any] = {"lag": sum(max(0, high - max(low, stored.get(n, 0))) for n, (low, high) in bounds.items())}
    if rollout := in_force(cluster, topics):  # An operator may have overruled a learner that is down.
        now["live_version"] = rollout.live.version
    if last.state != "stopped" and (age := (now_micros() - last.created_at) // 10**6) > _SILENT_SECONDS:
        reason = f"no heartbeat for {age} s: the learner is down or cut off"
        now |= {"state": "silent", "reason": reason, "alerts": (reason, *last.alerts)}
        now["conditions"] = ("learner_silent", *last.conditions)
    return msgspec.structs.replace(last, **now)


def status(
    config: Config,
    profile: Annotated[bool, typer.Option("--profile", help="Also say where the learner's time goes.")] = False,
    as_json: Json = False,
) -> None:
    """Show how the loop is doing. Exits with 3 if anything needs an operator."""
    settings, cluster = load(config)
    now = current_status(cluster, settings.topics)
    report(status_document(now) | ({"profile": profile_of(now)} if profile else {}), as_json)
    if now.conditions:
        raise typer.Exit(_NEEDS_AN_OPERATOR)


def export(
    config: Config,
    output: Output,
    version: Annotated[int | None, typer.Option(help="By default, the live one.")] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="ID", help="A checkpoint, or `latest`, in place of a version.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a version or a checkpoint's policy as ONNX."""
    from headrace_infra.policies import read_version

    if version is not None and checkpoint is not None:
        raise HeadraceError("give either --version or --checkpoint")
    settings, cluster = load(config)
    if checkpoint is None:
        manifest, onnx = read_version(cluster, settings.topics, version)
        _write(onnx, {"version": manifest.version}, manifest, manifest.spaces, output, as_json)
        return
    from headrace_learner.release.from_checkpoint import export_checkpoint

    summary, onnx = export_checkpoint(settings, config.parent, checkpoint)
    _write(onnx, {"checkpoint": str(summary.id)}, summary.progress, summary.spaces, output, as_json)


def reproduce(
    config: Config,
    version: Annotated[int, typer.Option(help="The version to rebuild.")],
    output: Output,
    from_seed: Annotated[bool, typer.Option("--from-seed", help="Use no checkpoint.")] = False,
    as_json: Json = False,
) -> None:
    """Rebuild a version, and check it bit for bit. It takes the nearest checkpoint, the topic and the journal."""
    settings, cluster = load(config)
    from headrace_learner.release.onnx_export import OnnxExporter
    from headrace_learner.training.lineage import lineage
    from headrace_learner.training.rebuild import rebuild

    line = lineage(cluster, settings, version, from_seed)
    trainer = rebuild(cluster, settings, config.parent, line, output.absolute().parent)
    onnx = OnnxExporter(trainer.assembly, settings.name).export(trainer.overall, version=version)
    if hashlib.sha256(onnx).hexdigest() != line.version.sha256:
        raise HeadraceError(
            f"the rebuilt model differs from version {version}. Rebuilds match only with the same torch "
            "release, kind of processor and plug-in code as the learner had."
        )
    source: dict[str, Any] = {"version": version, "checkpoint": str(line.start[0].summary.id) if line.start else None}
    source["rounds"] = sum(len(stretch.rounds) for stretch in line.stretches)
    _write(onnx, source, trainer.overall, trainer.spaces, output, as_json)


def _write(onnx: bytes, source: dict[str, Any], counts: object, spaces: object, output: Path, as_json: bool) -> None:
    output.write_bytes(onnx)
    facts = {key: getattr(counts, key) for key in ("steps", "episodes", "updates", "reward_function")}
    digest = hashlib.sha256(onnx).hexdigest()
    report({"output": str(output), **source, **facts, "sha256": digest, "spaces": str(spaces)}, as_json)
