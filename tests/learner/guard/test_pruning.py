from hypothesis import given
from hypothesis import strategies as st

from headrace_learner.release.pruning import prune, with_former
from headrace_schemas.control import Keeping


@given(st.lists(st.tuples(st.integers(0, 30), st.lists(st.integers(1, 200), max_size=4)), min_size=1, max_size=12))
def test_a_version_is_deleted_only_after_a_pass_as_gone_and_all_that_is_gone_is_deleted(passes):
    """An operator can name any version that was still kept before the last pass."""
    keeping, earlier, latest, deleted, needed = Keeping(), Keeping(), 0, [], set()
    for made, named in [*passes, (0, []), (0, [])]:
        latest += made
        needed = {version for version in named if version <= latest and earlier.holds(version)} - set(deleted)
        earlier, (keeping, doomed) = keeping, prune(keeping, latest, needed, 5)
        assert not any(earlier.holds(version) or keeping.holds(version) for version in doomed)
        assert all(map(keeping.holds, needed))
        deleted += doomed
    assert sorted(deleted) == list(range(1, latest - 4))


def test_the_last_versions_to_have_been_live_are_spared():
    keeping = Keeping()
    for version in (3, 8, 0, 20, 8):
        keeping = with_former(keeping, version, 0, 2)
    assert prune(keeping, 100, {50}, 2)[0].spared == (8, 20, 50)
