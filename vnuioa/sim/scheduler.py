"""A model of the kernel's scheduler, which spreads each guest over the CPUs of its mask and no others."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from vnuioa.model.cpusets import CpuSet, union
from vnuioa.model.topology import Topology


class Slice(NamedTuple):
    """A part of a guest's demand, on CPUs that are equally contended."""

    node: int
    share: float
    use: float  # all the demand on those CPUs, over their capacity


class _Groups(NamedTuple):
    """The CPUs, in groups that have the same node and lie in the same masks."""

    nodes: list[int]
    capacity: dict[int, float]
    within: dict[CpuSet, tuple[int, ...]]  # the groups of each mask


@lru_cache(64)
def _groups(
    nodes: tuple[tuple[int, CpuSet], ...], cores: tuple[CpuSet, ...], masks: frozenset[CpuSet], sibling_yield: float
) -> _Groups:
    ordered, used = sorted(masks, key=sorted), union(masks)
    worth: dict[int, float] = {}
    for threads in (core & used for core in cores):
        worth |= {cpu: (1 + sibling_yield if len(threads) > 1 else 1) / len(threads) for cpu in threads}
    capacity: dict[tuple[int, tuple[bool, ...]], float] = defaultdict(float)
    for node, cpus in nodes:
        for cpu in sorted(cpus & used):
            capacity[node, tuple(cpu in mask for mask in ordered)] += worth.get(cpu, 1)
    within = {
        mask: tuple(group for group, (_, inside) in enumerate(capacity) if inside[index])
        for index, mask in enumerate(ordered)
    }
    return _Groups([node for node, _ in capacity], dict(enumerate(capacity.values())), within)


def run_on_masks(
    topology: Topology, demands: Sequence[tuple[float, CpuSet]], sibling_yield: float
) -> list[list[Slice]]:
    """Where each demand, in CPUs, is served."""
    nodes = tuple((node.id, node.cpus) for node in topology.nodes)
    groups = _groups(nodes, topology.cores, frozenset(mask for _, mask in demands), sibling_yield)
    times, use = schedule(groups.capacity, [(demand, groups.within[mask]) for demand, mask in demands])
    return [[Slice(groups.nodes[group], share, use[group]) for group, share in time.items()] for time in times]


def schedule(
    capacity: dict[int, float], guests: list[tuple[float, tuple[int, ...]]]
) -> tuple[list[dict[int, float]], dict[int, float]]:
    """Each guest's time goes to the emptiest of its groups of CPUs. Gives those shares, and each group's use."""
    load = dict.fromkeys(capacity, 0.0)
    result: list[dict[int, float]] = [{}] * len(guests)
    for index in sorted(range(len(guests)), key=lambda index: len(guests[index][1])):
        demand, groups = guests[index]
        demand = max(demand, 1e-6)
        if len(groups) == 1:
            result[index] = {groups[0]: 1.0}
            load[groups[0]] += demand
            continue
        filled = sorted(groups, key=lambda group: load[group] / capacity[group])
        while True:
            level = (demand + sum(load[group] for group in filled)) / sum(capacity[group] for group in filled)
            if level * capacity[filled[-1]] > load[filled[-1]]:
                break
            filled.pop()
        result[index] = {group: (level * capacity[group] - load[group]) / demand for group in filled}
        load |= {group: level * capacity[group] for group in filled}
    return result, {group: load[group] / capacity[group] for group in capacity}
