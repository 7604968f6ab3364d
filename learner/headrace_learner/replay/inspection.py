"""Read-only looks into a store."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from headrace_learner.replay.store import DamagedStoreError, ReplayStore
from headrace_schemas.readable import readable
from headrace_schemas.steps import find_faults

_ATTEMPTS = 5


def beside_learner(path: Path, look: Callable[[ReplayStore], dict[str, Any]]) -> dict[str, Any]:
    """A running learner can delete a file from under a reader. Real damage is there on every attempt."""
    for _ in range(_ATTEMPTS - 1):
        with suppress(DamagedStoreError), ReplayStore(path, read_only=True) as store:
            return look(store)
    with ReplayStore(path, read_only=True) as store:
        return look(store)


def describe(store: ReplayStore) -> dict[str, Any]:
    totals, disk_bytes = store.totals, 0
    for file in store.path.iterdir():
        with suppress(FileNotFoundError):
            disk_bytes += file.stat().st_size
    return {
        "path": str(store.path),
        "spaces": str(store.spaces),
        "stored": totals.head.steps,
        "held": totals.head.steps - store.first_step,
        **{
            key: getattr(totals, key)
            for key in ("episodes", "rejected", "duplicates", "excluded", "missed", "topic_id")
        },
        "disk_bytes": disk_bytes,
        "offsets": [{"partition": key, "offset": mark.offset} for key, mark in sorted(totals.bookmarks.items())],
    }


def verify(store: ReplayStore) -> dict[str, Any]:
    """RocksDB checks its checksums as the blocks are read."""
    cursor, checked = None, 0
    while blocks := store.blocks_after(cursor) if cursor else store.blocks_from(0):
        for block in blocks:
            if cursor and cursor.after(block.source, len(block.rows) // store.dtype.itemsize) != block.end:
                raise DamagedStoreError(f"the store in {store.path} has a gap after step {cursor.steps}")
            cursor, checked = block.end, checked + 1
        steps = np.frombuffer(b"".join([block.rows for block in blocks]), store.dtype)
        for field, expected, rows, _ in find_faults(steps, store.spaces):
            step = blocks[-1].end.steps - len(steps) + rows[0]
            raise DamagedStoreError(f"the store in {store.path} is damaged: step {step}: {field}: expected {expected}")
    return {"ok": True, "blocks": checked, "steps": store.totals.head.steps - store.first_step}


def sample(store: ReplayStore, count: int, seed: int | None) -> list[dict[str, Any]]:
    first, end = store.first_step, store.totals.head.steps
    drawn = np.sort(np.random.default_rng(seed).choice(end - first, min(count, end - first), replace=False)) + first
    return [{"step": n, **readable(next(store.rows(range(n, n + 1))), store.spaces)[0]} for n in drawn.tolist()]
