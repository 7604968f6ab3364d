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
    from headrace_infra.policies import Model
    from headrace_schemas.records import Status

Output = Annotated[Path, typer.Option(help="The ONNX file to write.")]
_SILENT_SECONDS = 15


def status_document(status: "Status") -> dict[str, Any]:
    document = msgspec.structs.asdict(status)
    del document["offsets"], document["wanted"]
    return document | {key: timestamp(document[key]) for key in ("checkpoint_at", "repair_from", "created_at")}


def status(config: Config, as_json: Json = False) -> None:
    """Show what the learner last reported, with the lag and the live version as they are now."""
    from headrace_infra.policies import in_force
    from headrace_infra.provision import partition_bounds
    from headrace_infra.reading import newest_record
    from headrace_schemas.records import Status, now_micros

    settings, cluster = load(config)
    if (last := newest_record(cluster, settings.topics.status, Status)) is None:
        raise HeadraceError(f"no learner has reported on {settings.name!r} yet")
    stored = {entry.partition: entry.offset for entry in last.offsets}
    bounds = partition_bounds(cluster, settings.topics.transitions)
    lag = sum(max(0, high - max(low, stored.get(partition, 0))) for partition, (low, high) in bounds.items())
    document = status_document(last) | {"lag": lag}
    if rollout := in_force(cluster, settings.topics):  # An operator may have overruled a learner that is down.
        document["live_version"] = rollout.live.version
    if last.state != "stopped" and (age := (now_micros() - last.created_at) // 10**6) > _SILENT_SECONDS:
        document |= {"state": "silent", "reason": f"no heartbeat for {age} s: the learner is down or cut off"}
    report(document, as_json)


def export(
    config: Config,
    output: Output,
    version: Annotated[int | None, typer.Option(help="By default, the live one.")] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="ID", help="A checkpoint, or `latest`, in place of a version.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a policy version, or the policy in a checkpoint, as one ONNX file."""
    from headrace_infra.policies import read_version

    if version is not None and checkpoint is not None:
        raise HeadraceError("give either --version or --checkpoint")
    settings, cluster = load(config)
    if checkpoint is None:
        _write_version(read_version(cluster, settings.topics, version), output, as_json)
        return
    from headrace_learner.release.from_checkpoint import export_checkpoint

    summary, onnx = export_checkpoint(settings, config.parent, checkpoint)
    _write(onnx, {"checkpoint": str(summary.id)}, summary.progress, summary.spaces, output, as_json)


def reproduce(
    config: Config,
    version: Annotated[int, typer.Option(help="The version to rebuild.")],
    output: Output,
    as_json: Json = False,
) -> None:
    """Rebuild a version from the seed, the topic and the journal, and check it against the published one."""
    from headrace_infra.policies import read_version

    settings, cluster = load(config)
    published = read_version(cluster, settings.topics, version)
    from headrace_learner.release.onnx_export import OnnxExporter
    from headrace_learner.training.rebuild import rebuild

    trainer = rebuild(cluster, settings, config.parent, published.manifest.position, output.absolute().parent)
    exporter = OnnxExporter(trainer.assembly, settings.name)
    rebuilt = published._replace(onnx=exporter.export(trainer.progress, version=version))
    if rebuilt != published:
        raise HeadraceError(
            f"the rebuilt model differs from version {version}. Rebuilds match only with the same torch "
            "release, kind of processor and plug-in code as the learner had."
        )
    _write_version(rebuilt, output, as_json)


def _write_version(model: "Model", output: Path, as_json: bool) -> None:
    manifest = model.manifest
    _write(model.onnx, {"version": manifest.version}, manifest, manifest.spaces, output, as_json)


def _write(onnx: bytes, source: dict[str, Any], counts: object, spaces: object, output: Path, as_json: bool) -> None:
    output.write_bytes(onnx)
    facts = {key: getattr(counts, key) for key in ("steps", "episodes", "updates", "reward_function")}
    digest = hashlib.sha256(onnx).hexdigest()
    report({"output": str(output), **source, **facts, "sha256": digest, "spaces": str(spaces)}, as_json)
