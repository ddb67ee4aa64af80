"""A directory with one versioned JSON file per guest, so that damage to one costs no other guest its record."""

import re
from contextlib import suppress
from typing import Generic, TypeVar

from vnuioa.errors import Failure
from vnuioa.files import remove_file, store_json
from vnuioa.host.kernel_files import entries
from vnuioa.host.processes import is_alive, read_boot_id
from vnuioa.managers.stored import Versioned, load_versioned
from vnuioa.model.reading import Process

VERSION = 1
_FILE = re.compile(r"([0-9a-f-]{36})\.json")


class Header(Versioned, kw_only=True):
    """The keys that every version keeps, so that any release can tell whether a record still matters."""

    version: int = VERSION
    boot_id: str
    uuid: str
    name: str
    process: Process  # the record is void once this has gone


R = TypeVar("R", bound=Header)


class Records(Generic[R]):
    def __init__(self, directory: str, shape: type[R]) -> None:
        self._directory, self._shape = directory, shape
        self.boot_id = read_boot_id()

    def uuids(self) -> list[str]:
        return sorted(match[1] for match in map(_FILE.fullmatch, entries(self._directory)) if match)

    def load(self, uuid: str, *, even_void: bool = False) -> R | None:
        """None if there is no record, or it is void. One from a newer release is a Failure, and is never replaced."""

        def is_void(header: Header) -> bool:
            gone = header.boot_id != self.boot_id or not is_alive("", header.process)
            return gone and (header.version > VERSION or not even_void)

        path = self._path(uuid)
        return load_versioned(path, self._shape, VERSION, Header, is_void=is_void, absent=(FileNotFoundError,))

    def current(self) -> list[R]:
        """Those that can be read and are not void."""
        records = []
        for uuid in self.uuids():
            with suppress(Failure):
                records.append(self.load(uuid))
        return [record for record in records if record]

    def write(self, record: R) -> None:
        # No fsync: what a record describes does not outlive the kernel's page cache.
        store_json(self._path(record.uuid), record)

    def remove(self, uuid: str) -> None:
        remove_file(self._path(uuid))

    def _path(self, uuid: str) -> str:
        if not _FILE.fullmatch(name := f"{uuid}.json"):
            raise Failure(f"{uuid!r} is not a UUID")
        return f"{self._directory}/{name}"
