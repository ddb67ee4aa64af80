"""The off switch: which guests vNUIOA must not touch for now."""

import time
from collections.abc import Callable

from msgspec import Struct

from vnuioa.errors import Failure
from vnuioa.files import remove_file, store_json
from vnuioa.managers.journal import Journal
from vnuioa.managers.stored import load_json
from vnuioa.model.reading import Process
from vnuioa.model.settings import Settings

VERSION = 1
HOST = "host"


class Pause(Struct, frozen=True):
    name: str
    until: float | None = None  # seconds since the epoch
    undone: Process | None = None  # set by undo, and ends with that process


class Pauses(Struct):
    version: int = VERSION
    paused: dict[str, Pause] = {}  # by UUID, or HOST
    unreadable: bool = False

    def why(self, uuid: str, process: Process | None) -> str | None:
        if self.unreadable:
            return "the list of pauses is unreadable, so everything is paused until `vnuioa resume`"
        for key in (uuid, HOST):
            pause = self.paused.get(key)
            if pause and pause.undone:
                if pause.undone == process:
                    return "its placement was undone; `vnuioa resume` hands it back"
            elif pause:
                end = time.strftime("%F %R", time.localtime(pause.until)) if pause.until else "`vnuioa resume`"
                return f"vNUIOA is paused{'' if key == HOST else ' for it'} until {end}"
        return None


class PauseFile:
    """Pauses outlive a reboot. If the state directory is full they go to the runtime one, which then rules."""

    def __init__(self, settings: Settings) -> None:
        self._journal = Journal(settings)
        self._lasting = f"{settings.state_dir}/pauses.json"
        self._fallback = f"{settings.runtime_dir}/pauses.json"

    def read(self) -> Pauses:
        for path in (self._fallback, self._lasting):
            try:
                pauses = load_json(path, Pauses)
            except Failure:
                return Pauses(unreadable=True)
            if pauses is None:
                continue
            now = time.time()
            current = {key: pause for key, pause in pauses.paused.items() if pause.until is None or pause.until > now}
            return Pauses(paused=current, unreadable=pauses.unreadable or pauses.version > VERSION)
        return Pauses()

    def pause(self, key: str, pause: Pause) -> None:
        def add(pauses: Pauses) -> None:
            existing = pauses.paused.get(key)
            # Undo must not cut short a pause that would have outlasted it.
            if not (pause.undone and existing and not existing.undone and existing.until is None):
                pauses.paused[key] = pause

        self._change(add)

    def resume(self, chosen: Callable[[str, Pause], bool]) -> list[Pause]:
        ended: list[Pause] = []

        def remove(pauses: Pauses) -> None:
            ended.extend(pauses.paused.pop(key) for key, pause in list(pauses.paused.items()) if chosen(key, pause))
            pauses.unreadable &= not chosen(HOST, Pause(HOST))

        self._change(remove)
        return ended

    def _change(self, edit: Callable[[Pauses], None]) -> None:
        with self._journal.lock():
            pauses = self.read()
            edit(pauses)
            if not pauses.paused and not pauses.unreadable:
                remove_file(self._lasting)
            else:
                try:
                    store_json(self._lasting, pauses)
                except Failure:
                    store_json(self._fallback, pauses)
                    return
            remove_file(self._fallback)
