"""Reports on stdout: a table for people, or one JSON document."""

import sys
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def timestamp(micros: int | None) -> str | None:
    return None if micros is None else datetime.fromtimestamp(micros / 1e6, UTC).isoformat(timespec="seconds")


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
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else "".join(c if c.isprintable() else " " for c in str(value))
