"""libvirt as a source: the list of running guests, kept current by its events, its status files and a rescan."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from vnuioa.errors import Failure
from vnuioa.model.definition import Definition
from vnuioa.model.reading import SETTLED_STATES, GuestState
from vnuioa.model.settings import SYSTEM_LIBVIRT
from vnuioa.sources.deadlines import TimedOut
from vnuioa.sources.libvirt.files import LibvirtFiles
from vnuioa.sources.libvirt.hypervisor import Hypervisor, bindings
from vnuioa.sources.protocol import GuestGone, Guests, SourceFiles

RESCAN_S = 60.0
RETRY_S = 1.0
CHECK_FILES_S = 2.0  # each check is one stat(), however many guests there are


class LibvirtSource:
    name = "libvirt"

    def __init__(self, uri: str, root: str = "", on_call: Callable[[], None] = lambda: None) -> None:
        self._changes: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._updating = threading.Lock()
        self._closed = threading.Event()
        self._hypervisor = self.pins = self.hotplug = Hypervisor(uri, self._changes.put, on_call)
        self._files = LibvirtFiles(root)
        self.files: SourceFiles = self._files
        self._stamps: dict[str, object] = {}
        self._stamp_of_all: int | None = None
        self.guests: Guests = {}
        self.trouble: str | None = None
        self._named = uri != SYSTEM_LIBVIRT

    @property
    def _is_expected(self) -> bool:
        """It may be installed, or its container started, at any time."""
        return self._named or bool(self.files.platforms())

    def check(self) -> None:
        if self._is_expected:
            bindings()

    def is_at_work_on(self, uuid: str) -> bool:
        return self._hypervisor.is_at_work_on(uuid)

    def block_stats(self, uuid: str, target: str) -> tuple[int, int, int]:
        return self._hypervisor.block_stats(uuid, target)

    def fall_back(self, trouble: str) -> None:
        guests: Guests = {uuid: (definition, "unresponsive") for uuid, definition in self.files.running().items()}
        self.trouble, self.guests = trouble, self.guests if guests == self.guests else guests

    def rescan(self, *, trusting: bool = False) -> None:
        """If `trusting`, a guest is not asked about while libvirt has left its status file as it was."""
        try:
            active = self._hypervisor.active_uuids() if self._is_expected else []
        except Failure as error:
            self.fall_back(str(error))
            if isinstance(error, TimedOut):
                return
            raise
        before, self._stamps = self._stamps, {}
        for uuid in {*active, *self.guests}:
            name = self.guests[uuid][0].name if uuid in self.guests and uuid in active else None
            self._stamps[uuid] = stamp = name and self._files.stamp_of(name)
            if not (trusting and stamp and stamp == before.get(uuid)):
                self.refresh(uuid)
        self.trouble = None

    def refresh(self, uuid: str) -> tuple[Definition, GuestState] | None:
        if not (uuid in self.guests or self._is_expected):
            return None
        domain: tuple[Definition, GuestState] | None = None
        try:
            domain = self._hypervisor.describe(uuid)
        except GuestGone:
            pass
        except Failure:
            known = self.guests.get(uuid)
            definition = known[0] if known else self.files.running(uuid).get(uuid)
            domain = (definition, "unresponsive") if definition else None
            if known and known[1] in SETTLED_STATES:
                self._changes.put(uuid)  # so that the watcher keeps asking
        with self._updating:
            if domain != self.guests.get(uuid):
                guests = {key: value for key, value in self.guests.items() if key != uuid}
                self.guests = guests | {uuid: domain} if domain else guests
        return domain

    def watch(self) -> None:
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(self._closed,), name="libvirt guests", daemon=True).start()

    def close(self) -> None:
        """Ends the watch, and with it the connection, so that libvirt may idle out."""
        self._closed.set()
        self._changes.put(None)

    def _unsettled(self) -> list[str]:
        return [uuid for uuid, (_, state) in self.guests.items() if state not in SETTLED_STATES]

    def _rewritten(self) -> list[str]:
        """Returns the guests whose status files have changed. libvirt sends no event when it adds a vCPU."""
        before, self._stamp_of_all = self._stamp_of_all, self._files.stamp_of_all()
        if before == self._stamp_of_all:
            return []
        stamps = {uuid: self._files.stamp_of(definition.name) for uuid, (definition, _) in self.guests.items()}
        rewritten = [uuid for uuid, stamp in stamps.items() if stamp and stamp != self._stamps.get(uuid)]
        self._stamps.update(stamps)
        return rewritten

    def _watch(self, closed: threading.Event) -> None:
        rescanned = time.monotonic()
        while True:
            changed: set[str | None] = set()
            with suppress(queue.Empty):
                changed.add(self._changes.get(timeout=RETRY_S if self.trouble or self._unsettled() else CHECK_FILES_S))
                while True:
                    changed.add(self._changes.get_nowait())
            if closed.is_set():
                if closed is self._closed:
                    self._hypervisor.close()
                else:  # those were the next watcher's changes
                    self._changes.put(None)
                return
            if None in changed or self.trouble or time.monotonic() - rescanned > RESCAN_S:
                with suppress(Failure):
                    self.rescan(trusting=not (None in changed or self.trouble))
                rescanned = time.monotonic()
                continue
            # No event marks the end of a failed migration, or of a hang.
            changed.update(self._unsettled(), self._rewritten())
            for uuid in filter(None, changed):
                self.refresh(uuid)
