"""Reports on stdout: a table for people, or one JSON document."""

import sys
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

if TYPE_CHECKING:
    from headrace_schemas.control import Change

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
_YEAR_10000 = 253_402_300_000_000_000


def timestamp(micros: int | None, unit: str = "seconds") -> str | None:
    """An agent's clock can say anything, so a time that no calendar holds is shown as its number."""
    if micros is None or not 0 <= micros < _YEAR_10000:
        return None if micros is None else str(micros)
    return datetime.fromtimestamp(micros / 1e6, UTC).isoformat(timespec=unit)


def change_document(change: "Change") -> dict[str, Any]:
    facts = {"change": change.kind.replace("_", " "), "version": change.version, "live_version": change.live}
    return {"time": timestamp(change.created_at), **facts, "by": change.by, "reason": change.reason}


def report(document: dict[str, Any], as_json: bool) -> None:
    """Lists of dicts become tables, and everything else one line each."""
    if as_json:
        sys.stdout.write(msgspec.json.encode(document).decode() + "\n")
        return
    from rich.console import Console
    from rich.table import Table

    # Names and reasons come from users and agents, so none is read as markup.
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
    fields, tables = Table("", "", box=None, show_header=False, pad_edge=False), []
    fields.columns[1].overflow = "fold"
    for key, value in document.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            tables.append(Table(*map(_label, value[0]), box=None, pad_edge=False))
            for column in tables[-1].columns:
                column.overflow = "fold"
            for row in value:
                tables[-1].add_row(*map(_text, row.values()))
        else:
            fields.add_row(_label(key), _text(value))
    for table in filter(lambda table: table.row_count, [fields, *tables]):
        console.print(table)


def _label(key: str) -> str:
    return key.replace("_", " ")


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ("\n" if value and isinstance(value[0], str) else " ").join(map(_text, value)) or "none"
    if isinstance(value, dict):
        return "\n".join(f"{_text(key)}: {_text(item)}" for key, item in value.items()) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return f"{value:,.0f}"
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else "".join(c if c.isprintable() else " " for c in str(value))
