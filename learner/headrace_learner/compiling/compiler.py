"""Says when to compile, runs the child, and switches a trainer over."""

import logging
import os
import shutil
import sys
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from headrace_infra.folders import private_dir
from headrace_infra.processes import Child
from headrace_learner.algorithms.kernels import COMPILED
from headrace_learner.compiling import cache
from headrace_learner.training.trainer import Trainer
from headrace_schemas.errors import HeadraceError

logger = logging.getLogger(__name__)

# About what compiling costs. A run that has spent less on updates may end before it could gain anything.
_AFTER_SECONDS = 20.0
_LEAST_SPEEDUP = 1.1


class Compiler:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._running: tuple[Child, TemporaryDirectory[str]] | None = None
        self._looked, self._done = False, not (trainer.compilable and trainer.recipe.training.compile)

    @cached_property
    def _folder(self) -> Path:
        return cache.folder_of(cache.job_of(self._trainer))

    def step(self) -> None:
        """Call between rounds. It never waits, and whatever fails, training goes on as it is."""
        if self._done:
            return None
        try:
            if not self._looked:
                self._looked, index = True, self._cached()
            elif not self._running:
                return self._start() if self._trainer.phases.seconds["update"] >= _AFTER_SECONDS else None
            else:
                index = None if self._running[0].running else self._collect()
            if index:
                self._done = True
                if index.speedup >= _LEAST_SPEEDUP:
                    self._load(index)
                    logger.info("updates now run compiled, which makes a round %.1f times as fast", index.speedup)
                else:
                    logger.info("updates stay uncompiled, since compiled ones ran %.1f times as fast", index.speedup)
        except (HeadraceError, OSError, RuntimeError) as error:
            self._done = True
            self.close()
            logger.warning("updates stay uncompiled, and so slower: %s", error)
        return None

    def require(self) -> None:
        """Wait for it."""
        if not (index := self._cached()):
            with closing(self):
                self._start()
                assert self._running
                self._running[0].process.wait()
                index = self._collect()
        self._load(index)

    def close(self) -> None:
        if running := self._running:
            self._running = None
            running[0].stop(0)
            running[1].cleanup()

    def _cached(self) -> cache.Index | None:
        with suppress(OSError, HeadraceError):
            return cache.read_index(self._folder)
        return None

    def _start(self) -> None:
        if not shutil.which(compiler := os.environ.get("CXX", "g++")):
            raise HeadraceError(f"compiling needs {compiler}, which is not installed")
        cache.prune(self._folder.parent)
        scratch = TemporaryDirectory(dir=private_dir(self._folder.parent), prefix=".", ignore_cleanup_errors=True)
        (folder := private_dir(Path(scratch.name, "built"))).joinpath("job").write_bytes(cache.job_of(self._trainer))
        # A thread that spins for another would count as work in the trial.
        env = os.environ | {
            "TORCHINDUCTOR_CACHE_DIR": scratch.name,
            "TMPDIR": scratch.name,
            "OMP_WAIT_POLICY": "passive",
        }
        child = Child([sys.executable, "-m", "headrace_learner.compiling", folder], Path(scratch.name, "log"), env)
        self._running = child, scratch
        os.setpriority(os.PRIO_PROCESS, child.process.pid, 19)

    def _collect(self) -> cache.Index:
        assert self._running
        child, scratch = self._running
        with closing(self):
            if child.process.returncode:
                raise HeadraceError(f"compiling failed: {child.last_lines(3)[-500:]}")
            built = Path(scratch.name, "built")
            private_dir(self._folder)
            # The index comes last, since it vouches for the rest.
            for file in [*built.glob("*.so"), built / "index"]:
                file.replace(self._folder / file.name)
        return cache.read_index(self._folder)

    def _load(self, index: cache.Index) -> None:
        self._trainer.libraries = cache.libraries(self._folder, index.entries)
        self._trainer.use(COMPILED)
        with suppress(OSError):  # A cache may be read-only.
            os.utime(self._folder)
