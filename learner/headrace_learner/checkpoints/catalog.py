"""Every location's checkpoints together: listing them, verifying them and rolling back to one."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from filelock import BaseFileLock, FileLock, Timeout
from msgspec.structs import replace

from headrace_infra.folders import private_dir
from headrace_learner.checkpoints.location import Location, LocationError, locations
from headrace_learner.checkpoints.manifest import Checkpoint, CheckpointId, Ref, Summary
from headrace_learner.checkpoints.parts import Part, whole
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
    """Of every rank's parts. Newest first, and for one checkpoint in the order of `places`."""
    answers: dict[Location, list[Copy] | LocationError] = {}

    def ask(location: Location) -> None:
        try:
            answers[location] = [Copy(name, own) for own in location.of_all_ranks() for name in own.ids()]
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
            found += answer
    return sorted(found, key=lambda copy: copy.id, reverse=True)


def complete(found: list[Copy]) -> dict[CheckpointId, list[list[Copy]]]:
    """The checkpoints that have every rank's part, with the copies of each part. A crash can leave others."""
    checkpoints = {}
    for name, group in groupby(found, lambda copy: copy.id):
        same = list(group)
        ranks = same[0].location.seat.ranks
        by_rank = [[copy for copy in same if copy.location.seat == (rank, ranks)] for rank in range(ranks)]
        if all(by_rank):
            checkpoints[name] = by_rank
    return checkpoints


def readable(by_rank: list[list[Copy]], deep: bool) -> list[Part]:
    """The first sound copy of each part. Raises `MalformedError` if a part has none."""
    parts = []
    for same in by_rank:
        problem: str | None = f"checkpoint {same[0].id} has been pruned"
        for copy, checkpoint, problem in examine(same, deep):
            if checkpoint and not problem:
                parts.append(Part(copy.location, checkpoint))
                break
        else:
            raise MalformedError(problem)
    return parts


def summaries(found: list[Copy]) -> Iterator[Summary]:
    """Of whole checkpoints whose manifests can be read."""
    for by_rank in complete(found).values():
        with suppress(MalformedError):
            yield whole([part.summary for part in readable(by_rank, deep=False)])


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


def restore(settings: Settings, name: str | None, episode: int | None, approve: Callable[[Summary], None]) -> Summary:
    """Make a copy of an older checkpoint the newest, so that the next start resumes from it.

    It is the one called `name`, or else the latest by which at most `episode` episodes had ended.
    """
    lock = lock_loop(settings)
    try:
        # With a location out of reach, a newer checkpoint there would later undo the rollback.
        found = copies(locations(settings), _refuse)
        chosen = _choose(found, name, episode)
        by_rank = [list(examine(same, deep=True)) for same in complete(found)[chosen]]
        good = [
            [Part(one.copy.location, one.checkpoint) for one in same if one.checkpoint and not one.problem]
            for same in by_rank
        ]
        if not all(good):
            raise HeadraceError(f"checkpoint {chosen} is damaged everywhere: {by_rank[good.index([])][0].problem}")
        approve(summary := whole([same[0].summary for same in good]))
        changes: dict[str, Any] = {
            "id": CheckpointId(found[0].id.branch, found[0].id.number + 1),
            "restored_from": chosen,
            "created_at": now_micros(),
            "version": max(held.summary.version for _, held, _ in examine(found, deep=False) if held),
        }
        for location, checkpoint in (part for same in good for part in same):
            location.write(replace(checkpoint, summary=replace(checkpoint.summary, **changes)))
        return replace(summary, **changes)
    finally:
        lock.release()


def _choose(found: list[Copy], name: str | None, episode: int | None) -> CheckpointId:
    if episode is None:
        fitting = (known for known in complete(found) if str(known) == name)
    else:
        fitting = (summary.id for summary in summaries(found) if summary.progress.episodes <= episode)
    if chosen := next(fitting, None):
        return chosen
    wanted = f"called {name}" if episode is None else f"at or before episode {episode}"
    raise HeadraceError(f"there is no checkpoint {wanted}; `headrace checkpoints list` shows them")


def _refuse(error: LocationError) -> None:
    raise HeadraceError(f"{error}\nA rollback needs every location: mend it, or take it out of the settings.")
