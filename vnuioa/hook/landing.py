"""Checks where a guest's cells have landed, and puts each one's vCPUs there."""

from vnuioa.host.memory.residency import read_cells
from vnuioa.model.affinity import shares
from vnuioa.model.definition import Definition, vcpu_group
from vnuioa.model.plan import CpuTarget
from vnuioa.model.reading import Process
from vnuioa.model.snapshot import WHOLE_CELL
from vnuioa.model.squeezing import floating_cpus, why_squeezed
from vnuioa.model.topology import Topology
from vnuioa.store.ledger import Start
from vnuioa.text import listed

MEND = "`vnuioa tune` would give each cell a node in the XML."


def after_landing(
    start: Start, guest: Definition, process: Process, target: CpuTarget, topology: Topology
) -> tuple[CpuTarget, str]:
    """With what there is to say, if a cell is not where it was meant to be."""
    cells = [shares(memory) for memory in read_cells("", process.pid, guest)]
    if len(cells) != len(start.cell_nodes) or not all(cells):
        return target, f"Where its cells landed could not be read. {MEND}"
    groups, missed = dict(target.groups), []
    for cell, memory, meant in zip(guest.cells, cells, start.cell_nodes, strict=True):
        node = max(memory, key=memory.__getitem__)
        if memory.get(meant, 0) < WHOLE_CELL:
            missed.append(f"only {memory.get(meant, 0):.0%} of cell {cell.id} landed on node {meant}")
        if node != meant and (cpus := target.default & topology.node_by_id[node].cpus):
            groups |= {group: cpus & guest.operator_pins.get(group, cpus) for group in map(vcpu_group, cell.vcpus)}
    if not missed:
        return target, ""
    followed = CpuTarget(target.default, groups)
    if why := why_squeezed(guest, followed, floating_cpus(topology, guest.fence, None)):
        return target, f"But {listed(missed)}, and its vCPUs cannot follow, as {why}. {MEND}"
    return followed, f"But {listed(missed)}, so each cell's vCPUs are where most of it is. {MEND}"
