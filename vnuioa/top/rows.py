"""A row for each guest: how far it is from its I/O, and what is being done about that."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from vnuioa.model.affinity import Affinities, affinities, main_device, remote_events_per_s, shares
from vnuioa.model.plan import GuestPlan
from vnuioa.model.reading import SETTLED_STATES
from vnuioa.model.snapshot import Device, Guest
from vnuioa.planner.contention import Contention, Trouble
from vnuioa.planner.placement.view import QUIET_LOAD
from vnuioa.planner.remedies import NEGLIGIBLE_SHARE, io_trouble
from vnuioa.top.frame import Frame

DISK_STATUSES = ("held", "would hold", "disk wait")


class Row(NamedTuple):
    guest: Guest
    target: GuestPlan | None  # None until the next plan, for a guest that has just appeared
    device: Device | None
    cpu_nodes: tuple[int, ...]
    now: Affinities
    remote_per_s: float | None
    remote_mib: float
    misplaced: bool
    status: str
    disk: Trouble

    @property
    def reason(self) -> str:
        if self.target is None:
            return "It has just appeared, and is not in the plan yet."
        reason = self.target.reason
        return reason.replace("Left alone:", "Under way:", 1) if self.status == "moving" else reason


def rows_of(frame: Frame) -> list[Row]:
    if frame.state is None:
        return []
    snapshot, plan = frame.state.snapshot, frame.state.plan
    targets = {target.uuid: target for target in plan.vms}
    kinds = plan.pending()
    rows, contention = [], Contention(snapshot, frame.state.regulation)
    for guest in snapshot.guests:
        target, remote = targets.get(guest.uuid), remote_events_per_s(guest, snapshot.devices)
        away = _share_away_from_vcpus(guest)
        far = bool(io_trouble(snapshot, guest, intensive=bool(target and target.io_intensive)))
        now, split = affinities(guest, snapshot.devices), away > NEGLIGIBLE_SHARE and guest.load >= QUIET_LOAD
        doing = (
            "moving"
            if guest.uuid == frame.state.moving
            else _doing(guest, target, kinds.get(guest.uuid, ()), frame.acting)
        )
        status = doing or _verdict(guest, remote, far, split)
        if status == "left alone" and snapshot.pause_of(guest.uuid):
            status = "paused"
        disk = contention.trouble_of(guest)
        if contention.is_held(guest):
            status = "held"
        elif disk.words and not (far or split) and status in ("ok", "quiet", "unknown", "own pins", "left alone"):
            status = "would hold" if disk.holds else "disk wait"
        device, nodes = main_device(guest, snapshot.devices), snapshot.topology.nodes_of(guest.vcpu_cpus)
        remote_mib = away * sum(guest.resident_mib.values())
        rows.append(Row(guest, target, device, nodes, now, remote, remote_mib, far or split, status, disk))
    return rows


def _share_away_from_vcpus(guest: Guest) -> float:
    """Of its memory. Only a guest with cells of its own can keep each vCPU to the memory beside it."""
    cpu, memory = shares(guest.cpu_share), shares(guest.resident_mib)
    if not cpu:
        return 0
    if len(guest.definition.cells) > 1:
        return sum(max(share - cpu.get(node, 0), 0) for node, share in memory.items())
    return sum(share * (1 - cpu.get(node, 0)) for node, share in memory.items())


def _doing(guest: Guest, target: GuestPlan | None, kinds: Collection[str], acting: bool) -> str | None:
    if guest.state not in SETTLED_STATES:
        return guest.state
    if target is None:
        return "new"
    if not target.managed:
        return "own pins" if guest.definition.operator_pinned else "left alone"
    verb = "move" if "migrate_memory" in kinds or "rehome" in kinds else "pin" if kinds else None
    return verb and f"{'will' if acting else 'would'} {verb}"


def _verdict(guest: Guest, remote: float | None, far: bool, split: bool) -> str:
    if far:
        return "stranded" if guest.memory_pinned else "stays far"
    if split:
        return "split"
    if remote is None:
        return "unknown" if guest.links else "ok"
    return "quiet" if remote > NEGLIGIBLE_SHARE * (guest.events_per_s or 0) else "ok"


# Rates are rounded to whole events, so that a stray packet does not outrank gigabytes of remote memory.
ORDERS: dict[str, Callable[[Row], tuple[float, ...]]] = {
    "worst": lambda row: (
        not row.misplaced,
        row.status not in DISK_STATUSES,
        -round(row.remote_per_s or 0),
        -row.remote_mib,
    ),
    "io": lambda row: (-(row.guest.events_per_s or 0),),
    "cpu": lambda row: (-(row.guest.cpu_load or 0),),
    "memory": lambda row: (-sum(row.guest.resident_mib.values()),),
    "name": lambda row: (),
    "disk": lambda row: (-(row.guest.disk_bytes_per_s or 0),),
}


def chosen(rows: Iterable[Row], order: str, wanted: str) -> list[Row]:
    def matches(row: Row) -> bool:
        tenancy = row.guest.definition.tenancy
        words = [row.guest.name, row.status, row.device and row.device.name]
        words += [name for use in row.guest.disks for name in (use.drive, use.volume)]
        words += [tenancy.instance, tenancy.project] if tenancy else []
        # A short text is part of most UUIDs.
        return any(text in word.casefold() for word in words if word) or (len(text) > 7 and text in row.guest.uuid)

    text, key = wanted.casefold(), ORDERS[order]
    return sorted(filter(matches, rows), key=lambda row: (key(row), row.guest.name, row.guest.uuid))
