"""Follows block devices through partitions, LVM, device-mapper, RAID and loops down to the drives."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property

from vnuioa.host import pci
from vnuioa.host.block import zfs
from vnuioa.host.block.mounts import Mount, mount_of, read_mounts
from vnuioa.host.kernel_files import entries, read_int, read_text
from vnuioa.model.definition import Disk
from vnuioa.model.disks import Drive, DriveCounters, Volume

SECTOR_BYTES = 512
_IN_MEMORY = re.compile(r"z?ram\d+")
_ZVOL = re.compile(r"zd\d+")
_NAMESPACE = re.compile(r"(nvme\d+)(n\d+)")
_NVME_PATH = re.compile(r"nvme\d+c\d+n\d+")


class BlockDevices:
    """Remembers what it has resolved, so make a new one now and then."""

    def __init__(self, root: str = "") -> None:
        self._root = root
        self._volumes: dict[str, Volume | None] = {}
        self._stat_files: dict[str, list[str]] = {}

    def volume(self, number: str) -> Volume | None:
        """The whole device that has, or has a partition with, this major:minor. None if no drive is behind it."""
        if number not in self._volumes:
            self._volumes[number] = None  # ends a loop device that is backed by itself
            self._volumes[number] = self._resolve(os.path.realpath(f"{self._root}/sys/dev/block/{number}"))
        return self._volumes[number]

    def datasets(self, disks: Iterable[Disk]) -> dict[str, Volume]:
        """The ZFS file system under each image file that is on one, by the disk's target."""
        if not self._has_zfs:
            return {}
        mounts = ((disk.target, mount_of(disk.file, self._mounts)) for disk in disks if disk.file)
        on_zfs = ((target, self._on_pool(m.number, m.source)) for target, m in mounts if m and m.kind == "zfs")
        return {target: volume for target, volume in on_zfs if volume}

    @cached_property
    def _has_zfs(self) -> bool:
        return any(mount.kind == "zfs" for mount in self._mounts)

    def drives(self) -> list[Drive]:
        volumes = (self._named(name) for name in sorted(entries(f"{self._root}/sys/block")))
        return list(dict.fromkeys(drive for volume in volumes if volume for drive in volume.drives))

    def drives_behind(self, device: str) -> tuple[Drive, ...]:
        """Of a device that the operator names, as nvme0n1 or by its path."""
        name = os.path.basename(os.path.realpath(self._root + device)) if device.startswith("/") else device
        volume = self._named(name)
        return volume.drives if volume else ()

    def bounds(self, mib_per_s: Mapping[str, float]) -> dict[str, float]:
        """Bytes a second by drive, from `disk_bounds`."""
        return {drive.name: mib * (1 << 20) for name, mib in mib_per_s.items() for drive in self.drives_behind(name)}

    def counters(self, drive: Drive) -> DriveCounters | None:
        if drive.name not in self._stat_files:
            # Before Linux 6.3 a multipath namespace counts nothing itself.
            names = self._nvme_paths(drive.name) or [drive.name]
            self._stat_files[drive.name] = [f"{self._root}/sys/block/{name}/stat" for name in names]
        rows = [(read_text(path) or "").split()[:10] for path in self._stat_files[drive.name]]
        if not all(len(row) == 10 for row in rows):
            return None
        reads, _, read, read_ms, writes, _, written, write_ms, _, busy_ms = (
            sum(map(int, column)) for column in zip(*rows, strict=True)
        )
        octets = (read + written) * SECTOR_BYTES
        return DriveCounters(drive, reads + writes, octets, (read_ms + write_ms) / 1000, busy_ms / 1000)

    def _named(self, name: str) -> Volume | None:
        number = (read_text(f"{self._root}/sys/class/block/{name}/dev") or "").strip()
        return self.volume(number) if number and not _NVME_PATH.fullmatch(name) else None

    def _resolve(self, directory: str) -> Volume | None:
        if os.path.exists(f"{directory}/partition"):
            directory = os.path.dirname(directory)
        name, number = os.path.basename(directory), (read_text(f"{directory}/dev") or "").strip()
        if not number or _IN_MEMORY.fullmatch(name):
            return None
        lower = [self._named(slave) for slave in sorted(entries(f"{directory}/slaves"))]
        if name.startswith("loop"):
            lower = [self._backing((read_text(f"{directory}/loop/backing_file") or "").rstrip("\n"))]
        elif zvol := _ZVOL.fullmatch(name) and zfs.zvol_name(self._root, number):
            return self._on_pool(number, zvol) or Volume(number, zvol, (self._drive(name, directory),))
        elif not lower:
            return Volume(number, name, (self._drive(name, directory),))
        return _above(number, (read_text(f"{directory}/dm/name") or "").strip() or name, lower)

    def _on_pool(self, number: str, dataset: str) -> Volume | None:
        return _above(number, dataset, map(self.volume, self._pools.get(dataset.partition("/")[0], ())))

    @cached_property
    def _pools(self) -> dict[str, list[str]]:
        return zfs.pool_members(self._root)

    @cached_property
    def _mounts(self) -> list[Mount]:
        return read_mounts(self._root)

    def _backing(self, path: str) -> Volume | None:
        mount = mount_of(path, self._mounts) if path else None
        if mount is None:
            return None
        # btrfs reports a number of its own, but names a device as its source.
        device = path if mount.kind == "devtmpfs" else mount.source
        named = os.path.basename(os.path.realpath(self._root + device)) if device.startswith("/dev/") else None
        return self.volume(mount.number) or (self._named(named) if named else None)

    def _nvme_paths(self, name: str) -> list[str]:
        head = _NAMESPACE.fullmatch(name)
        paths = entries(f"{self._root}/sys/block") if head else ()
        return sorted(path for path in paths if head and re.fullmatch(rf"{head[1]}c\d+{head[2]}", path))

    def _drive(self, name: str, directory: str) -> Drive:
        # A multipath namespace hangs off its subsystem, which is virtual. Its paths hang off the controllers.
        places = [os.path.realpath(f"{self._root}/sys/block/{path}") for path in self._nvme_paths(name)] or [directory]
        functions = [function for place in places if (function := pci.function_above(place))]
        nodes = {pci.node_of(self._root, function) for function in functions}
        node = nodes.pop() if len(nodes) == 1 else None
        return Drive(name, functions[0] if functions else None, node, bool(read_int(f"{directory}/queue/rotational")))


def _above(number: str, name: str, lower: Iterable[Volume | None]) -> Volume | None:
    known = [volume for volume in lower if volume]
    drives = tuple(dict.fromkeys(drive for volume in known for drive in volume.drives))
    beneath = frozenset(each for volume in known for each in (volume.number, *volume.beneath))
    return Volume(number, name, drives, beneath) if drives else None
