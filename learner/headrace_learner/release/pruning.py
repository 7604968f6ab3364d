"""Which versions leave the policies topic.

A version is first announced as gone, and deleted only in the next pass. An operator's command that chose it just
before the announcement has been recorded by then, and saves it.
"""

from msgspec.structs import replace

from headrace_schemas.control import Keeping

_MOST_IN_A_PASS = 5000


def with_former(keeping: Keeping, version: int, now: int, keep: int) -> Keeping:
    if not version or version in keeping.former[-1:]:
        return keeping
    former = (*(kept for kept in keeping.former if kept != version), version)
    return replace(keeping, former=former[-keep:], former_at=now)


def prune(keeping: Keeping, latest: int, needed: set[int], keep: int) -> tuple[Keeping, list[int]]:
    """One pass. Gives the versions to delete now."""
    needed = needed | set(keeping.former)
    announced = {*range(keeping.swept, keeping.first), *keeping.retiring} - set(keeping.spared)
    first = max(keeping.first, min(latest - keep + 1, keeping.first + _MOST_IN_A_PASS))
    older = {*announced, *keeping.spared, *range(keeping.first, first)}
    spared, retiring = tuple(sorted(older & needed)), tuple(sorted(set(keeping.spared) - needed))
    return replace(keeping, first=first, spared=spared, swept=keeping.first, retiring=retiring), sorted(
        announced - needed
    )
