"""The state that the daemon publishes for the commands and the hook."""

import os
import time

import msgspec
from msgspec import Struct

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


def state_path(settings: Settings) -> str:
    return f"{settings.runtime_dir}/state.json"


def read_fresh_state(settings: Settings) -> State | None:
    """None unless a living daemon of this format wrote it lately."""
    try:
        with open(state_path(settings), "rb") as file:
            state = msgspec.json.decode(file.read(), type=State)
    except (OSError, msgspec.DecodeError):
        return None
    fresh = abs(time.time() - state.written) < FRESH_S + state.interval_s
    return state if state.version == VERSION and fresh and os.path.exists(f"/proc/{state.pid}") else None
