"""Printing. Every cell passes through `plain`, and none is read as markup."""

import sys
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from vnuioa.text import plain, size

UNKNOWN = "-"


def print_json(value: object) -> None:
    import json

    # The standard encoder escapes all that is not ASCII, so names cannot reach a terminal as control codes.
    print(msgspec.json.format(json.dumps(msgspec.to_builtins(value, order="deterministic"))))


def say(text: str = "") -> None:
    print(plain(text), flush=True)


def warn(text: str) -> None:
    print(f"vnuioa: {plain(text)}", file=sys.stderr)


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows:
        table.add_row(*(Text(UNKNOWN if cell is None else plain(str(cell))) for cell in row))
    # In a pipe nothing is wrapped, so that each row stays one line.
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    with console.capture() as captured:
        console.print(Text(plain(title), style="bold"))
        console.print(table if table.row_count else Text("none"))
    print("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def number(value: float | None, form: str = ".2f") -> str | None:
    return None if value is None else format(value, form)


def by_node(memory: Mapping[int, int]) -> str | None:
    return ", ".join(f"{size(mib)} on {node}" for node, mib in sorted(memory.items())) or None
