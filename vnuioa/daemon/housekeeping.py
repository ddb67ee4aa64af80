"""Lets go of what is no longer ours: guests that have gone, were taken over or lack CPUs, and orphaned holds."""

import math
import queue
import threading
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from vnuioa.errors import Failure
from vnuioa.managers.cpu.masks import narrow_pins
from vnuioa.managers.cpu.starts import Starts
from vnuioa.managers.cpu.undo import Undoer
from vnuioa.managers.cpu.unpinning import available_cpus
from vnuioa.managers.disk_holds import DiskHolds
from vnuioa.managers.memory.unplugging import VfManager
from vnuioa.model.cpusets import parse_list
from vnuioa.model.definition import Definition
from vnuioa.model.plan import Outcome
from vnuioa.model.reading import SETTLED_STATES
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot
from vnuioa.sources.protocol import Source
from vnuioa.store.journal import Journal

RETRY_S = 30.0
SWEEP_S = 10.0


class Housekeeper:
    def __init__(self, settings: Settings, source: Source) -> None:
        self._settings, self._source = settings, source
        self._journal, self._ledger = Journal(settings), Starts(settings)
        self._vfs = VfManager(settings, source)
        self._disk_holds = DiskHolds(settings)
        self._tried: dict[str, float] = {}
        self._swept = -math.inf
        self._cpus: object = None
        self._saved_failures: set[Outcome] = set()
        self._replugger = threading.Thread()
        self._replugged: queue.SimpleQueue[Outcome] = queue.SimpleQueue()

    def reconfigure(self, settings: Settings) -> None:
        self._settings = settings

    def tidy(self, snapshot: Snapshot, squeezed: Collection[str], now: float) -> list[Outcome]:
        undoer = Undoer(self._settings, self._source.pins, snapshot.topology)
        outcomes: list[Outcome] = []
        if now - self._swept > SWEEP_S:
            outcomes += self._disk_holds.release_each(self._disk_holds.abandoned())
            self._swept = now
            self._sweep(undoer, snapshot)
            outcomes += self._unpin_saved()
        self._tried = {uuid: at for uuid, at in self._tried.items() if now - at < RETRY_S}
        outcomes += [self._replugged.get() for _ in range(self._replugged.qsize())]
        # An undo may be waiting for CPUs, which can only come back when these change.
        earlier, self._cpus = self._cpus, (snapshot.topology.cpus, [guest.fence for guest in snapshot.guests])
        settled = [guest for guest in snapshot.guests if guest.state in SETTLED_STATES]
        untried = (guest for guest in settled if guest.uuid not in self._tried)
        due = [guest for guest in untried if guest.uuid in squeezed or self._is_theirs(guest.definition)]
        leaving = due if earlier == self._cpus else settled
        journalled = set(self._journal.uuids()) if leaving else set()
        for guest in leaving:
            if guest.uuid in journalled or narrow_pins(guest.definition, snapshot.topology):
                released = self._release(undoer, guest, snapshot, is_squeezed=guest.uuid in squeezed)
                if not all(outcome.ok for outcome in released):
                    self._tried[guest.uuid] = now
                outcomes += released
        return outcomes

    def _is_theirs(self, definition: Definition) -> bool:
        return definition.operator_pinned or self._settings.why_excluded(definition) is not None

    def _sweep(self, undoer: Undoer, snapshot: Snapshot) -> None:
        running = {guest.uuid for guest in snapshot.guests}
        for uuid in () if self._source.trouble else set(self._journal.uuids()) - running:
            with suppress(Failure, OSError):
                undoer.drop_if_stale(uuid)
        self._ledger.sweep()
        with suppress(Failure, OSError):
            for records in (self._journal, self._ledger, self._vfs):
                records.catch_up()
        if not self._replugger.is_alive() and self._vfs.abandoned():
            # Plugging pins all of a guest's RAM, which takes too long for a tick.
            self._replugger = threading.Thread(target=self._replug, daemon=True)
            self._replugger.start()

    def _replug(self) -> None:
        for outcome in self._vfs.release_abandoned():
            self._replugged.put(outcome)

    def _unpin_saved(self) -> list[Outcome]:
        """For a host without the hook, which does this as the guest is saved. A failure is reported once."""
        outcomes = [replace(outcome, kind="release") for outcome in self._source.files.unpin_saved()]
        said, self._saved_failures = self._saved_failures, {outcome for outcome in outcomes if not outcome.ok}
        return [outcome for outcome in outcomes if outcome not in said]

    def _release(self, undoer: Undoer, guest: Guest, snapshot: Snapshot, *, is_squeezed: bool) -> list[Outcome]:
        try:
            entry = undoer.entry(guest.uuid, guest.definition)
            if entry is None:
                undoer.drop_if_stale(guest.uuid)
                return []
            missing = parse_list(entry.waits_for)
            if missing and not missing <= available_cpus(entry.process, snapshot.topology):
                return []
            if not (missing or is_squeezed or self._is_theirs(guest.definition)):
                return []
            domain = self._source.refresh(guest.uuid)
            if domain is None or domain[1] not in SETTLED_STATES:
                return []
            if self._is_theirs(domain[0]):
                why = "it is no longer vNUIOA's to place"
            elif missing or is_squeezed:
                why = f"CPUs {entry.waits_for} are back" if missing else "it was left with too few CPUs"
            else:
                return []
            return [Outcome("release", guest.name, guest.uuid, True, f"{why}; {undoer.release(entry, domain[0])}")]
        except (Failure, OSError) as error:
            return [Outcome("release", guest.name, guest.uuid, False, str(error))]
