"""Links for network storage, and passed-through drives and GPUs."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from vnuioa.analyzer.disks import LIBVIRT
from vnuioa.analyzer.disks import SOURCE as CGROUP
from vnuioa.model.disks import DiskUse
from vnuioa.model.reading import DiskRate, PassedDevice, RemoteDisk
from vnuioa.model.snapshot import Link


def remote_links(disks: Iterable[RemoteDisk], uses: Sequence[DiskUse] | None = None) -> list[Link]:
    """One for each NIC behind each disk, which are taken to share its traffic evenly. `uses` is None if unmeasured."""
    links = []
    for disk in disks:
        rate, parts = disk.rate, len(disk.nics) or 1
        if disk.kernel and uses is not None:
            own = [use for use in uses if use.drive == disk.name]
            rate = DiskRate(sum(use.requests_per_s for use in own), sum(use.bytes_per_s for use in own))
        link = Link(None, "virtio", weight=1 / parts, path=disk.path, doubt=disk.doubt, storage=True)
        if rate:
            events, octets = rate.requests_per_s / parts, rate.bytes_per_s / parts
            link = replace(link, events_per_s=events, bytes_per_s=octets, source=CGROUP if disk.kernel else LIBVIRT)
        links += [replace(link, device=nic.name) for nic in disk.nics] or [link]
    return links


def passed_links(devices: Iterable[PassedDevice]) -> list[Link]:
    """The host sees none of their traffic, so they have no rates."""
    return [
        Link(each.name, "vf", path=(each.name,), storage=each.kind == "disk", gpu=each.kind == "gpu", cell=each.cell)
        for each in devices
    ]
