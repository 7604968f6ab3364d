"""Plans and orders a repair: steps are excluded, and the fleet goes back to a version that never saw them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace_infra.kafka import Cluster
from headrace_infra.provision import describe_topic, partition_bounds
from headrace_infra.reading import newest_record, offset_of
from headrace_learner.debug.search import Found, Search
from headrace_learner.debug.summary import summarise
from headrace_learner.release.catalog import Catalog
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import NO_VERSION, Exclusion, PartitionOffset, Selection, Status, VersionRef
from headrace_schemas.topics import Topics


class Plan(NamedTuple):
    exclusion: Exclusion
    """It has no number yet."""
    by_agent: list[dict[str, Any]]
    live: VersionRef
    proven: bool
    retraining: str
    warnings: list[str]


def plan(cluster: Cluster, topics: Topics, selection: Selection) -> Plan:
    if selection == Selection():
        raise HeadraceError("say what to forget, with --since, --until, --agent, --sender, --episode or --version")
    search, arrivals = Search(cluster, topics, selection), []
    # Where nothing is covered yet, later arrivals can be from the end on.
    firsts = {partition: end for partition, (_, end) in search.spans.items()}

    def noting() -> Iterator[Found]:
        for found in search:
            if offset_of(found.message) < firsts[partition := found.message.partition() or 0]:
                firsts[partition] = offset_of(found.message)
                arrivals.append(1000 * found.message.timestamp()[1])
            yield found

    by_agent = summarise(noting(), "agent")
    offsets = tuple(PartitionOffset(*pair) for pair in sorted(firsts.items()))
    exclusion = Exclusion(0, selection, search.topic_id(), offsets)
    status, expired = newest_record(cluster, topics.status, Status), _expired(cluster, topics)
    warnings = [] if by_agent else ["no step in the topic is covered so far; check the names and times"]
    if status and status.repair_from and status.repair_from < min(arrivals, default=2**62):
        retraining = "from the last checkpoint before those steps"
    else:
        retraining = "afresh, or from a checkpoint older than the topic, as none in its reach is known to be clean"
        if expired:
            warnings.append("clean steps that the topic no longer holds will be lost to training")
    if any(search.spans[partition][0] == low for partition, low in expired.items()):
        warnings.append(
            "this reaches back past what the topic holds. Any covered steps from before then cannot be found, and "
            "stay in the checkpoint and the version that it goes back to"
        )
    return Plan(exclusion, by_agent, *_last_clean(cluster, topics, exclusion), retraining, warnings)


def require_undoable(cluster: Cluster, topics: Topics, exclusion: Exclusion) -> None:
    """Going back to before steps that are gone would only throw away all that has been learned since."""
    expired = tuple(PartitionOffset(*pair) for pair in _expired(cluster, topics).items())
    if (
        not exclusion.lies_after(expired)
        or exclusion.topic_id != describe_topic(cluster.admin(), topics.transitions).id
    ):
        raise HeadraceError(
            f"{topics.transitions} no longer holds all that came since exclusion {exclusion.number} began, so it "
            "cannot be undone. To let later steps in, use --lift."
        )


def _expired(cluster: Cluster, topics: Topics) -> dict[int, int]:
    """The first offset of each partition that has lost its start."""
    return {partition: low for partition, (low, _) in partition_bounds(cluster, topics.transitions).items() if low}


def _last_clean(cluster: Cluster, topics: Topics, exclusion: Exclusion) -> tuple[VersionRef, bool]:
    """The newest version to have been live that has trained on nothing forgotten; or else the baseline."""
    # What an operator rolled back from does not come back by this way.
    found = Catalog(cluster, topics).last_clean(lambda _, rolled_back: not rolled_back, (exclusion,))
    return found if found and found[0].version else (NO_VERSION, True)
