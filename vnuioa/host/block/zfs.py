"""ZFS, which tells sysfs nothing of its drives, and sends requests from threads that are no guest's."""

import re
from collections.abc import Iterable

from vnuioa.host.kernel_files import entries, read_text
from vnuioa.model.disks import Volume, VolumeCounters
from vnuioa.model.reading import DiskRate

UDEV = "/run/udev/data"


def pool_members(root: str) -> dict[str, list[str]]:
    """The major:minor of each pool's devices, as udev found them labelled."""
    pools: dict[str, list[str]] = {}
    for name in sorted(name for name in entries(root + UDEV) if name.startswith("b")):
        fields = dict(re.findall(r"^E:(ID_FS_TYPE|ID_FS_LABEL)=(.*)", read_text(f"{root}{UDEV}/{name}") or "", re.M))
        if fields.get("ID_FS_TYPE") == "zfs_member":
            pools.setdefault(fields.get("ID_FS_LABEL", ""), []).append(name[1:])
    return pools


def zvol_name(root: str, number: str) -> str | None:
    """Such as tank/vm-100-disk-0."""
    link = re.search(r"^S:zvol/(.+)", read_text(f"{root}{UDEV}/b{number}") or "", re.MULTILINE)
    return link[1] if link else None


class DatasetCounters:
    """One guest's traffic to image files on ZFS, summed from libvirt's rates, which come at a pace of their own."""

    def __init__(self) -> None:
        self._totals: dict[Volume, tuple[float, float, float]] = {}
        self._counted_at: float | None = None

    def count(self, now: float, rates: Iterable[tuple[Volume, DiskRate | None]]) -> tuple[VolumeCounters, ...]:
        seconds, self._counted_at = 0 if self._counted_at is None else now - self._counted_at, now
        totals: dict[Volume, tuple[float, float, float]] = {}
        for volume, known in rates:
            rate = known or DiskRate(0, 0)
            requests, read, written = totals.get(volume) or self._totals.get(volume, (0, 0, 0))
            totals[volume] = (
                requests + seconds * rate.requests_per_s,
                read + seconds * (rate.bytes_per_s - rate.written_bytes_per_s),
                written + seconds * rate.written_bytes_per_s,
            )
        self._totals = totals
        return tuple(VolumeCounters(volume, *map(round, counts)) for volume, counts in totals.items())
