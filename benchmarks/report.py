"""A benchmark's result, and how it is printed."""

from typing import NamedTuple

HERE, LAB = "measured on this machine", "measured in the emulated lab"


class Row(NamedTuple):
    what: str
    result: str
    target: str | None
    met: bool | None
    kind: str
    method: str


def show(rows: list[Row]) -> None:
    for row in rows:
        verdict = "" if row.target is None else f"  [target {row.target}: {'met' if row.met else 'MISSED'}]"
        print(f"{row.what}: {row.result}{verdict}\n    {row.kind}: {row.method}", flush=True)
