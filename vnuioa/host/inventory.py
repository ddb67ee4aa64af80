"""The list of running guests, kept current by libvirt's events and a periodic rescan."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from vnuioa.errors import Failure
from vnuioa.host.deadlines import TimedOut
from vnuioa.host.hypervisor import GuestGone, Hypervisor
from vnuioa.host.status_files import read_status_files
from vnuioa.model.definition import Definition
from vnuioa.model.reading import SETTLED_STATES, GuestState

RESCAN_S = 30.0
RETRY_S = 1.0


class Inventory:
    """`domains` is replaced, never changed in place, so a tick can read it while the watcher waits on libvirt."""

    def __init__(self, uri: str, root: str = "", on_call: Callable[[], None] = lambda: None) -> None:
        self._root = root
        self._changes: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._updating = threading.Lock()
        self.hypervisor = Hypervisor(uri, self._changes.put, on_call)
        self._closed = threading.Event()
        self.domains: dict[str, tuple[Definition, GuestState]] = {}
        self.trouble: str | None = None

    def rescan(self) -> None:
        """Raises Failure if libvirt cannot be reached. If it hangs, guests are listed as unresponsive."""
        try:
            active = self.hypervisor.active_uuids()
        except Failure as error:
            self.trouble = str(error)
            known = read_status_files(self._root).items()
            self.domains = {uuid: (definition, "unresponsive") for uuid, definition in known}
            if isinstance(error, TimedOut):
                return
            raise
        for uuid in {*active, *self.domains}:
            self.refresh(uuid)
        self.trouble = None

    def refresh(self, uuid: str) -> tuple[Definition, GuestState] | None:
        """Asks libvirt about one guest now. None if it has gone."""
        domain: tuple[Definition, GuestState] | None = None
        try:
            domain = self.hypervisor.describe(uuid)
        except GuestGone:
            pass
        except Failure:
            known = self.domains.get(uuid)
            definition = known[0] if known else read_status_files(self._root, containing=uuid).get(uuid)
            domain = (definition, "unresponsive") if definition else None
        with self._updating:
            domains = {key: value for key, value in self.domains.items() if key != uuid}
            self.domains = domains | {uuid: domain} if domain else domains
        return domain

    def watch(self) -> None:
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(self._closed,), name="inventory", daemon=True).start()

    def close(self) -> None:
        """Ends the watch, and with it the connection, so that libvirt may idle out."""
        self._closed.set()
        self._changes.put(None)

    def _watch(self, closed: threading.Event) -> None:
        rescanned = time.monotonic()
        while True:
            changed: set[str | None] = set()
            with suppress(queue.Empty):
                changed.add(self._changes.get(timeout=RETRY_S))
                while True:
                    changed.add(self._changes.get_nowait())
            if closed.is_set():
                if closed is self._closed:
                    self.hypervisor.close()
                else:  # those were the next watcher's changes
                    self._changes.put(None)
                return
            if None in changed or self.trouble or time.monotonic() - rescanned > RESCAN_S:
                with suppress(Failure):
                    self.rescan()
                rescanned = time.monotonic()
                continue
            # No event marks the end of a failed migration, or of a hang.
            changed.update(uuid for uuid, (_, state) in self.domains.items() if state not in SETTLED_STATES)
            for uuid in filter(None, changed):
                self.refresh(uuid)
