"""The bytes here are the contract. If one has to change, every deployed producer and reader has to as well."""

from importlib.resources import files

import pytest

from headrace_schemas import control as c
from headrace_schemas import decisions as d
from headrace_schemas import records as r
from headrace_schemas.errors import MalformedError
from headrace_schemas.framing import frame, unframe
from headrace_schemas.spaces import Space, Spaces
from headrace_schemas.topics import Topics
from headrace_schemas.transitions import TransitionCodec
from tests.support.made_steps import SPACES, make_steps
from tests.support.plain_steps import plain

MANIFEST = r.Manifest(2, 1, r.Position(3, 4), SPACES, "ab", 5, 6, 7, "{}", 8, None, "c", (r.PartitionOffset(1, 2),))
EXCLUSION = r.Exclusion(1, r.Selection(2, 3, ("a",), ("s",), (4,), (5,)), "id", (r.PartitionOffset(6, 7),))
STATUS = r.Status(
    *(
        "waiting",
        "r",
        ("a",),
        1,
        "cpu",
        2,
        3,
        4,
        5,
        6,
        7,
        8,
        0.5,
        None,
        2.0,
        {"t": 1.0},
        {"late": 1},
        9,
        (r.PartitionOffset(1, 2),),
    ),
    *(10, 11, "v", {"share": 0.5}, 12, None, 13, 1.0, None, 14),
)
RECORDS = [
    r.PolicyVersion(MANIFEST, 0, 1, b"onnx"),
    r.Rollout(1, 2, r.VersionRef(3, 4), 0.5, 5, 6, SPACES, r.VersionRef(7, 8), 0.25, r.VersionRef(9, 10), control=11),
    c.Control(1, r.VersionRef(2, 3), False, True, {"l": 4}, (EXCLUSION,), 5, 6),
    c.Change("held", 1, 2, True, "b", "r", 3, "{}"),
    c.GuardState(
        *(1, 0.5, c.Canary(3, 4, (r.PartitionOffset(5, 6),), "id", c.Terms(0.0, 1.0, 0.25, 7, 8))),
        *(c.Shift(1, 2.0, 3.0, 4), c.Usual(1, b"r", 2, 0.5), c.Keeping(1, (2,), 3, (4,), (5,), 6)),
    ),
    r.JournalBranch(2, r.Position(1, 3), SPACES, "{}", "id", "cpu", 1, "2.11", "0.1", 4),
    r.JournalRound(1, 2, (r.OffsetRange(3, 4, 5),), 6, 7, "eager"),
    r.Rejection(1, 2, "why", "a", (3, 4), b"\xff"),
    STATUS,
    d.Events(
        "a", [d.Decided("d", "e", b"s")], [d.Outcome("d", "r", 1, 0.5, [2.0], "s")], [d.Ending("e", 2, True, b"o")]
    ),
    d.Forwarded([d.Piece("e", "d", 1, 2, b"s", True, "a\ns")]),
    r.JournalVersion(1, 2, 3, "ab"),
    r.AgentReport("a", 1, 2, "p", 3, 4, 5, "e"),
    r.ReturnSummary(1, [r.VersionReturns(2, True, 3, 0.5)]),
    d.Tick([d.Closed(1, 2)]),
    d.Unjoined("late", "why", 1, "d", "r", 0.5, "s", 2, 3.0),
    d.JoinProgress(
        "id",
        1,
        [
            d.ShardProgress(
                2,
                d.Place(3, 4, 5),
                6,
                (d.Rules(1, 2, 3, 4, 5, "sum", 0.5),),
                {"late": 7},
                (d.Recent(1, 2, 3, 4, 5, 6),),
            )
        ],
    ),
]
GOLDEN = {
    "PolicyVersion": (
        "c301f679559e56cee61504020206080206626f780e666c6f6174333202040000000000001064697363726574650a696e"
        "74363400060000000461620a0c0e047b7d100002026302020400000002086f6e6e78"
    ),
    "Rollout": (
        "c3010bcfc38d6c51805102040608000000000000e03f0a0c0206626f780e666c6f617433320204000000000000106469"
        "7363726574650a696e7436340006000000020e10000000000000d03f1214011600d00f80909de91a00"
    ),
    "JournalBranch": (
        "c3016e6fe33e9a8d4fd1040202060206626f780e666c6f6174333202040000000000001064697363726574650a696e74"
        "36340006000000047b7d046964066370750208322e313106302e3108000002"
    ),
    "JournalRound": ("c301b484b63cfb1fedbf02040206080a000c0e0a6561676572"),
    "Rejection": ("c301d6f4cdef7cd60a5a0204067768790202610406080002ff"),
    "Status": (
        "c3012352cd3368d754e10e77616974696e6702720202610002066370750406080a0c0e10000000000000e03f00020000"
        "000000000040020274000000000000f03f0002086c6174650200120202040014160276020a7368617265000000000000"
        "e03f000218001a000000000000f03f001c0000000000000000"
    ),
    "Events": (
        "c3010a3d49747f81a098026102026402026502730002026402720202000000000000e03f040200000000000000400002"
        "0273000202650401026f00"
    ),
    "Forwarded": ("c3016f55ed101bd896c80202650264020402730106610a7300"),
    "Tick": ("c30172f03ea3207cb0f102020400"),
    "Unjoined": ("c301c7fe2d71be4df541086c617465067768790202026402027202000000000000e03f0202730204020000000000000840"),
    "JoinProgress": (
        "c3013dc5bef541fed16c04696402020406080a0c02020406080a0673756d000000000000e03f0002086c6174650e0002"
        "020406080a0c0000"
    ),
    "Transition": (
        "c301ca9eba672d8edbb0000102030405060708090a0b0c0d0e0f0202610265040004000000000000f03f000000000000"
        "0040000002000000000000e03f000400000000000000c000000000000000000001008001020000803e00000006080200"
        "00003f"
    ),
    "TransitionBatch": (
        "c301527342678fa7980c000102030405060708090a0b0c0d0e0f02026104200100000000000000ffffffffffffffff20"
        "020000000000000003000000000000002004000000000000000400000000000000200500000000000000050000000000"
        "0000200600000000000000060000000000000020000000000000e03f000000000000f0bf100000803f0000803f100000"
        "803e0000803e04000204010004000102000e666c6f61743332020400200000803f000000400000404000008040000200"
        "0e666c6f61743332020400200000a0400000c0400000e04000000041000210ffffffffffffffff000a696e7433320010"
        "010000000200000002000a696e7433320010010000000000000000000000"
    ),
    "Control": (
        "c3012b9f8c5cfbdfc19102020406000102026c08000202020402060202610002027300020800020a00046964020c0e0000000a0c"
    ),
    "Change": ("c30117896fabf94837280868656c640204010262027206047b7d"),
    "GuardState": (
        "c3019475060c4021bf7f02000000000000e03f020608020a0c000469640000000000000000000000000000f03f000000"
        "000000d03f0e100202000000000000004000000000000008400802027204000000000000e03f00020204000602080002"
        "0a000c"
    ),
    "JournalVersion": ("c301989009f4c437bf05020406046162"),
    "AgentReport": ("c301cb329eb5a209275e0261020402027006080a020265"),
    "ReturnSummary": ("c301617dba13f7ab5d3b0202040106000000000000e03f00"),
}


