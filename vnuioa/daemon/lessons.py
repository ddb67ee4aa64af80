"""What a daemon has learned about the guests, handed to the next so that a restart moves none of them."""

import math
from collections.abc import Sequence

from msgspec import Struct

from vnuioa.daemon.executor import Step
from vnuioa.errors import Failure
from vnuioa.files import store_json
from vnuioa.host.cpu.processes import read_boot_id
from vnuioa.model.reading import Process
from vnuioa.model.settings import Settings
from vnuioa.planner.restraint import Attempts
from vnuioa.planner.steadying import Mean
from vnuioa.planner.trials import HarmCheck
from vnuioa.store.versions import load_json

VERSION = 1
STORE_S = 15.0


class Checkpoint(Struct, frozen=True):
    """Its times are on the monotonic clock, which all the processes of one boot share."""

    at: float
    records: Sequence[tuple[Process | None, Attempts]]
    means: Sequence[Mean]
    spent: Sequence[tuple[float, int]]
    trials: Sequence[HarmCheck] = ()
    reverts: Sequence[tuple[Process | None, Step]] = ()


class _Stored(Struct):
    version: int
    boot_id: str
    lessons: Checkpoint


class CheckpointFile:
    def __init__(self, settings: Settings) -> None:
        self._path, self._boot_id = f"{settings.runtime_dir}/lessons.json", read_boot_id()
        self._stored_at = -math.inf

    def load(self) -> Checkpoint | None:
        """None unless they are from this boot and in this format."""
        try:
            stored = load_json(self._path, _Stored)
        except Failure:
            return None
        return stored.lessons if stored and (stored.version, stored.boot_id) == (VERSION, self._boot_id) else None

    def is_due(self, now: float) -> bool:
        return now - self._stored_at >= STORE_S

    def store(self, lessons: Checkpoint) -> None:
        self._stored_at = lessons.at
        store_json(self._path, _Stored(VERSION, self._boot_id, lessons))
