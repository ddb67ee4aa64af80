"""Which configurations a running daemon accepts, and its answer to the command that asked for a reload."""

import time
from contextlib import suppress

from msgspec import Struct

from vnuioa.errors import BadInput, Failure
from vnuioa.files import store_json
from vnuioa.model.settings import Settings
from vnuioa.store.versions import load_json
from vnuioa.text import listed

VERSION = 1
REFUSED = "The configuration was not reloaded, so the earlier one is in force"
# The journal and the locks are there, and the guests are known by that connection.
NEED_A_RESTART = ("libvirt_uri", "state_dir", "runtime_dir")


class Answer(Struct, frozen=True):
    version: int
    pid: int
    began: float  # on the monotonic clock, before the file was read
    refusal: str


def check_change(old: Settings, new: Settings) -> None:
    if keys := [key for key in NEED_A_RESTART if getattr(old, key) != getattr(new, key)]:
        raise BadInput(f"a change of {listed(keys, 'and')} needs a restart")


def store_answer(settings: Settings, pid: int, began: float, refusal: str) -> None:
    with suppress(Failure):  # the log and the unit's status say it too
        store_json(_path(settings), Answer(VERSION, pid, began, refusal))


def await_answer(settings: Settings, pid: int, asked: float, seconds: float) -> Answer:
    while time.monotonic() < asked + seconds:
        with suppress(Failure):
            answer = load_json(_path(settings), Answer)
            if answer and (answer.version, answer.pid) == (VERSION, pid) and answer.began >= asked:
                return answer
        time.sleep(0.05)
    raise Failure(f"the daemon has not reloaded within {seconds:.0f} s; it will once its tick is over")


def _path(settings: Settings) -> str:
    return f"{settings.runtime_dir}/reload.json"
