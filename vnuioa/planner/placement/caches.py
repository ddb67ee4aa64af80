"""On a node with several L3 domains, keeps each guest that fits in one there."""

from msgspec.structs import replace

from vnuioa.model.cpusets import CpuSet
from vnuioa.model.plan import CpuTarget, Placement
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement.view import HostView


def keep_in_l3(view: HostView, spots: dict[str, Placement]) -> dict[str, Placement]:
    for node, usable in view.usable.items():
        domains = [domain & usable for domain in view.topology.l3_domains if not domain.isdisjoint(usable)]
        if len(domains) > 1:
            here = [g for g in view.managed if spots[g.uuid].cpu_nodes == (node,) and not spots[g.uuid].untouched]
            here = [guest for guest in here if guest.uuid not in view.own_cpus]
            for uuid, cpus in _pack(view, node, domains, sorted(here, key=lambda guest: -guest.load)).items():
                spots[uuid] = replace(spots[uuid], cpus=CpuTarget(cpus))
    return spots


def _pack(view: HostView, node: int, domains: list[CpuSet], guests: list[Guest]) -> dict[str, CpuSet]:
    """Guests keep the domain that they have while it holds them. Those that fit none have the whole node."""
    capacity = [view.topology.capacity(domain) for domain in domains]
    others = [guest for guest in view.guests if guest.uuid in view.left_alone and guest.vcpu_cpus]
    load = [sum(guest.load for guest in others if guest.vcpu_cpus <= domain) for domain in domains]
    chosen: dict[str, CpuSet] = {}

    def offer(guest: Guest, candidates: list[int], fill: float) -> None:
        for index in candidates:
            cpus = domains[index] & view.cpus_for(guest)[node]
            if guest.definition.vcpus <= len(cpus) and load[index] + guest.load <= fill * capacity[index]:
                load[index] += guest.load
                chosen[guest.uuid] = cpus
                return

    for guest in guests:
        offer(guest, [index for index, domain in enumerate(domains) if guest.vcpu_cpus <= domain], 1.0)
    for guest in guests:
        if guest.uuid not in chosen and not view.is_quiet(guest):
            emptiest = sorted(range(len(domains)), key=lambda index: load[index] / capacity[index])
            offer(guest, emptiest, view.settings.overload)
    return chosen
