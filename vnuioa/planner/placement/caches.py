"""Within their nodes, gives steadily busy guests as few L3 domains as hold each, and the emptiest."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from vnuioa.model.cores import cores_needed
from vnuioa.model.cpusets import NO_CPUS, CpuSet, union
from vnuioa.model.definition import vcpu_group
from vnuioa.model.plan import CpuTarget, Placement
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement.cost import PIN_PRICE, cache_cost
from vnuioa.planner.placement.view import HostView

ROUNDS = 4
CLEARLY = 0.5  # a guest leaves domains that hold it only for some where its neighbours weigh this much less
BUSY_LOAD = 0.5  # CPUs. A guest with less and no I/O gains too little from a shared cache to be confined for it
BURSTY = 2.0  # a guest is bursty if its peak is this many times its load, and BUSY_LOAD more
SLACK = 1.15  # how far a guest and its neighbours may outgrow their domains before it leaves. Until then it spills
STAYING = 2.0  # how much idler or burstier than that a guest must get before it loses the domains that it has
Domains = tuple[int, ...]


class Part(NamedTuple):
    """What a guest has on one node: all of it, a share of it, or one of its cells."""

    guest: Guest
    node: int
    vcpus: CpuSet  # by index. Empty for a share of a guest whose vCPUs all have the same CPUs
    width: int
    share: float  # of the guest's load

    @property
    def load(self) -> float:
        return self.share * self.guest.load


def is_steadily_busy(view: HostView, guest: Guest, tolerance: float = 1) -> bool:
    """Whether the guest is worth confining to L3 domains. The others would only wait there, or spill all the time."""
    is_busy = tolerance * guest.load >= BUSY_LOAD or view.is_intensive(guest)
    is_bursty = guest.peak > tolerance * BURSTY * guest.load + BUSY_LOAD
    return is_busy and not is_bursty and not guest.spills_often


def keep_in_l3(view: HostView, spots: dict[str, Placement]) -> dict[str, Placement]:
    by_node = {node: domains for node, cpus in view.usable.items() if len(domains := view.topology.l3_within(cpus)) > 1}
    if not by_node:
        return spots
    guests = [g for g in view.managed if not spots[g.uuid].untouched and g.uuid not in view.own_cpus]
    parts = {guest.uuid: list(_parts(view, guest, spots[guest.uuid])) for guest in guests}
    here: dict[int, list[Part]] = defaultdict(list)
    for part in (part for each in parts.values() for part in each):
        here[part.node].append(part)
    cpus: dict[tuple[str, int, CpuSet], CpuSet] = {}
    for node, domains in by_node.items():
        for part, chosen in zip(here[node], _Packing(view, domains, here[node]).run(), strict=True):
            if chosen:
                cpus[part.guest.uuid, node, part.vcpus] = union(domains[index] for index in chosen)
    for guest in guests:
        usable = view.cpus_for(guest)
        masks = [
            (p, cpus.get((guest.uuid, p.node, p.vcpus), usable[p.node]) & usable[p.node]) for p in parts[guest.uuid]
        ]
        if any(mask != usable[part.node] for part, mask in masks):
            groups = {vcpu_group(vcpu): mask for part, mask in masks for vcpu in sorted(part.vcpus)}
            spots[guest.uuid] = replace(spots[guest.uuid], cpus=CpuTarget(union(mask for _, mask in masks), groups))
    return spots


def _parts(view: HostView, guest: Guest, spot: Placement) -> Iterator[Part]:
    definition, usable = guest.definition, view.cpus_for(guest)
    if not {*spot.cpu_nodes} <= spot.memory_mib.keys() & usable.keys():  # it borrows CPUs, and so needs all of them
        return
    cells, homes = definition.cells, spot.cell_nodes
    if len(spot.cpu_nodes) == 1:
        widest = max(map(len, view.topology.l3_within(usable[spot.cpu_nodes[0]])), default=0)
        homes = spot.cpu_nodes * len(cells) if definition.vcpus > widest else ()
    seated = sum(len(cell.vcpus) for cell in cells)
    if len(cells) > 1 and {*homes} == {*spot.cpu_nodes} and seated >= definition.vcpus:
        for cell, node in zip(cells, homes, strict=True):
            if cell.vcpus:
                yield Part(guest, node, cell.vcpus, len(cell.vcpus), len(cell.vcpus) / seated)
        return
    for node, share in view.cpu_shares(guest, spot.cpu_nodes).items():
        yield Part(guest, node, NO_CPUS, math.ceil(definition.vcpus * share - 1e-9), share)


class _Packing:
    """One node. A part with no domains has the whole node, and the scheduler finds it the free CPUs."""

    def __init__(self, view: HostView, domains: list[CpuSet], parts: list[Part]) -> None:
        self._view, self._domains, self._parts = view, domains, parts
        self._capacity = [view.topology.core_count(domain) for domain in domains]
        self._load = [0.0] * len(domains)  # the cores that the guests there need
        self._needs = [part.share * cores_needed(part.guest, view.settings.overload) for part in parts]
        self._chosen: list[Domains] = [()] * len(parts)
        self._siblings: dict[str, list[int]] = defaultdict(list)
        for index, part in enumerate(parts):
            self._siblings[part.guest.uuid].append(index)
        for guest in view.guests:
            if guest.uuid in view.left_alone:
                within = self._touched(guest.vcpu_cpus)
                inside = sum(len(guest.vcpu_cpus & domains[index]) for index in within)
                if within and len(within) < len(domains):
                    self._add(within, cores_needed(guest, view.settings.overload) * inside / len(guest.vcpu_cpus))

    def run(self) -> list[Domains]:
        order = sorted(range(len(self._parts)), key=lambda index: -self._parts[index].load)
        now = [self._present(part) for part in self._parts]
        for index in order:  # those that stay count first, and may fill their domains
            may_stay = now[index] and is_steadily_busy(self._view, self._parts[index].guest, STAYING)
            if may_stay and self._holds(index, now[index], SLACK):
                self._seat(index, now[index])
        for _ in range(ROUNDS):
            before = list(self._chosen)
            for index in order:
                self._improve(index, now[index])
            if self._chosen == before:
                break
        return self._chosen

    def _touched(self, cpus: CpuSet) -> Domains:
        return tuple(index for index, domain in enumerate(self._domains) if not domain.isdisjoint(cpus))

    def _present(self, part: Part) -> Domains:
        groups = {*map(vcpu_group, part.vcpus)}
        own = (t.cpus for t in part.guest.threads if t.role == "vcpu" and (not groups or t.group in groups))
        touched = self._touched(union(own))
        return touched if len(touched) < len(self._domains) else ()

    def _add(self, domains: Domains, load: float) -> None:
        capacity = sum(self._capacity[index] for index in domains)
        for index in domains:
            self._load[index] += load * self._capacity[index] / capacity

    def _seat(self, index: int, domains: Domains) -> None:
        self._add(self._chosen[index], -self._needs[index])
        self._add(domains, self._needs[index])
        self._chosen[index] = domains

    def _holds(self, index: int, domains: Domains, fill: float) -> bool:
        """Whether they have a CPU for each vCPU, and cores for its needs and its neighbours'. It must not be seated."""
        part, topology = self._parts[index], self._view.topology
        cpus = union(self._domains[each] for each in domains) & self._view.cpus_for(part.guest)[part.node]
        if len(cpus) < part.width or any({*domains} & {*self._chosen[n]} for n in self._siblings[part.guest.uuid]):
            return False
        need, cores = self._needs[index], sum(self._capacity[each] for each in domains)
        with_neighbours = need + sum(self._load[each] for each in domains)
        return need <= fill * topology.core_count(cpus) + 1e-9 and with_neighbours <= fill * cores + 1e-9

    def _share_of_others(self, domains: Domains) -> float:
        every = domains or range(len(self._domains))
        return sum(self._load[each] for each in every) / sum(self._capacity[each] for each in every)

    def _cost(self, part: Part, domains: Domains) -> float:
        load = max(part.load, 1) if self._view.is_intensive(part.guest) else part.load
        return cache_cost(load, len(domains or self._domains), self._share_of_others(domains))

    def _improve(self, index: int, now: Domains) -> None:
        part, had = self._parts[index], self._chosen[index]
        if not is_steadily_busy(self._view, part.guest):
            return
        self._seat(index, ())
        emptiest = sorted(
            range(len(self._domains)), key=lambda n: (round(self._share_of_others((n,)), 2), n not in now)
        )
        taken = {each for sibling in self._siblings[part.guest.uuid] for each in self._chosen[sibling]}
        best = self._fewest(index, [each for each in emptiest if each not in taken])
        gain = self._cost(part, had) - self._cost(part, best) - PIN_PRICE * (had == now)
        emptier = self._share_of_others(best) < CLEARLY * self._share_of_others(had)
        worth = best and gain > 0 and (not had or len(best) < len(had) or (len(best) == len(had) and emptier))
        self._seat(index, best if worth else had)

    def _fewest(self, index: int, emptiest: list[int]) -> Domains:
        for count in range(1, min(len(emptiest) + 1, len(self._domains))):
            for first in range(len(emptiest) - count + 1):  # domains can differ in size
                if self._holds(index, domains := tuple(sorted(emptiest[first : first + count])), 1):
                    return domains
        return ()
