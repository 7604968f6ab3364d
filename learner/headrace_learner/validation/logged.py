"""The newest steps that a version has not trained on, straight from the topic."""

import numpy as np

from headrace_infra.kafka import Cluster
from headrace_infra.provision import partition_bounds
from headrace_infra.reading import PartitionReader
from headrace_learner.replay.intake import Intake
from headrace_learner.replay.seen import Seen
from headrace_schemas.records import Exclusion, Manifest
from headrace_schemas.steps import Steps, step_dtype

MAX_STEPS, _MAX_BYTES = 50_000, 64 * 2**20
_MOST_MESSAGES = 256


def unseen_steps(cluster: Cluster, topic: str, manifest: Manifest, exclusions: tuple[Exclusion, ...]) -> Steps:
    dtype, intake, seen = step_dtype(manifest.spaces), Intake(manifest.spaces, exclusions), Seen(lambda _: None)
    starts = {entry.partition: entry.offset for entry in manifest.offsets}
    spans = {
        partition: (start, high)
        for partition, (low, high) in partition_bounds(cluster, topic).items()
        if (start := max(low, starts.get(partition, 0))) < high
    }
    pieces: list[bytes] = []
    for partition, (start, end) in spans.items():
        room, stride = max(1, min(MAX_STEPS, _MAX_BYTES // dtype.itemsize) // len(spans)) * dtype.itemsize, 8
        with PartitionReader(cluster, topic, partition) as reader:
            while room > 0 and end > start:
                if messages := list(reader.read(max(start, end - stride), end)):
                    pieces.append(intake.sort(partition, messages, seen)[0].rows[-room:])
                    room -= len(pieces[-1])
                end, stride = end - stride, min(2 * stride, _MOST_MESSAGES)
    steps = np.frombuffer(b"".join(pieces), dtype)
    return steps[np.argsort(steps["event_time"], kind="stable")]
