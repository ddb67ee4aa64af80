"""What vNUIOA has changed, kept so that it can be undone, also after a crash.

Each guest has its own file, so damage to one costs no other guest its record.
"""

import os
import re
from contextlib import AbstractContextManager

import msgspec
from msgspec import Struct

from vnuioa.errors import Failure
from vnuioa.files import locked, remove_file, store_json
from vnuioa.host.kernel_files import entries
from vnuioa.host.processes import is_alive, read_boot_id
from vnuioa.model.reading import Process
from vnuioa.model.settings import Settings

VERSION = 1
_FILE = re.compile(r"([0-9a-f-]{36})\.json")


class Header(Struct, kw_only=True):
    """The keys that every version keeps, so that any release can tell whether an entry still matters."""

    version: int = VERSION
    boot_id: str
    uuid: str
    name: str
    process: Process


class Entry(Header, kw_only=True):
    before: dict[int, str] = {}  # each thread's CPUs before the first pin
    ours: list[str] = []  # the CPU sets that we gave, or were about to give
    via_libvirt: bool = False
    memory_target: dict[int, int] = {}  # of the latest move, which cannot be undone
    damaged: bool = False  # the earlier record was lost, so undo can only widen


class NewerEntry(Failure):
    pass


class Journal:
    def __init__(self, settings: Settings) -> None:
        self._directory = f"{settings.state_dir}/journal"
        self._lock = f"{settings.runtime_dir}/journal.lock"
        self._boot_id = read_boot_id()

    def lock(self) -> AbstractContextManager[None]:
        """Hold this around each change, and never across a call to libvirt."""
        return locked(self._lock)

    def uuids(self) -> list[str]:
        return sorted(match[1] for match in map(_FILE.fullmatch, entries(self._directory)) if match)

    def blank(self, uuid: str, name: str, process: Process) -> Entry:
        return Entry(boot_id=self._boot_id, uuid=uuid, name=name, process=process)

    def read(self, uuid: str, name: str = "", process: Process | None = None) -> Entry | None:
        """None if there is no entry, or its process has gone. A torn one is stood in for, given the `process`."""
        path = self._path(uuid)
        try:
            with open(path, "rb") as file:
                data = file.read()
            header = msgspec.json.decode(data, type=Header)
            if header.boot_id != self._boot_id or not is_alive("", header.process):
                return None
            if header.version > VERSION:
                raise NewerEntry(f"{path} has format {header.version}, from a newer vNUIOA; use that release")
            return msgspec.json.decode(data, type=Entry)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            return msgspec.structs.replace(self.blank(uuid, name, process), damaged=True) if process else None
        except OSError as error:
            raise Failure(f"cannot read {path}: {error.strerror}") from error

    def write(self, entry: Entry) -> None:
        # No fsync: what an entry describes does not outlive the kernel's page cache.
        store_json(self._path(entry.uuid), entry)

    def remove(self, uuid: str) -> None:
        remove_file(self._path(uuid))

    def _path(self, uuid: str) -> str:
        if not _FILE.fullmatch(name := f"{uuid}.json"):
            raise Failure(f"{uuid!r} is not a UUID")
        return os.path.join(self._directory, name)
