"""`undo`: every kind of change in turn, so that none that fails keeps another from being taken back."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from vnuioa.errors import Failure
from vnuioa.host.cpu.processes import qemu_of
from vnuioa.host.cpu.topology import read_topology
from vnuioa.host.domain_xml import PINS_NAMESPACE
from vnuioa.host.inventory import Inventory
from vnuioa.host.status_files import read_status_files
from vnuioa.managers.cpu.undo import Undoer
from vnuioa.managers.disk_holds import DiskHolds
from vnuioa.managers.irq.masks import IrqManager
from vnuioa.managers.journal import Journal
from vnuioa.managers.ledger import Ledger
from vnuioa.managers.memory.unplugging import VfManager
from vnuioa.managers.pauses import Pause, PauseFile
from vnuioa.managers.save_images import unpin_saved
from vnuioa.model.definition import Definition
from vnuioa.model.plan import Outcome
from vnuioa.model.settings import Settings

BUSY = ("migrating", "saving", "stopping")


class Undoing:
    def __init__(self, settings: Settings, inventory: Inventory, uuid: str | None, *, dry_run: bool) -> None:
        """For one guest, or with None for all."""
        self._settings, self._inventory, self._uuid, self._dry_run = settings, inventory, uuid, dry_run
        self._journal, self._ledger, self._pauses = Journal(settings), Ledger(settings), PauseFile(settings)
        self._vfs = VfManager(settings, inventory.hypervisor)

    def run(self) -> Iterator[Outcome]:
        steps: dict[str, Callable[[], Iterable[Outcome]]] = {
            "the pause": self._keep_off,
            "holds": self._holds,
            "pins": self._pins,
            "saved guests": lambda: unpin_saved(self._uuid, dry_run=self._dry_run),
            "interrupts": lambda: IrqManager(self._settings).undo(self._uuid, dry_run=self._dry_run),
            "VFs": lambda: () if self._dry_run else self._vfs.release_abandoned(),
            "records": self._records,
        }
        for name, step in steps.items():
            try:
                yield from step()
            except (Failure, OSError) as error:
                yield Outcome("undo", name, "", False, str(error))

    def _keep_off(self) -> Iterable[Outcome]:
        """A guest that is named is left alone from now on, whether or not it has been placed."""
        uuid = self._uuid
        definition = read_status_files(containing=uuid).get(uuid) or self._describe(uuid) if uuid else None
        if uuid and definition and not self._dry_run and (process := qemu_of("", definition, uuid)):
            self._pauses.pause(uuid, Pause(definition.name, undone=process))
        return ()

    def _holds(self) -> Iterator[Outcome]:
        manager = DiskHolds(self._settings)
        for hold in (hold for hold in manager.current() if self._uuid in (None, hold.uuid)):
            if self._dry_run:
                yield Outcome("release_hold", hold.name, hold.uuid, True, "would no longer be held back")
            else:
                with suppress(Failure, OSError):  # it is let go all the same
                    self._pauses.pause(hold.uuid, Pause(hold.name, undone=hold.process))
        if not self._dry_run:
            yield from manager.release_each([uuid for uuid in manager.uuids() if self._uuid in (None, uuid)])

    def _pins(self) -> Iterator[Outcome]:
        marked = (uuid for uuid, guest in read_status_files(containing=PINS_NAMESPACE).items() if guest.our_pins)
        uuids = [self._uuid] if self._uuid else sorted({*self._journal.uuids(), *marked})
        if uuids:
            with suppress(Failure):  # the inventory then falls back on the status files
                self._inventory.rescan()
        libvirt = None if self._inventory.trouble else self._inventory.hypervisor
        undoer = Undoer(self._settings, libvirt, read_topology(devices=False))
        for uuid in uuids:
            definition, state = self._inventory.domains.get(uuid, (None, None))
            if definition and state in BUSY and undoer.has_placed(uuid, definition):
                yield Outcome("undo", definition.name, uuid, False, f"it is {state}; undo it again once that is over")
            else:
                yield from undoer.undo([uuid], self._describe, dry_run=self._dry_run)

    def _describe(self, uuid: str) -> Definition | None:
        if self._inventory.trouble:
            return read_status_files(containing=uuid).get(uuid)
        domain = self._inventory.refresh(uuid)
        return domain[0] if domain else None

    def _records(self) -> Iterable[Outcome]:
        if not self._dry_run:
            self._ledger.sweep()
            for records in (self._journal, self._ledger, self._vfs):
                records.catch_up()
        return ()
