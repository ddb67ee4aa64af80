"""Turns a spot into CPU sets and memory, and says which actions lead there."""

from vnuioa.model.cpusets import union
from vnuioa.model.plan import ActionKind, CpuTarget, Placement
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement.cells import vcpu_targets
from vnuioa.planner.placement.view import Site, Spot, is_new


def placement_of(site: Site, guest: Guest, spot: Spot) -> Placement:
    if spot.untouched:
        cpus = CpuTarget(guest.vcpu_cpus)
    else:
        usable = site.cpus_for(guest)
        default = spot.cpus or union(usable[node] for node in spot.cpu_nodes)
        cpus = CpuTarget(default, vcpu_targets(site, guest, spot))
    if is_new(guest) and not spot.memory:
        return Placement(cpus, site.first_touch(guest))
    demoted = {node: guest.resident_mib[node] for node in guest.demoted}
    return Placement(cpus, demoted | spot.memory if spot.moves(guest) else guest.resident_mib, spot.cell_nodes)


def actions_for(guest: Guest, spot: Spot, cpus: CpuTarget) -> list[ActionKind]:
    if is_new(guest):
        return ["place"]
    kinds: list[ActionKind] = []
    if not spot.untouched and any(thread.cpus != cpus.of(thread.group) for thread in guest.threads):
        kinds.append("pin")
    if spot.moves(guest):
        kinds.append("migrate_memory")
    return kinds
