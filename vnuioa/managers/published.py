"""The state that the daemon publishes for the commands and the hook."""

import os
import time

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from vnuioa.model.irqs import Irq
from vnuioa.model.plan import Outcome, Plan
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Snapshot

VERSION = 1
FRESH_S = 15.0  # longer than one call to libvirt may take


class State(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    pid: int
    written: float  # seconds since the epoch
    interval_s: float
    mode: str
    snapshot: Snapshot
    plan: Plan
    recent: tuple[Outcome, ...] = ()


class IrqTable(Struct, frozen=True, kw_only=True):
    """The snapshot's interrupts. They have their own file, since they are many, change seldom and slow the hook."""

    version: int = VERSION
    pid: int
    irqs: tuple[Irq, ...]


def irq_table_path(settings: Settings) -> str:
    return f"{settings.runtime_dir}/irq-table.json"


def state_path(settings: Settings) -> str:
    return f"{settings.runtime_dir}/state.json"


def read_fresh_state(settings: Settings, *, irqs: bool = True) -> State | None:
    """None unless a living daemon of this format wrote it lately."""
    try:
        with open(state_path(settings), "rb") as file:
            state = msgspec.json.decode(file.read(), type=State)
    except (OSError, msgspec.DecodeError):
        return None
    fresh = abs(time.time() - state.written) < FRESH_S + state.interval_s
    if state.version != VERSION or not fresh or not os.path.exists(f"/proc/{state.pid}"):
        return None
    return replace(state, snapshot=replace(state.snapshot, irqs=_read_irqs(settings, state.pid))) if irqs else state


def _read_irqs(settings: Settings, pid: int) -> tuple[Irq, ...]:
    try:
        with open(irq_table_path(settings), "rb") as file:
            table = msgspec.json.decode(file.read(), type=IrqTable)
    except (OSError, msgspec.DecodeError):
        return ()
    return table.irqs if (table.version, table.pid) == (VERSION, pid) else ()
