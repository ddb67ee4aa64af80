"""The ledger of starts: where the hook put each guest, and what it promised it."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from vnuioa.errors import Failure
from vnuioa.host.cpu.processes import is_alive
from vnuioa.managers.cpu.scope_limit import ScopeLimit
from vnuioa.managers.records import Header, Records
from vnuioa.managers.stored import Damaged
from vnuioa.model.reading import Promise
from vnuioa.model.settings import Settings

REREAD_S = 10
NO_EFFECT = "RAM that was allocated as it started was not placed"


class Start(Header, kw_only=True):
    """Until the guest has started, `process` is the libvirt daemon that is starting it."""

    at: float  # on the monotonic clock
    started: bool = False
    limit: ScopeLimit | None = None  # a hold
    cpus: str = ""  # empty for a guest that is only counted, not placed
    groups: dict[str, str] = {}  # the thread groups that have CPUs of their own
    page_kib: int
    memory_mib: dict[int, int]
    cpu_load: dict[int, float]
    reason: str
    trouble: str = ""  # why the limit had no effect
    page_shares: dict[int, float] = {}  # of its memory by page size, if it mixes them
    file_backed: bool = False

    def is_limited(self) -> bool:
        """Not for long: if `started` cannot be carried out, the hook's script lifts the limit."""
        return self.limit is not None and self.limit.is_imposed()

    def promise(self) -> Promise:
        reason = self.reason if self.cpus else ""
        age_s = time.monotonic() - self.at
        return Promise(self.uuid, age_s, self.page_kib, self.memory_mib, self.cpu_load, reason, self.page_shares)


class Ledger(Records[Start]):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, f"{settings.state_dir}/starts", Start)
        self._recent: tuple[object, list[Start]] = None, []

    def recent(self) -> list[Start]:
        """Like `current`, for a caller that asks every tick. Files are read again when one changes, or now and then."""
        try:
            stamp = os.stat(self._directory).st_mtime_ns, time.monotonic() // REREAD_S
        except OSError:
            return []
        if stamp != self._recent[0]:
            self._recent = stamp, self.current()
        return self._recent[1]

    def enter(self, start: Start, seen: set[str] | None) -> bool:
        """False if a start was entered that the plan has not seen. With None for `seen`, that does not matter."""
        with self.lock():
            if seen is not None and not seen.issuperset(self.uuids()):
                return False
            self.write(start)
        return True

    def close(self, uuid: str) -> None:
        """Forgets a start, and lifts its limit if that is still there. Takes the lock itself, after systemctl."""
        self._close(uuid, self._stored(uuid))

    def _close(self, uuid: str, start: Start | None) -> None:
        if start and start.limit and start.boot_id == self.boot_id:
            start.limit.lift()
        with self.lock():
            if self._stored(uuid) == start:  # or the guest is being started again
                self.remove(uuid)

    def sweep(self, uuids: Iterable[str] | None = None) -> list[Start]:
        """Closes the starts whose guest, or whose libvirt, has gone. Returns the others."""
        living = []
        for uuid in self.uuids() if uuids is None else uuids:
            with suppress(Failure, OSError):
                start = self._stored(uuid)
                if start and start.boot_id == self.boot_id and is_alive("", start.process):
                    living.append(start)
                else:
                    self._close(uuid, start)
        return living

    def _stored(self, uuid: str) -> Start | None:
        try:
            return self.load(uuid, even_void=True)
        except Damaged:
            return None
