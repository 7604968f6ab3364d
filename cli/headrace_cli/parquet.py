"""Rows as a Parquet file. Steps have the types of the loop's spaces, whatever values happen to come first."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from headrace_cli.rows import TIMES, Columns
from headrace_schemas.spaces import Space, Spaces

_GROUP_BYTES = 32 * 2**20
_GROUP_ROWS = 50_000


def write_parquet(chunks: Iterator[Columns], file: BinaryIO, spaces: Spaces | None) -> None:
    if spaces is None:
        # Other topics' fields can be null throughout a chunk, so their types are known only from all of them.
        tables = [pa.table({key: _plain(key, values) for key, values in chunk.items()}) for chunk in chunks]
        parquet.write_table(pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({}), file)
        return
    types, writer = _step_types(spaces), None
    most = max(1, min(_GROUP_ROWS, _GROUP_BYTES // (64 * sum(space.size for space in spaces.observation))))
    for group in _groups(chunks, most):
        table = pa.table({key: pa.array(values, types[key]) for key, values in group.items()})
        writer = writer or parquet.ParquetWriter(file, table.schema)
        writer.write_table(table)
    types.pop("other_action")
    (writer or parquet.ParquetWriter(file, pa.schema(types))).close()


def _groups(chunks: Iterator[Columns], most: int) -> Iterator[Columns]:
    group: Columns = defaultdict(list)
    for chunk in chunks:
        for key, values in chunk.items():
            group[key] += values
        if len(group["index"]) >= most:
            yield group
            group = defaultdict(list)
    if group:
        yield group


def _plain(key: str, values: list[Any]) -> Any:
    if key in TIMES:
        return pa.array(values, pa.timestamp("us", "UTC"))
    # An applied action is a number or a list.
    return (
        [value if value is None else msgspec.json.encode(value).decode() for value in values]
        if key == "applied"
        else values
    )


def _step_types(spaces: Spaces) -> dict[str, Any]:
    parts = {space.key: _type_of(space) for space in spaces.observation}
    observation, flags = pa.struct(parts) if spaces.is_dict else parts[None], pa.list_(pa.bool_())
    return {
        **dict.fromkeys(("partition", "offset", "index", "version", "rollout"), pa.int64()),
        **dict.fromkeys(("agent", "episode", "arm"), pa.string()),
        "senders": pa.list_(pa.string()),
        "event_time": pa.timestamp("us", "UTC"),
        **dict.fromkeys(("reward", "probability", "exploration"), pa.float64()),
        **dict.fromkeys(("terminated", "truncated", "forgotten"), pa.bool_()),
        **dict.fromkeys(("action", "applied", "other_action"), _type_of(spaces.action)),
        **dict.fromkeys(("observation", "next_observation"), observation),
        **dict.fromkeys(("mask", "next_mask") if spaces.discrete else (), flags),
    }


def _type_of(space: Space) -> Any:
    kind = pa.from_numpy_dtype(np.dtype("float32" if space.dtype == "float16" else space.dtype))
    for _ in space.shape:
        kind = pa.list_(kind)
    return kind
