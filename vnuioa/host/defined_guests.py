"""Persistent definitions, from libvirt's own files, since the hook cannot ask libvirt."""

import os

from vnuioa.host.status_files import read_definitions
from vnuioa.model.definition import Definition

DEFINITIONS = "/etc/libvirt/qemu"


class BoundGuests:
    """The defined guests whose memory is bound to nodes."""

    def __init__(self, root: str = "") -> None:
        self._root, self._directory = root, root + DEFINITIONS
        self._read: tuple[int, dict[str, Definition]] = 0, {}

    def by_uuid(self) -> dict[str, Definition]:
        try:
            stamp = os.stat(self._directory).st_mtime_ns  # libvirt replaces a file whenever it changes it
        except OSError:
            return {}
        if stamp != self._read[0]:
            self._read = stamp, read_definitions(self._directory, "nodeset", self._root)
        return self._read[1]
