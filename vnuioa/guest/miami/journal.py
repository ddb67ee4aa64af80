"""The masks that the agent has changed, on disk."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from vnuioa.errors import Failure
from vnuioa.guest.feature import log
from vnuioa.host.kernel_files import read_text
from vnuioa.model.cpusets import CpuSet, format_list, parse_list

VERSION = 1
NAME = "pins.json"


class Pin(NamedTuple):
    pid: int
    start: int
    group: int
    original: CpuSet
    given: tuple[CpuSet, ...]  # two while it moves
    since: int  # processes that began before this clock tick have not inherited from it, or were freed


def _boot() -> str:
    return (read_text("/proc/sys/kernel/random/boot_id") or "").strip()


def store(state_dir: str, pins: Collection[Pin]) -> None:
    path = f"{state_dir}/{NAME}"
    if not pins:
        with suppress(FileNotFoundError):
            os.unlink(path)
        return
    rows = [
        {**pin._asdict(), "original": format_list(pin.original), "given": [format_list(cpus) for cpus in pin.given]}
        for pin in pins
    ]
    # No fsync: masks do not outlive the kernel either.
    with open(f"{path}.new", "w") as draft:
        json.dump({"version": VERSION, "boot": _boot(), "pins": rows}, draft)
    os.replace(f"{path}.new", path)


def load(state_dir: str) -> list[Pin]:
    path = f"{state_dir}/{NAME}"
    if (text := read_text(path)) is None:
        return []
    try:
        journal = json.loads(text)
        if journal["version"] != VERSION:
            raise Failure(f"{path} has format {journal['version']!r}; undo it with the agent that wrote it")
        if journal["boot"] != _boot():
            return []
        return [
            Pin(
                int(row["pid"]),
                int(row["start"]),
                int(row["group"]),
                parse_list(row["original"]),
                tuple(map(parse_list, row["given"])),
                int(row["since"]),
            )
            for row in journal["pins"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        log.warning("%s is damaged, so no masks are restored from it", path)
        return []
