"""Completes what a policy chose, and says which actions lead there."""

from msgspec.structs import replace

from vnuioa.model.cpusets import CpuSet, union
from vnuioa.model.plan import ActionKind, CpuTarget, Placement
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement.cells import vcpu_targets
from vnuioa.planner.placement.fences import inside_pins
from vnuioa.planner.placement.view import HostView


def completed(view: HostView, guest: Guest, spot: Placement) -> Placement:
    """With each thread's CPUs, and with the memory that is not ours to move."""
    if spot.untouched:
        cpus = CpuTarget(guest.vcpu_cpus)
    else:
        usable = view.cpus_for(guest)
        default = spot.cpus.default or union(usable[node] for node in spot.cpu_nodes)
        cpus = CpuTarget(default, spot.cpus.groups or vcpu_targets(view, guest, spot))
        if fence := view.pin_fences.get(guest.uuid):
            if fence.own:  # its other threads must not disturb vCPUs that have a CPU each
                cpus = CpuTarget(_beside(view, guest, spot))
            cpus = inside_pins(view.topology, guest.definition, cpus, view.floating(guest))
    if guest.is_new and not spot.memory_mib:
        return replace(spot, cpus=cpus, memory_mib=view.first_touch(guest))
    demoted = {node: guest.resident_mib[node] for node in guest.demoted}
    return replace(spot, cpus=cpus, memory_mib=demoted | spot.memory_mib if spot.moves(guest) else guest.resident_mib)


def _beside(view: HostView, guest: Guest, spot: Placement) -> CpuSet:
    """For every thread but the vCPUs: the shared CPUs of their node, or failing that any that are not theirs."""
    reach, not_its_own = view.reach(guest), view.floating(guest) - view.own_cpus[guest.uuid]
    return reach & view.topology.cpus_of(spot.cpu_nodes) or reach or not_its_own or view.floating(guest)


def actions_for(guest: Guest, spot: Placement, cpus: CpuTarget) -> list[ActionKind]:
    if guest.is_new:
        return ["place"]
    kinds: list[ActionKind] = []
    if not spot.untouched and any(thread.cpus != cpus.of(thread.group) for thread in guest.threads):
        kinds.append("pin")
    if spot.moves(guest):
        kinds.append("migrate_memory")
    return kinds
