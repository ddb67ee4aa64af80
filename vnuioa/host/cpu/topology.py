"""Reads the host's topology from sysfs."""

import os
from collections.abc import Callable

from vnuioa.errors import BadInput
from vnuioa.host import pci
from vnuioa.host.kernel_files import numbered, read_cpus, read_int, read_text
from vnuioa.host.memory.nodes import node_directory, read_hugepages, read_meminfo
from vnuioa.model.cpusets import NO_CPUS, CpuSet, parse_list
from vnuioa.model.topology import Node, Topology


def read_topology(root: str = "", *, devices: bool = True) -> Topology:
    cpu_root = f"{root}/sys/devices/system/cpu"
    if not os.path.isdir(cpu_root):
        raise BadInput(f"{root or '/'} does not hold a sysfs tree: there is no {cpu_root}")
    present = frozenset(numbered(cpu_root, "cpu"))
    online = read_online(root)
    if online is None:
        online = frozenset(cpu for cpu in present if read_int(f"{cpu_root}/cpu{cpu}/online") != 0)
    ids = numbered(f"{root}/sys/devices/system/node", "node")
    # A kernel built without NUMA has no node directory.
    nodes = tuple(_read_node(root, node, ids, online) for node in ids) or (Node(0, online, None),)
    return Topology(
        nodes=nodes,
        nics=pci.read_nics(root) if devices else (),
        functions=pci.read_functions(root) if devices else (),
        cores=_groups(online, lambda cpu: _core(f"{cpu_root}/cpu{cpu}")),
        l3_domains=_groups(online, lambda cpu: _l3_domain(f"{cpu_root}/cpu{cpu}")),
        isolated=_isolated(root) & online,
        offline=present - online,
        isolcpus=read_cpus(f"{cpu_root}/isolated") or NO_CPUS,
    )


def read_online(root: str) -> CpuSet | None:
    return read_cpus(f"{root}/sys/devices/system/cpu/online")


def _read_node(root: str, node: int, ids: list[int], online: CpuSet) -> Node:
    directory = node_directory(root, node)
    total_kib = read_meminfo(root, node).get("MemTotal")
    distances = [int(word) for word in (read_text(f"{directory}/distance") or "").split() if word.isdecimal()]
    # The columns are the online nodes. Where they do not match, a node went offline and they are the possible ones.
    columns = ids if len(distances) == len(ids) else sorted(read_cpus(f"{directory}/../possible") or ())
    row = dict(zip(columns, distances, strict=True)) if len(columns) == len(distances) else {}
    return Node(
        id=node,
        cpus=(read_cpus(f"{directory}/cpulist", f"{directory}/cpumap") or NO_CPUS) & online,
        memory_bytes=None if total_kib is None else total_kib * 1024,
        distances={other: distance for other, distance in row.items() if other in ids},
        hugepages=read_hugepages(root, node),
    )


def _groups(online: CpuSet, group_of: Callable[[int], CpuSet | None]) -> tuple[CpuSet, ...]:
    groups = []
    seen: set[int] = set()
    for cpu in sorted(online):
        if cpu not in seen and (group := group_of(cpu)):
            groups.append(group & online)
            seen |= group
    return tuple(groups)


def _core(cpu: str) -> CpuSet | None:
    return read_cpus(f"{cpu}/topology/thread_siblings_list", f"{cpu}/topology/thread_siblings")


def _l3_domain(cpu: str) -> CpuSet | None:
    for index in reversed(numbered(f"{cpu}/cache", "index")):
        cache = f"{cpu}/cache/index{index}"
        if read_int(f"{cache}/level") == 3:
            return read_cpus(f"{cache}/shared_cpu_list", f"{cache}/shared_cpu_map")
    return None


def _isolated(root: str) -> CpuSet:
    """CPUs that the operator set aside with isolcpus or nohz_full."""
    cpus = NO_CPUS.union(
        *(read_cpus(f"{root}/sys/devices/system/cpu/{name}") or NO_CPUS for name in ("isolated", "nohz_full"))
    )
    for word in (read_text(f"{root}/proc/cmdline") or "").split():
        key, _, value = word.partition("=")
        if key in ("isolcpus", "nohz_full"):
            items = value.split(",")
            flags = {item for item in items if item[:1].isalpha()}
            if flags == {"managed_irq"}:  # this steers interrupts only
                continue
            try:
                cpus |= parse_list(",".join(item for item in items if item not in flags))
            except ValueError:
                continue  # the kernel's stride syntax; sysfs has the result
    return cpus
