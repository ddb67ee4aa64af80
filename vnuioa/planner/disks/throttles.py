"""Turns what a guest is allowed from each drive into limits on the volumes that it sends to."""

from collections.abc import Iterable, Sequence

from vnuioa.model.disks import DiskHold, DiskUse


def byte_limits(uses: Sequence[DiskUse], holds: Iterable[DiskHold], floor: float) -> dict[str, int]:
    """By io.max's keys. Each volume and direction gets its part of the allowance by its recent traffic.

    The limit is on the top layer, since RAID and encryption send from threads that are not the guest's.
    """
    uses = [use for use in uses if not use.on_dataset]
    traffic: dict[str, float] = {}
    for use in uses:
        for key, rate in _directions(use):
            traffic[key] = traffic.get(key, 0) + rate / use.copies
    limits: dict[str, int] = {}
    for hold in holds:
        own = [use for use in uses if use.drive == hold.drive]
        total = sum(use.bytes_per_s for use in own)
        for key in (key for use in own for key, _ in _directions(use)):
            limit = round(max(hold.bytes_per_s * (traffic[key] / total if total else 1), floor))
            limits[key] = min(limit, limits.get(key, limit))
    return limits


def _directions(use: DiskUse) -> tuple[tuple[str, float], ...]:
    return (f"{use.number} rbps", use.read_bytes_per_s), (f"{use.number} wbps", use.written_bytes_per_s)
