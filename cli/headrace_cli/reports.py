"""The commands that read a loop from Kafka, on any machine."""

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
    """Show what the learner last reported, with the lag as it is now."""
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
    if last.state != "stopped" and (age := (now_micros() - last.created_at) // 10**6) > _SILENT_SECONDS:
        document |= {"state": "silent", "reason": f"no heartbeat for {age} s: the learner is down or cut off"}
    report(document, as_json)


def export(
    config: Config,
    output: Output,
    version: Annotated[int | None, typer.Option(help="By default, the live one.")] = None,
    as_json: Json = False,
) -> None:
    """Write a policy version as one ONNX file: input `observation`, output `action`."""
    from headrace_infra.policies import read_version

    settings, cluster = load(config)
    _write(read_version(cluster, settings.topics, version), output, as_json)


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

    trainer = rebuild(cluster, settings.topics, published.manifest.position, output.absolute().parent)
    rebuilt = published._replace(onnx=OnnxExporter(trainer.algorithm.policy, trainer.spaces).export())
    if rebuilt != published:
        raise HeadraceError(
            f"the rebuilt model differs from version {version}. Rebuilds match only with the same torch "
            "release and kind of processor as the learner had."
        )
    _write(rebuilt, output, as_json)


def _write(model: "Model", output: Path, as_json: bool) -> None:
    output.write_bytes(model.onnx)
    manifest = model.manifest
    facts = {key: getattr(manifest, key) for key in ("version", "steps", "episodes", "updates", "sha256")}
    report({"output": str(output), **facts, "spaces": str(manifest.spaces)}, as_json)
