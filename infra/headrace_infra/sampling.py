"""Which spans Headrace's own provider keeps: all of a calm loop's, and whole chains of a busy one's."""

import time
from collections.abc import Sequence
from typing import Any

from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult
from opentelemetry.trace import Link

_PER_SECOND, _BURST = 2.0, 20.0
# These come as fast as steps do. All others are rare, or asked for by a caller's trace.
_FREQUENT = ("send", "join", "ingest", "round")


class ChainSampler(Sampler):
    """A frequent span is kept if it continues a chain, or else while its kind has allowance left."""

    def __init__(self) -> None:
        self._allowances: dict[str, tuple[float, float]] = {}

    def should_sample(  # type: ignore[override]
        self, context: Any, trace_id: int, name: str, kind: Any, attributes: Any, links: Sequence[Link] | None, *_: Any
    ) -> SamplingResult:
        operation = name.partition(" ")[0]
        # A send's link to the rollout that it was served under would keep every one.
        chained = any(not (link.attributes or {}).get("headrace.back") for link in links or ())
        keep = operation not in _FREQUENT or chained or self._allows(name)
        return SamplingResult(Decision.RECORD_AND_SAMPLE if keep else Decision.DROP, attributes if keep else None)

    def _allows(self, name: str) -> bool:
        left, then = self._allowances.get(name, (_BURST, now := time.monotonic()))
        left = min(_BURST, left + (now - then) * _PER_SECOND)
        self._allowances[name] = left - (left >= 1), now
        return left >= 1

    def get_description(self) -> str:
        return "HeadraceChainSampler"
