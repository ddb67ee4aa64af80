"""Guests with NUMA cells of their own. Each cell's vCPUs and memory share a node, and each cell has its own."""

from collections import Counter
from collections.abc import Iterator, Mapping

from vnuioa.model.affinity import shares
from vnuioa.model.cpusets import CpuSet, union
from vnuioa.model.definition import vcpu_group
from vnuioa.model.plan import CpuTarget
from vnuioa.model.snapshot import Guest
from vnuioa.model.squeezing import why_squeezed
from vnuioa.planner.placement.view import Site, Spot, is_new, own_memory, without_demoted

WHOLE = 0.9  # the share of a cell that must be on one node for the cell to count as there; it is sampled


def has_cells(guest: Guest) -> bool:
    """Whether it has cells that we can place. RAM that is allocated all at once follows no vCPU as it starts."""
    definition = guest.definition
    if not all(cell.vcpus for cell in definition.cells):  # a node of its own would be far from every vCPU
        return False
    if is_new(guest):
        at_once = definition.memory_pinned or definition.hugepage_kib or definition.preallocated
        return len(definition.cells) > 1 and not at_once
    return len(guest.cell_mib) > 1 and all(guest.cell_mib)


def own_cells(guest: Guest) -> list[dict[int, int]]:
    return [without_demoted(guest, memory) for memory in guest.cell_mib]


def cell_homes(guest: Guest) -> tuple[int, ...] | None:
    """The node of each cell's memory, or None if some cell is split."""
    homes = []
    for memory in own_cells(guest):
        node = next((node for node, share in shares(memory).items() if share >= WHOLE), None)
        if node is None:
            return None
        homes.append(node)
    return tuple(homes)


def as_it_lies(site: Site, guest: Guest) -> Spot | None:
    """Each cell's vCPUs with its memory, if every cell is whole."""
    homes = cell_homes(guest)
    if homes is None or not {*homes} <= site.cpus_for(guest).keys():
        return None
    return Spot(site.with_enough_cpus(guest, tuple(sorted({*homes}))), own_memory(guest), cell_nodes=homes)


def cell_per_node(site: Site, guest: Guest, room: Mapping[int, int]) -> Iterator[Spot]:
    """From each node outwards, as many nodes as it has cells."""
    nodes = [node for node in room if node in site.cpus_for(guest)]
    cells = guest.definition.cells
    sizes = [cell.memory_mib for cell in cells] if is_new(guest) else [sum(mib.values()) for mib in own_cells(guest)]
    total = guest.definition.memory_mib if is_new(guest) else sum(own_memory(guest).values())
    sets = {
        tuple(sorted(sorted(nodes, key=lambda node: site.topology.distance(first, node))[: len(cells)]))
        for first in nodes
    }
    for chosen in sorted(sets):
        homes = _assign(guest, chosen)
        memory: Counter[int] = Counter()
        for node, size in zip(homes, sizes, strict=True):
            memory[node] += size * total // max(sum(sizes), 1)
        memory[homes[0]] += total - memory.total()
        if all(mib + site.overhead_mib(guest) <= room[node] for node, mib in memory.items()):
            cpu_nodes = site.with_enough_cpus(guest, chosen)
            yield Spot(cpu_nodes, dict(sorted((+memory).items())), cell_nodes=homes, shuffled=not is_new(guest))


def _assign(guest: Guest, nodes: tuple[int, ...]) -> tuple[int, ...]:
    """Cells stay where most of them is, as far as that spreads them evenly."""
    count = len(guest.definition.cells)
    places = [nodes[index % len(nodes)] for index in range(count)]
    memory = guest.cell_mib or ({},) * count
    pairs = sorted((-memory[cell].get(node, 0), cell, node) for cell in range(count) for node in nodes)
    homes: dict[int, int] = {}
    for _, cell, node in pairs:
        if cell not in homes and node in places:
            homes[cell] = node
            places.remove(node)
    return tuple(homes[cell] for cell in range(count))


def vcpu_targets(site: Site, guest: Guest, spot: Spot) -> dict[str, CpuSet]:
    usable = site.cpus_for(guest)
    if len({*spot.cell_nodes}) < 2 or {*spot.cell_nodes} != {*spot.cpu_nodes}:
        return {}
    cells = zip(guest.definition.cells, spot.cell_nodes, strict=True)
    groups = {vcpu_group(vcpu): usable[node] for cell, node in cells for vcpu in sorted(cell.vcpus)}
    target = CpuTarget(union(usable[node] for node in spot.cpu_nodes), groups)
    # A cell with more vCPUs than its node has CPUs makes them all share the nodes.
    return {} if why_squeezed(guest.definition.vcpus, target, site.floating(guest)) else groups
