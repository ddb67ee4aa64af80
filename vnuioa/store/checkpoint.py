"""What a daemon has learned about the guests, handed to the next so that a restart moves none of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, field

from vnuioa.errors import Failure
from vnuioa.files import store_json
from vnuioa.host.cpu.processes import read_boot_id
from vnuioa.model.plan import Placement, Revert
from vnuioa.model.reading import Process
from vnuioa.model.settings import Settings
from vnuioa.store.versions import load_json

VERSION = 1
STORE_S = 15.0

FOREVER = 1e18  # records are stored, and JSON has no infinity
Key = int | Process | tuple[Process | None, str | None, tuple[str, ...]] | None  # a node, a guest, or a guest's link


class Attempts(Struct):
    """What was tried on one guest."""

    moves: int = 0
    failed_moves: int = 0
    failed_pins: int = 0
    harms: int = 0
    shared_mib: int = 0
    pinned_at: list[float] = []
    hands_off: tuple[float, str] = (-FOREVER, "")  # until when, and why
    keep_memory: tuple[float, str] = (-FOREVER, "")


class Mean(NamedTuple):
    key: Key
    value: float  # as last reported
    mean: float
    seconds: float  # how long it has been watched


class Health(NamedTuple):
    run: float  # CPUs
    wait: float
    events: float  # a second
    drops: float


class HarmCheck(Struct):
    """A move that has yet to be judged."""

    process: Process | None
    load: float
    memory_nodes: tuple[int, ...]
    back: Placement
    before: list[tuple[Process | None, Health]]
    seen_at: float
    quiet_s: float = 0.0


class Checkpoint(Struct, frozen=True):
    """Its times are on the monotonic clock, which all the processes of one boot share."""

    at: float
    records: Sequence[tuple[Process | None, Attempts]] = ()
    means: Sequence[Mean] = ()
    spent: Sequence[tuple[float, int]] = ()
    checks: Sequence[HarmCheck] = ()
    reverts: Sequence[tuple[Process | None, Revert]] = ()
    peaks: Sequence[tuple[Process | None, float]] = ()


class _Stored(Struct):
    version: int
    boot_id: str
    checkpoint: Checkpoint = field(name="lessons")


class CheckpointFile:
    def __init__(self, settings: Settings) -> None:
        self._path, self._boot_id = f"{settings.runtime_dir}/lessons.json", read_boot_id()
        self._stored_at = -math.inf

    def load(self) -> Checkpoint | None:
        """None unless it is from this boot and in this format."""
        try:
            stored = load_json(self._path, _Stored)
        except Failure:
            return None
        return stored.checkpoint if stored and (stored.version, stored.boot_id) == (VERSION, self._boot_id) else None

    def is_due(self, now: float) -> bool:
        return now - self._stored_at >= STORE_S

    def store(self, checkpoint: Checkpoint) -> None:
        self._stored_at = checkpoint.at
        store_json(self._path, _Stored(VERSION, self._boot_id, checkpoint))
