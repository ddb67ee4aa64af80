"""The pins that vNUIOA has made, kept so that they can be undone, also after a crash."""

from contextlib import AbstractContextManager

from vnuioa.files import locked
from vnuioa.managers.records import Header, Records
from vnuioa.managers.stored import Damaged
from vnuioa.model.reading import Process
from vnuioa.model.settings import Settings


class Entry(Header, kw_only=True):
    before: dict[int, str] = {}  # each thread's CPUs before the first pin
    ours: list[str] = []  # the CPU sets that we gave, or were about to give
    via_libvirt: bool = False
    memory_target: dict[int, int] = {}  # of the latest move, which cannot be undone
    damaged: bool = False  # the earlier record was lost, so undo can only widen


class Journal(Records[Entry]):
    def __init__(self, settings: Settings) -> None:
        super().__init__(f"{settings.state_dir}/journal", Entry)
        self._lock = f"{settings.runtime_dir}/journal.lock"

    def lock(self) -> AbstractContextManager[None]:
        """Hold this around each change to any record, and never across a call to libvirt."""
        return locked(self._lock)

    def read(self, uuid: str) -> Entry | None:
        try:
            return self.load(uuid)
        except Damaged:
            return None

    def entry_for(self, uuid: str, name: str, process: Process) -> Entry:
        """The guest's entry, or a new one."""
        blank = Entry(boot_id=self.boot_id, uuid=uuid, name=name, process=process)
        try:
            return self.load(uuid) or blank
        except Damaged:
            blank.damaged = True
            return blank
