import pytest

from headrace_schemas.errors import MalformedError
from headrace_schemas.records import Position
from headrace_schemas.stored import NewerFormatError, StoredFormat

FORMAT = StoredFormat("place", 1, Position)
DATA = FORMAT.encode(Position(10, 2))


def test_value_survives_and_says_what_it_is():
    assert DATA.startswith(b"headrace place 1 ")
    assert FORMAT.decode(DATA, "here") == Position(10, 2)


def test_any_flipped_or_missing_byte_is_damage():
    for place in range(len(DATA)):
        for damaged in (DATA[:place], DATA[:place] + bytes([DATA[place] ^ 0xFF]) + DATA[place + 1 :]):
            with pytest.raises(MalformedError, match="here is damaged"):
                FORMAT.decode(damaged, "here")


@pytest.mark.parametrize("other", [StoredFormat("spool", 1, list), StoredFormat("place", 1, list)])
def test_another_kind_or_shape_is_damage(other):
    with pytest.raises(MalformedError, match="here is damaged"):
        FORMAT.decode(other.encode([1]), "here")


def test_newer_version_is_refused_by_name_and_is_not_damage():
    with pytest.raises(NewerFormatError, match="here has place format 2, and this release reads up to 1") as caught:
        FORMAT.decode(StoredFormat("place", 2, list).encode([1]), "here")
    assert not isinstance(caught.value, MalformedError)
