"""Guests with NUMA cells of their own. Each cell's vCPUs and memory share a node, and each cell has its own."""

from collections import Counter
from collections.abc import Iterator, Mapping

from vnuioa.model.cpusets import CpuSet, union
from vnuioa.model.definition import vcpu_group
from vnuioa.model.plan import CpuTarget, Placement
from vnuioa.model.snapshot import Guest
from vnuioa.model.squeezing import why_squeezed
from vnuioa.planner.placement.view import HostView


def has_cells(guest: Guest) -> bool:
    """Whether it has cells that we can place. RAM that is allocated all at once follows no vCPU as it starts."""
    definition = guest.definition
    if not all(cell.vcpus for cell in definition.cells):  # a node of its own would be far from every vCPU
        return False
    if guest.is_new:
        at_once = definition.memory_pinned or definition.hugepage_kib or definition.preallocated
        return len(definition.cells) > 1 and not at_once
    return len(guest.cell_mib) > 1 and all(guest.cell_mib)


def as_it_lies(view: HostView, guest: Guest) -> Placement | None:
    """Each cell's vCPUs with its memory, if every cell is whole."""
    homes = guest.cell_homes
    if homes is None or not {*homes} <= view.cpus_for(guest).keys():
        return None
    return Placement(view.with_enough_cpus(guest, tuple(sorted({*homes}))), guest.own_memory, cell_nodes=homes)


def cell_per_node(view: HostView, guest: Guest, room: Mapping[int, int]) -> Iterator[Placement]:
    """From each node outwards, as many nodes as it has cells."""
    nodes = [node for node in room if node in view.cpus_for(guest)]
    cells = guest.definition.cells
    sizes = [cell.memory_mib for cell in cells] if guest.is_new else [sum(mib.values()) for mib in guest.own_cells]
    total = guest.definition.memory_mib if guest.is_new else sum(guest.own_memory.values())
    sets = {
        tuple(sorted(sorted(nodes, key=lambda node: view.topology.distance(first, node))[: len(cells)]))
        for first in nodes
    }
    for chosen in sorted(sets):
        homes = _assign(guest, chosen)
        memory: Counter[int] = Counter()
        for node, size in zip(homes, sizes, strict=True):
            memory[node] += size * total // max(sum(sizes), 1)
        memory[homes[0]] += total - memory.total()
        if all(mib + view.overhead_mib(guest) <= room[node] for node, mib in memory.items()):
            cpu_nodes = view.with_enough_cpus(guest, chosen)
            yield Placement(cpu_nodes, dict(sorted((+memory).items())), cell_nodes=homes)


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


def vcpu_targets(view: HostView, guest: Guest, spot: Placement) -> dict[str, CpuSet]:
    usable = view.cpus_for(guest)
    if len({*spot.cell_nodes}) < 2 or {*spot.cell_nodes} != {*spot.cpu_nodes}:
        return {}
    cells = zip(guest.definition.cells, spot.cell_nodes, strict=True)
    groups = {vcpu_group(vcpu): usable[node] for cell, node in cells for vcpu in sorted(cell.vcpus)}
    target = CpuTarget(union(usable[node] for node in spot.cpu_nodes), groups)
    # A cell with more vCPUs than its node has CPUs makes them all share the nodes.
    return {} if why_squeezed(guest.definition.vcpus, target, view.floating(guest)) else groups
