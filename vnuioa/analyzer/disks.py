"""Each guest's traffic to each drive, and the load on the drives."""

from collections.abc import Iterable, Sequence

from vnuioa.model.disks import DiskUse, DriveCounters, DriveLoad, VolumeCounters
from vnuioa.model.snapshot import Guest, Link

SOURCE = "cgroup I/O counters"
LIBVIRT = "libvirt block statistics"
# Every guest has touched the host's system disk, for QEMU's libraries and its log.
LEAST_REQUESTS = 200


def uses_of(
    before: Sequence[VolumeCounters] | None, after: Sequence[VolumeCounters] | None, seconds: float
) -> tuple[DiskUse, ...]:
    """Through the volumes that the guest itself sends to. The layers beneath them count the same requests again."""
    if before is None or not after:
        return ()
    earlier = {counters.volume.number: counters for counters in before}
    rates = {
        now.volume.number: _rates(earlier.get(now.volume.number) or VolumeCounters(now.volume, 0, 0, 0), now, seconds)
        for now in after
    }
    if len(after) == 1 and len((volume := after[0].volume).drives) == 1:  # the usual guest, at a third of the cost
        used = rates[volume.number][0] or after[0].requests >= LEAST_REQUESTS
        return (DiskUse(volume.drives[0].name, volume.name, volume.number, *rates[volume.number]),) if used else ()
    moving = {number for number, (requests, *_) in rates.items() if requests}
    covered = {
        lower
        for now in after
        for lower in now.volume.beneath
        if now.volume.number in moving or lower not in moving  # or else it uses the lower one directly too
    }
    # Where the layer passes the charge on, a drive's own row tells how a mirror or a concatenation spread the traffic.
    own = {now.volume.name: rates[now.volume.number] for now in after if not now.volume.beneath}
    in_use = (now.volume for now in after if now.requests >= LEAST_REQUESTS or now.volume.number in moving)
    tops = [volume for volume in in_use if volume.number not in covered]
    uses = []
    for volume in tops:
        weights = [sum(own.get(drive.name, (0, 0, 0))[1:]) for drive in volume.drives]
        sent = sum(sum(rates[top.number][1:]) for top in tops if {*top.drives} & {*volume.drives})
        copies = min(max(sum(weights) / sent, 1), len(weights)) if sent else 1
        for drive, weight in zip(volume.drives, weights, strict=True):
            share = copies * (weight / sum(weights) if any(weights) else 1 / len(weights))
            requests, read, written = (rate * share for rate in rates[volume.number])
            uses.append(DiskUse(drive.name, volume.name, volume.number, requests, read, written, copies))
    return tuple(uses)


def _rates(before: VolumeCounters, after: VolumeCounters, seconds: float) -> tuple[float, float, float]:
    return (
        max(after.requests - before.requests, 0) / seconds,
        max(after.read_bytes - before.read_bytes, 0) / seconds,
        max(after.written_bytes - before.written_bytes, 0) / seconds,
    )


def disk_links(counters: Sequence[VolumeCounters] | None, uses: Sequence[DiskUse] | None) -> list[Link]:
    """One for each drive that has a node and that the guest has really used. Once there, it stays.

    `uses` is None until there are two readings to compare.
    """
    placed = {
        drive.name
        for each in counters or ()
        for drive in each.volume.drives
        if each.requests >= LEAST_REQUESTS and drive.node is not None
    }
    links = []
    for name in sorted(placed):
        if uses is None:
            links.append(Link(name, "virtio", path=(name,), storage=True))
            continue
        own = [use for use in uses if use.drive == name]
        events, octets = sum(use.requests_per_s for use in own), sum(use.bytes_per_s for use in own)
        source = LIBVIRT if any(use.on_dataset for use in own) else SOURCE
        links.append(Link(name, "virtio", events, octets, source, path=(name,), storage=True))
    return links


def drive_load(before: DriveCounters, after: DriveCounters, seconds: float, pressure: float | None = None) -> DriveLoad:
    requests = max(after.requests - before.requests, 0)
    wait_ms = 1000 * max(after.wait_s - before.wait_s, 0) / requests if requests else None
    busy = min(max(after.busy_s - before.busy_s, 0) / seconds, 1)
    return DriveLoad(
        after.drive, requests / seconds, max(after.bytes - before.bytes, 0) / seconds, wait_ms, busy, pressure
    )


def drive_loads(
    before: Iterable[DriveCounters], after: Iterable[DriveCounters], seconds: float, guests: Iterable[Guest] = ()
) -> dict[str, DriveLoad]:
    """The kernel keeps pressure by cgroup, not by drive, so a guest's counts for each drive that it is using."""
    pressures: dict[str, float] = {}
    for guest in guests:
        if guest.io_pressure is not None:
            for use in guest.disks:
                pressures[use.drive] = max(pressures.get(use.drive, 0), guest.io_pressure if use.requests_per_s else 0)
    earlier = {counters.drive: counters for counters in before}
    return {
        now.drive.name: drive_load(earlier[now.drive], now, seconds, pressures.get(now.drive.name))
        for now in after
        if now.drive in earlier
    }
