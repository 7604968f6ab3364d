"""The child. It compiles the job in a folder, checks the result against the plain updates, and leaves it there."""

import hashlib
import sys
from pathlib import Path

import msgspec

from headrace_learner.algorithms.kernels import COMPILED, EAGER
from headrace_learner.compiling import cache, trial
from headrace_learner.compiling.tracing import compile_update


def main(folder: Path) -> None:
    trainer = trial.stand_in(msgspec.json.decode((folder / "job").read_bytes(), type=cache.Job))
    calls, entries = trial.first_calls(trainer), []
    for place, (update, inputs) in calls.items():
        state = compile_update(update, inputs, trainer.assembly.state, library := cache.library_of(folder, place))
        entries.append(
            cache.Entry(place, tuple(inputs[0].shape), state, hashlib.sha256(library.read_bytes()).hexdigest())
        )
    trainer.libraries = cache.libraries(folder, entries)
    for place, (_, inputs) in calls.items():
        trial.check(trainer, place, inputs)
    eager, compiled = (min(trial.seconds(trainer, kernel) for _ in range(3)) for kernel in (EAGER, COMPILED))
    (folder / "index").write_bytes(cache.INDEX.encode(cache.Index(entries, eager / compiled)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
