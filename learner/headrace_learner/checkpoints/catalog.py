"""Every location's checkpoints together: listing them, verifying them and rolling back to one."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from filelock import BaseFileLock, FileLock, Timeout
from msgspec.structs import replace

from headrace_infra.folders import private_dir
from headrace_learner.checkpoints.location import Location, LocationError, locations
from headrace_learner.checkpoints.manifest import Checkpoint, CheckpointId, Ref
from headrace_learner.settings import Settings
from headrace_schemas.errors import HeadraceError, MalformedError
from headrace_schemas.records import now_micros

_LIST_SECONDS = 15.0


class Copy(NamedTuple):
    id: CheckpointId
    location: Location


class Finding(NamedTuple):
    copy: Copy
    checkpoint: Checkpoint | None
    problem: str | None


def lock_loop(settings: Settings) -> BaseFileLock:
    """Take the loop's folder, until the result is released."""
    try:
        lock = FileLock(private_dir(settings.loop_dir) / "lock", mode=0o600)
        lock.acquire(timeout=0)
    except Timeout:
        raise HeadraceError(f"a learner is running in {settings.loop_dir}; stop it first") from None
    except OSError as error:
        raise HeadraceError(f"data_dir: cannot use {settings.loop_dir}: {error}") from error
    return lock


def copies(places: list[Location], unreachable: Callable[[LocationError], None]) -> list[Copy]:
    """Newest first, and for one checkpoint in the order of `places`."""
    answers: dict[Location, list[CheckpointId] | LocationError] = {}

    def ask(location: Location) -> None:
        try:
            answers[location] = location.ids()
        except LocationError as error:
            answers[location] = error

    threads = [threading.Thread(target=ask, args=[location], daemon=True) for location in places]
    for thread in threads:
        thread.start()
    deadline, found = time.monotonic() + _LIST_SECONDS, []
    for location, thread in zip(places, threads, strict=True):
        thread.join(max(0.0, deadline - time.monotonic()))
        answer = answers.get(location, LocationError(f"{location}: no answer in {_LIST_SECONDS:g} s"))
        if isinstance(answer, LocationError):
            unreachable(answer)
        else:
            found += [Copy(name, location) for name in answer]
    return sorted(found, key=lambda copy: copy.id, reverse=True)


def examine(found: list[Copy], deep: bool) -> Iterator[Finding]:
    """Read each manifest and, if `deep`, every object that it names. Shared objects are read once."""
    good: set[tuple[Location, Ref]] = set()
    for copy in found:
        checkpoint = problem = None
        try:
            checkpoint = copy.location.read(copy.id)
            for ref in checkpoint.refs if deep else ():
                if (copy.location, ref) not in good:
                    copy.location.get(ref)
                    good.add((copy.location, ref))
        except LocationError as error:
            problem = str(error)
        except MalformedError as error:
            if copy.id not in copy.location.ids():
                continue  # A running learner has pruned it meanwhile.
            problem = str(error)
        yield Finding(copy, checkpoint, problem)


def restore(
    settings: Settings, name: str | None, episode: int | None, approve: Callable[[Checkpoint], None]
) -> Checkpoint:
    """Make a copy of an older checkpoint the newest, so that the next start resumes from it.

    It is the one called `name`, or else the latest by which at most `episode` episodes had ended.
    """
    lock = lock_loop(settings)
    try:
        # With a location out of reach, a newer checkpoint there would later undo the rollback.
        found = copies(locations(settings), _refuse)
        chosen = _choose(found, name, episode)
        findings = list(examine([copy for copy in found if copy.id == chosen], deep=True))
        good = [(copy.location, checkpoint) for copy, checkpoint, problem in findings if checkpoint and not problem]
        if not good:
            raise HeadraceError(f"checkpoint {chosen} is damaged everywhere: {findings[0].problem}")
        approve(good[0][1])
        new = CheckpointId(found[0].id.branch, found[0].id.number + 1)
        version = max(held.summary.version for _, held, _ in examine(found, deep=False) if held)
        for location, checkpoint in good:
            summary = replace(
                checkpoint.summary, id=new, restored_from=chosen, created_at=now_micros(), version=version
            )
            location.write(checkpoint := replace(checkpoint, summary=summary))
        return checkpoint
    finally:
        lock.release()


def _choose(found: list[Copy], name: str | None, episode: int | None) -> CheckpointId:
    for copy, checkpoint, _ in examine(found, deep=False):
        if str(copy.id) == name or (
            episode is not None and checkpoint and checkpoint.summary.progress.episodes <= episode
        ):
            return copy.id
    wanted = f"called {name}" if episode is None else f"at or before episode {episode}"
    raise HeadraceError(f"there is no checkpoint {wanted}; `headrace checkpoints list` shows them")


def _refuse(error: LocationError) -> None:
    raise HeadraceError(f"{error}\nA rollback needs every location: mend it, or take it out of the settings.")
