"""The real host: /proc, /sys and libvirt behind the loop's interface."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from vnuioa.daemon.ports import Move
from vnuioa.errors import Failure
from vnuioa.host.inventory import Inventory
from vnuioa.host.sampler import Sampler
from vnuioa.managers.journal import Journal
from vnuioa.managers.memory import PageMove
from vnuioa.managers.pauses import PauseFile
from vnuioa.managers.threads import ThreadManager, Withdrawn
from vnuioa.managers.undo import Undoer
from vnuioa.model.definition import Definition
from vnuioa.model.plan import GuestPlan, Outcome
from vnuioa.model.reading import SETTLED_STATES, Process, Reading
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot

T = TypeVar("T")
RETRY_RELEASE_S = 30.0


class LiveHost:
    def __init__(self, settings: Settings, inventory: Inventory, root: str = "") -> None:
        self._settings, self._inventory = settings, inventory
        self._sampler = Sampler(root, perf=settings.perf)
        self._threads = ThreadManager(settings, inventory.hypervisor)
        self._journal, self._pauses = Journal(settings), PauseFile(settings)
        self._tried: dict[str, float] = {}

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(max(seconds, 0))

    def read(self) -> Reading:
        trouble = self._inventory.trouble
        notes = (f"No guest is touched until libvirt is back: {trouble}",) if trouble else ()
        return self._sampler.read(self.now(), self._inventory.domains, notes)

    def paused(self, snapshot: Snapshot) -> dict[str, str]:
        pauses = self._pauses.read()
        return {guest.uuid: why for guest in snapshot.guests if (why := pauses.why(guest.uuid, guest.process))}

    def pin(self, guest: Guest, target: GuestPlan) -> Outcome:
        def pin(definition: Definition, process: Process) -> Outcome:
            detail = self._threads.pin(guest.uuid, definition, process, target.cpus, self._sampler.topology)
            return Outcome("pin", guest.name, guest.uuid, True, detail)

        return self._act("pin", guest, pin)

    def move(self, guest: Guest, target: GuestPlan, *, partly: bool) -> Move | Outcome:
        def start(definition: Definition, _: Process) -> Move:
            if definition.memory_pinned:
                raise Withdrawn("a device has pinned its memory meanwhile")
            return PageMove(self._settings, guest, target, partly=partly)

        return self._act("migrate_memory", guest, start)

    def _act(self, kind: str, guest: Guest, action: Callable[[Definition, Process], T]) -> T | Outcome:
        """Asks libvirt once more, since the plan rests on a list that may be a moment old."""
        try:
            definition, process = self._confirm(guest)
            if definition.operator_pinned:
                raise Withdrawn("its operator has pinned it meanwhile")
            return action(definition, process)
        except Failure as error:
            return Outcome(kind, guest.name, guest.uuid, False, str(error), interrupted=isinstance(error, Withdrawn))
        finally:
            self._sampler.forget(guest.uuid)

    def _confirm(self, guest: Guest) -> tuple[Definition, Process]:
        domain = self._inventory.refresh(guest.uuid)
        if domain is None or guest.process is None:
            raise Withdrawn("the guest has stopped")
        definition, state = domain
        if state not in SETTLED_STATES:
            raise Withdrawn(f"the guest is {state}")
        return definition, guest.process

    def tidy(self, snapshot: Snapshot) -> list[Outcome]:
        guests = {guest.uuid: guest for guest in snapshot.guests}
        now = self.now()
        self._tried = {uuid: at for uuid, at in self._tried.items() if now - at < RETRY_RELEASE_S}
        undoer = Undoer(self._settings, self._inventory.hypervisor, snapshot.topology)
        outcomes = []
        for uuid in self._journal.uuids():
            guest = guests.get(uuid)
            if uuid in self._tried:
                continue
            if guest is None and not self._inventory.trouble:
                with suppress(Failure):
                    undoer.drop_if_stale(uuid)
            elif guest and guest.definition.operator_pinned and guest.state in SETTLED_STATES:
                self._tried[uuid] = now
                outcomes += self._hand_over(undoer, guest)
        return outcomes

    def _hand_over(self, undoer: Undoer, guest: Guest) -> list[Outcome]:
        try:
            definition, _ = self._confirm(guest)
            entry = undoer.entry(guest.uuid, definition)
            if entry is None:
                undoer.drop_if_stale(guest.uuid)
                return []
            detail = f"it is no longer vNUIOA's to place; {undoer.release(entry, definition)}"
            return [Outcome("release", guest.name, guest.uuid, True, detail)]
        except Failure as error:
            return [Outcome("release", guest.name, guest.uuid, False, str(error))]
        finally:
            self._sampler.forget(guest.uuid)
