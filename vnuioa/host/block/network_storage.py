"""Finds which of a guest's disks are on a server, and the NICs that lead there."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property

from vnuioa.host.block.mounts import Mount, mount_of, read_mounts
from vnuioa.host.kernel_files import entries, read_text
from vnuioa.host.net.uplinks import UplinkFinder
from vnuioa.model.definition import Disk
from vnuioa.model.disks import Drive
from vnuioa.model.reading import RemoteDisk

_MOUNT_SERVER = re.compile(r"(?:^|,)addr=([^,%]+)")
_ISCSI_SESSION = re.compile(r"/session(\d+)/")
_NVME_TARGET = re.compile(r"(?:^|,)traddr=([0-9a-fA-F.:]+)(?:[,%]|$)")
_CEPH_MONITOR = re.compile(r"\[([0-9a-fA-F:]+)\]|(\d+\.\d+\.\d+\.\d+)")


class StorageFinder:
    """Remembers what it has found, so make a new one to see changes."""

    def __init__(
        self, root: str, uplinks: UplinkFinder, resolve: Callable[[str], str | None] = lambda _name: None
    ) -> None:
        """`resolve` gives a host name's address, and must not wait for it."""
        self._root, self._uplinks, self._resolve = root, uplinks, resolve
        self._disks: dict[Disk, RemoteDisk | None] = {}
        self._drives: dict[str, RemoteDisk | None] = {}

    @cached_property
    def _mounts(self) -> list[Mount]:
        return read_mounts(self._root)

    def of_disks(self, disks: Iterable[Disk]) -> list[RemoteDisk]:
        """Those that QEMU reaches by itself or through a network file system."""
        found = []
        for disk in disks:
            remote = self._disks[disk] if disk in self._disks else self._of_disk(disk)
            if remote is None or remote.nics:  # or else a name may be about to resolve
                self._disks[disk] = remote
            found.append(remote)
        return list(filter(None, found))

    def of_drives(self, drives: Iterable[Drive]) -> list[RemoteDisk]:
        """Those that an initiator in the kernel serves. One with an HBA of its own is a local drive to us."""
        names = sorted({drive.name for drive in drives if drive.pci is None})
        for name in names:
            if name not in self._drives:
                servers = _servers_of(self._root, name)
                self._drives[name] = self._trace(name, servers, kernel=True) if servers else None
        return [remote for name in names if (remote := self._drives[name])]

    def _of_disk(self, disk: Disk) -> RemoteDisk | None:
        if disk.protocol:
            return self._trace(disk.target, disk.servers, protocol=disk.protocol)
        mount = mount_of(disk.file, self._mounts) if disk.file else None
        server = _MOUNT_SERVER.search(mount.options) if mount else None
        return self._trace(disk.target, [server[1]]) if server else None

    def _trace(
        self, name: str, servers: Iterable[str], *, protocol: str = "", kernel: bool = False
    ) -> RemoteDisk | None:
        uplink = self._uplinks.toward(name, list(servers), protocol, self._resolve)
        return uplink and RemoteDisk(name, uplink.nics, uplink.path, uplink.doubt, kernel)


def _servers_of(root: str, name: str) -> list[str]:
    def text(path: str) -> str:
        return (read_text(path) or "").strip()

    if name.startswith("rbd"):
        monitors = text(f"{root}/sys/bus/rbd/devices/{name[3:]}/config_info").partition(" ")[0]
        return [six or four for six, four in _CEPH_MONITOR.findall(monitors)]
    if name.startswith("nvme"):
        # The device is the controller or, with multipath, the subsystem that lists the controllers.
        device = f"{root}/sys/block/{name}/device"
        places = [device, *(f"{device}/{each}" for each in sorted(entries(device)) if re.fullmatch(r"nvme\d+", each))]
        return [address for place in places for address in _NVME_TARGET.findall(text(f"{place}/address"))]
    if session := _ISCSI_SESSION.search(os.path.realpath(f"{root}/sys/block/{name}")):
        connection = f"{root}/sys/class/iscsi_connection/connection{session[1]}:0"
        address = text(f"{connection}/address") or text(f"{connection}/persistent_address")
        return [address] if address else []
    return []
