"""The learner's child. It reads a job from a file, and replaces that with the report."""

import os
import sys
from pathlib import Path

import msgspec

from headrace_learner.validation.report import KAFKA_VARIABLE, Job
from headrace_schemas.errors import HeadraceError


def main(path: Path) -> None:
    # Training has the first claim on the cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    job = msgspec.json.decode(path.read_bytes(), type=Job)
    given = msgspec.json.decode(job.settings) | {"kafka": msgspec.json.decode(os.environ.pop(KAFKA_VARIABLE))}
    sys.path += job.module_path
    from headrace_learner.settings import Settings
    from headrace_learner.validation.evaluate import evaluate

    try:
        report = evaluate(Settings.model_validate(given), job.candidate, job.live)
    except HeadraceError as error:
        sys.exit(" ".join(str(error).split()))
    path.write_bytes(msgspec.json.encode(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
