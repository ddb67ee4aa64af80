"""Takes vNUIOA's changes back."""

from collections.abc import Iterator, Mapping

from vnuioa.errors import Failure
from vnuioa.host.processes import find_qemu
from vnuioa.managers.journal import Entry, Journal
from vnuioa.managers.pauses import Pause, PauseFile
from vnuioa.managers.stored import Damaged
from vnuioa.managers.threads import LivePins, ThreadManager, Withdrawn
from vnuioa.model.definition import Definition
from vnuioa.model.plan import Outcome
from vnuioa.model.settings import Settings
from vnuioa.model.topology import Topology


class Undoer:
    def __init__(self, settings: Settings, libvirt: LivePins | None, topology: Topology) -> None:
        self._journal, self._pauses = Journal(settings), PauseFile(settings)
        self._threads = ThreadManager(settings, libvirt)
        self._topology = topology

    def entry(self, uuid: str, definition: Definition | None) -> Entry | None:
        try:
            return self._journal.load(uuid)
        except Damaged:
            process = find_qemu("", definition.name, uuid) if definition else None
            return self._journal.entry_for(uuid, definition.name, process) if definition and process else None

    def undo(self, uuids: list[str], definitions: Mapping[str, Definition], *, dry_run: bool) -> Iterator[Outcome]:
        for uuid in uuids:
            definition = definitions.get(uuid)
            name = definition.name if definition else uuid
            try:
                entry = self.entry(uuid, definition)
                if entry and dry_run:
                    yield Outcome("undo", entry.name, uuid, True, "would give its threads their CPUs back")
                elif entry:
                    # First, so that a running daemon cannot slip in after us.
                    self._pauses.pause(uuid, Pause(entry.name, undone=entry.process))
                    entry = self.entry(uuid, definition) or entry
                    yield Outcome("undo", entry.name, uuid, True, self.release(entry, definition))
                elif not dry_run:
                    self.drop_if_stale(uuid)
            except Withdrawn:
                self.drop_if_stale(uuid)
            except Failure as error:
                yield Outcome("undo", name, uuid, False, str(error))

    def release(self, entry: Entry, definition: Definition | None) -> str:
        if entry.via_libvirt and definition is None:
            raise Failure("its pins were made through libvirt, which cannot be reached")
        return self._threads.release(entry, definition, self._topology)

    def drop_if_stale(self, uuid: str) -> None:
        with self._journal.lock():
            if self._journal.read(uuid) is None:
                self._journal.remove(uuid)