def test_every_schema_has_golden_bytes():
    assert {file.name for file in files("headrace_schemas").joinpath("avro").iterdir()} == {f"{n}.avsc" for n in GOLDEN}


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: type(record).__name__)
def test_record_has_its_golden_bytes(record):
    golden = bytes.fromhex(GOLDEN[type(record).__name__])
    assert r.encode(record) == golden
    assert r.decode(golden, type(record)) == record


def test_transition_has_the_bytes_that_the_avro_specification_gives():
    # Integers are zigzag varints, floats little-endian; a union starts with its branch, and an array ends with 0.
    body = [
        "000102030405060708090a0b0c0d0e0f 02",  # producer_id, sequence
        "02 61  02 65  04",  # agent, episode, index
        "00 04 000000000000f03f 0000000000000040 00",  # observation
        "00 02  000000000000e03f",  # action, reward
        "00 04 00000000000000c0 0000000000000000 00",  # next_observation
        "01 00 8001",  # terminated, truncated, event_time
        "02 0000803e  00 00 00",  # probability, applied, mask, next_mask
        "06 08 02 0000003f",  # version, rollout, arm, exploration
    ]
    golden = bytes.fromhex(GOLDEN["Transition"])
    assert golden[10:] == bytes.fromhex(" ".join(body))
    assert frame("Transition", plain()) == golden
    assert unframe(golden, "Transition") == ("Transition", plain())


def batch_steps():
    return make_steps(
        2,
        episode=[1, -1],
        index=[2, 3],
        event_time=4,
        version=5,
        rollout=6,
        reward=[0.5, -1],
        action=[1, 2],
        applied=[1, 0],
        exploration=0.25,
        arm=[0, 2],
        terminated=[1, 0],
        truncated=[0, 1],
        observation=[[1, 2], [3, 4]],
        next_observation=[[5, 6], [7, 8]],
    )


def test_transition_batch_has_its_golden_bytes():
    codec, golden = TransitionCodec(SPACES), bytes.fromhex(GOLDEN["TransitionBatch"])
    assert list(codec.encode(batch_steps(), bytes(range(16)), 1, "a")) == [(golden, 2)]
    assert codec.decode(golden) == (bytes(range(16)), 1, "a", batch_steps().tobytes(), None)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (None, "empty"),
        (b'{"epoch": 1}', "not Avro single-object encoding"),
        (r.encode(STATUS), "unknown schema fingerprint .* expected Rollout"),
        (r.encode(RECORDS[1]) + b"\0", "1 bytes follow"),
        (r.encode(RECORDS[1])[:-1], "damaged Rollout"),
    ],
)
def test_other_bytes_are_refused_with_a_reason(data, reason):
    with pytest.raises(MalformedError, match=reason):
        r.decode(data, r.Rollout)


def test_a_manifest_describes_a_dict_and_a_box_action():
    observation = (Space("box", "uint8", (84, 84, 3), key="camera"), Space("multi_binary", "int8", (4,), key="keys"))
    spaces = Spaces(observation, Space("box", "float32", (1,), low=(0.0,), high=(10.0,)))
    version = r.PolicyVersion(r.Manifest(1, None, r.Position(1, 0), spaces, "", 0, 0, 0, "{}", 0), 0, 1, b"")
    assert r.decode(r.encode(version), r.PolicyVersion) == version
    assert str(spaces) == (
        "observation {camera: box[84, 84, 3] of uint8, keys: multi_binary[4]}, action box[1] from 0.0 to 10.0"
    )


@pytest.mark.parametrize("name", ["", "a b", "../up", ".hidden", "a\n", "x" * 201, None])
def test_a_name_must_suit_both_topics_and_folders(name):
    with pytest.raises(ValueError, match="name: expected"):
        Topics(name)
