"""Lets go of what is no longer ours: guests that have gone or that their operator took over, and orphaned holds."""

import math
import queue
import threading
from contextlib import suppress

from vnuioa.errors import Failure
from vnuioa.host.inventory import Inventory
from vnuioa.managers.disk_holds import DiskHolds
from vnuioa.managers.journal import Journal
from vnuioa.managers.ledger import Ledger
from vnuioa.managers.undo import Undoer
from vnuioa.managers.unplugging import VfManager
from vnuioa.model.definition import Definition
from vnuioa.model.plan import Outcome
from vnuioa.model.reading import SETTLED_STATES
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot

RETRY_S = 30.0
SWEEP_S = 10.0


class Housekeeper:
    def __init__(self, settings: Settings, inventory: Inventory) -> None:
        self._settings, self._inventory = settings, inventory
        self._journal, self._ledger = Journal(settings), Ledger(settings)
        self._vfs = VfManager(settings, inventory.hypervisor)
        self._disk_holds = DiskHolds(settings)
        self._tried: dict[str, float] = {}
        self._swept = -math.inf
        self._replugger = threading.Thread()
        self._replugged: queue.SimpleQueue[Outcome] = queue.SimpleQueue()

    def reconfigure(self, settings: Settings) -> None:
        self._settings = settings

    def tidy(self, snapshot: Snapshot, now: float) -> list[Outcome]:
        undoer = Undoer(self._settings, self._inventory.hypervisor, snapshot.topology)
        outcomes: list[Outcome] = []
        if now - self._swept > SWEEP_S:
            outcomes += self._disk_holds.release_each(self._disk_holds.abandoned())
            self._swept = now
            self._sweep(undoer, snapshot)
        self._tried = {uuid: at for uuid, at in self._tried.items() if now - at < RETRY_S}
        outcomes += [self._replugged.get() for _ in range(self._replugged.qsize())]
        theirs = [g for g in snapshot.guests if g.state in SETTLED_STATES and self._is_theirs(g.definition)]
        journalled = set(self._journal.uuids()) - self._tried.keys() if theirs else set()
        for guest in theirs:
            if guest.uuid in journalled:
                self._tried[guest.uuid] = now
                outcomes += self._hand_over(undoer, guest)
        return outcomes

    def _is_theirs(self, definition: Definition) -> bool:
        return definition.operator_pinned or self._settings.why_excluded(definition) is not None

    def _sweep(self, undoer: Undoer, snapshot: Snapshot) -> None:
        running = {guest.uuid for guest in snapshot.guests}
        for uuid in () if self._inventory.trouble else set(self._journal.uuids()) - running:
            with suppress(Failure, OSError):
                undoer.drop_if_stale(uuid)
        with suppress(Failure, OSError), self._journal.lock():
            self._ledger.sweep()
        if not self._replugger.is_alive() and self._vfs.abandoned():
            # Plugging pins all of a guest's RAM, which takes too long for a tick.
            self._replugger = threading.Thread(target=self._replug, daemon=True)
            self._replugger.start()

    def _replug(self) -> None:
        for outcome in self._vfs.release_abandoned():
            self._replugged.put(outcome)

    def _hand_over(self, undoer: Undoer, guest: Guest) -> list[Outcome]:
        domain = self._inventory.refresh(guest.uuid)
        if domain is None or domain[1] not in SETTLED_STATES or not self._is_theirs(domain[0]):
            return []
        try:
            entry = undoer.entry(guest.uuid, domain[0])
            if entry is None:
                undoer.drop_if_stale(guest.uuid)
                return []
            detail = f"it is no longer vNUIOA's to place; {undoer.release(entry, domain[0])}"
            return [Outcome("release", guest.name, guest.uuid, True, detail)]
        except (Failure, OSError) as error:
            return [Outcome("release", guest.name, guest.uuid, False, str(error))]
