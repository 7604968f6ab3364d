"""Many rows, as a table, one JSON document, JSON Lines or Parquet. Files are written as the rows come."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Self, TypeAlias

import msgspec

from headrace_cli.output import report, timestamp
from headrace_schemas.errors import HeadraceError
from headrace_schemas.readable import rows_of

if TYPE_CHECKING:
    from headrace_schemas.spaces import Spaces

Columns: TypeAlias = dict[str, list[Any]]

TIMES = ("event_time", "arrived", "created_at", "live_since", "time", "first", "last", "minute")
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
_STEP_COLUMNS = ("event_time", "agent", "episode", "index", "version", "arm", "action", "other_action", "reward")
_TABLE_ROWS, _CELL_CHARACTERS, _CHUNK_ROWS = 100, 60, 10_000


def in_columns(rows: Iterator[dict[str, Any]]) -> Iterator[Columns]:
    while chunk := list(islice(rows, _CHUNK_ROWS)):
        yield {key: [row[key] for row in chunk] for key in chunk[0]}


def with_times(row: dict[str, Any]) -> dict[str, Any]:
    return row | {
        key: timestamp(row[key], "microseconds" if key == "event_time" else "seconds") for key in TIMES if key in row
    }


class Sink(NamedTuple):
    form: str
    path: Path | None
    limit: int | None
    as_json: bool

    @classmethod
    def of(cls, form: str | None, path: Path | None, limit: int | None, as_json: bool) -> Self:
        if path and not form and not (form := _SUFFIXES.get(path.suffix.lower())):
            raise HeadraceError("--output: expected a name that ends in .jsonl or .parquet, or else give --format")
        if form == "parquet" and not path:
            raise HeadraceError("--format parquet needs --output")
        if as_json and form and not path:
            raise HeadraceError("give either --json or --format")
        form = form or ("json" if as_json else "table")
        return cls(form, path, limit or (_TABLE_ROWS if form == "table" else None), as_json)

    def write(
        self, chunks: Iterator[Columns], facts: dict[str, Any] | None = None, spaces: "Spaces | None" = None
    ) -> None:
        """`facts` are read once the rows have been. With `spaces`, the rows are steps."""
        form = self.form
        facts, tally = {} if facts is None else facts, {"rows": 0, "more": False}
        chunks = self._limited(chunks, tally)
        if form in ("table", "json"):
            rows = [row for chunk in chunks for row in rows_of(chunk)]
            rows = sorted(rows, key=lambda row: (row["event_time"], row["index"])) if spaces else rows
            rows = [_brief(row, bool(spaces)) if form == "table" else row for row in map(with_times, rows)]
            more = {"more": "there are more; raise --limit, or narrow the search"} if tally["more"] else {}
            opened = self.path.open("w", encoding="utf-8") if self.path else nullcontext(sys.stdout)
            with opened as text, redirect_stdout(text):
                report(facts | more | {"rows": rows}, form == "json")
        else:
            with _opened(self.path) as file:
                if form == "parquet":
                    from headrace_cli.parquet import write_parquet

                    write_parquet(chunks, file, spaces)
                for chunk in chunks:
                    file.write(msgspec.json.Encoder().encode_lines(map(with_times, rows_of(chunk))))
        if self.path:
            report(facts | {"output": str(self.path), "rows": tally["rows"]}, self.as_json)

    def _limited(self, chunks: Iterator[Columns], tally: dict[str, Any]) -> Iterator[Columns]:
        for chunk in chunks:
            count = len(next(iter(chunk.values())))
            if self.limit is not None and (room := self.limit - tally["rows"]) < count:
                chunk, count, tally["more"] = {key: values[:room] for key, values in chunk.items()}, room, True
            tally["rows"] += count
            if count:
                yield chunk
            if tally["more"]:
                return


@contextmanager
def _opened(path: Path | None) -> Iterator[BinaryIO]:
    """A file appears only once it is whole."""
    if path is None:
        yield sys.stdout.buffer
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _brief(row: dict[str, Any], is_step: bool) -> dict[str, Any]:
    if is_step:
        notes = [name for name in ("terminated", "truncated", "forgotten") if row[name]]
        notes += [f"applied {_rounded(row['applied'])}"] * (row["applied"] != row["action"])
        shown = {key: row[key] for key in _STEP_COLUMNS if key in row} | {"observation": _rounded(row["observation"])}
        return shown | {"event_time": row["event_time"][:23], "notes": ", ".join(notes)}
    return {key: value for key, value in row.items() if key not in ("payload", "evidence")}


def _rounded(value: Any) -> str:
    if isinstance(value, list):
        text = " ".join(map(_rounded, value[: _CELL_CHARACTERS // 2]))
    elif isinstance(value, dict):
        text = ", ".join(f"{key} {_rounded(part)}" for key, part in value.items())
    else:
        text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _CELL_CHARACTERS else text[: _CELL_CHARACTERS - 1] + "…"
