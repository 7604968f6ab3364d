"""Which side of a canary serves an episode. Every agent works it out alike, with no word to the others."""

import hashlib
import struct

from headrace_schemas.steps import CANDIDATE, COMPARED, LIVE

MAX_SHARE = 0.5
_pack = struct.Struct("<3q").pack


def draw_arm(candidate: int, share: float, episode: int, segment: int) -> int:
    """Only episodes that no later share can take are compared, so none changes sides while it is being measured."""
    draw = int.from_bytes(hashlib.sha256(_pack(candidate, episode, segment)).digest()[:4], "little") / 2**32
    return COMPARED if draw >= MAX_SHARE else CANDIDATE if draw < share else LIVE


def timed_segment(candidate: int, micros: int, segment_micros: int) -> int:
    """Changes with the candidate too, so that an episode of decisions is cut where a canary starts."""
    return candidate % 2**31 << 32 | micros // segment_micros % 2**32
