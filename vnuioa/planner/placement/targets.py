"""Turns a spot into CPU sets and memory, and says which actions lead there."""

from vnuioa.model.cpusets import union
from vnuioa.model.plan import ActionKind, CpuTarget, Placement
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement.cells import vcpu_targets
from vnuioa.planner.placement.view import HostView, Spot


def placement_of(view: HostView, guest: Guest, spot: Spot) -> Placement:
    if spot.untouched:
        cpus = CpuTarget(guest.vcpu_cpus)
    else:
        usable = view.cpus_for(guest)
        default = spot.cpus or union(usable[node] for node in spot.cpu_nodes)
        cpus = CpuTarget(default, vcpu_targets(view, guest, spot))
    if guest.is_new and not spot.memory:
        return Placement(cpus, view.first_touch(guest))
    demoted = {node: guest.resident_mib[node] for node in guest.demoted}
    return Placement(cpus, demoted | spot.memory if spot.moves(guest) else guest.resident_mib, spot.cell_nodes)


def actions_for(guest: Guest, spot: Spot, cpus: CpuTarget) -> list[ActionKind]:
    if guest.is_new:
        return ["place"]
    kinds: list[ActionKind] = []
    if not spot.untouched and any(thread.cpus != cpus.of(thread.group) for thread in guest.threads):
        kinds.append("pin")
    if spot.moves(guest):
        kinds.append("migrate_memory")
    return kinds
