"""Compiled updates in the user's cache, under a name that covers all they depend on."""

import hashlib
import shutil
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import torch
from msgspec import Struct

from headrace_infra.folders import cache_dir
from headrace_learner.algorithms.kernels import Library
from headrace_learner.training.trainer import Trainer
from headrace_schemas.errors import MalformedError
from headrace_schemas.spaces import Spaces
from headrace_schemas.stored import StoredFormat

_PACKAGE = Path(__file__).parent.parent
_DAY, _KEPT_DAYS = 86_400, 30


class Job(Struct):
    spaces: Spaces
    recipe: str


class Entry(Struct):
    """For one of the kit's fast paths."""

    place: int
    shape: tuple[int, ...]
    state: list[str]
    sha256: str


class Index(Struct):
    entries: list[Entry]
    speedup: float


INDEX = StoredFormat("kernels", 1, Index)


def job_of(trainer: Trainer) -> bytes:
    """Without the settings that change no update, so that seeds and capacities share one compilation."""
    recipe = trainer.recipe.model_dump_json(include={"algorithm": True, "training": {"round_updates", "threads"}})
    return msgspec.json.encode(Job(trainer.spaces, recipe))


def folder_of(job: bytes) -> Path:
    code = [path.read_bytes() for part in ("algorithms", "compiling") for path in sorted(_PACKAGE.glob(f"{part}/*.py"))]
    identity = job, code, torch.__version__, dict(torch.cpu.get_capabilities())
    return cache_dir() / "kernels" / hashlib.sha256(repr(identity).encode()).hexdigest()


def prune(kernels: Path) -> None:
    """What no start has loaded for long is compiled again if it is needed. A killed learner leaves a hidden folder."""
    for folder in kernels.glob("*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _DAY * (1 if folder.name.startswith(".") else _KEPT_DAYS):
                shutil.rmtree(folder)


def library_of(folder: Path, place: int) -> Path:
    return folder / f"update-{place}.so"


def read_index(folder: Path) -> Index:
    index = INDEX.decode((folder / "index").read_bytes(), folder)
    for entry in index.entries:
        if hashlib.sha256(library_of(folder, entry.place).read_bytes()).hexdigest() != entry.sha256:
            raise MalformedError(f"{library_of(folder, entry.place)} is damaged")
    return index


def libraries(folder: Path, entries: list[Entry]) -> dict[int, Library]:
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu
    return {
        one.place: Library(runner(str(library_of(folder, one.place)), 1).run, one.shape, one.state) for one in entries
    }
