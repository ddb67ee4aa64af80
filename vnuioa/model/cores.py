"""Whole cores for one guest."""

from vnuioa.model.cpusets import NO_CPUS, CpuSet
from vnuioa.model.snapshot import Guest
from vnuioa.model.topology import Topology


def whole_cores(topology: Topology, cpus: CpuSet) -> list[CpuSet]:
    cores = {topology.with_siblings(frozenset({cpu})) for cpu in cpus}
    return sorted((core for core in cores if core <= cpus), key=min)


def has_own_cores(topology: Topology, guest: Guest) -> bool:
    """Whether its vCPUs are kept to as few whole cores as hold them."""
    cpus, nodes = guest.vcpu_cpus, topology.nodes_of(guest.vcpu_cpus)
    if not cpus or topology.with_siblings(cpus) != cpus or any(topology.node_by_id[n].cpus <= cpus for n in nodes):
        return False
    threads = len(topology.with_siblings(frozenset({min(cpus)})))
    return guest.definition.vcpus <= len(cpus) < guest.definition.vcpus + threads * len(nodes)


def pick_cores(topology: Topology, free: CpuSet, count: int, had: CpuSet = NO_CPUS) -> list[CpuSet] | None:
    """Cores with this many CPUs, if there are enough.

    Those that the guest had come first, then the fullest L3 domain that holds it. The lowest CPUs are the host's.
    """
    cores = whole_cores(topology, free)
    domains = [domain & free for domain in topology.l3_domains if len(domain & free) >= count]
    domain = min(domains, key=lambda cpus: (len(cpus), -max(cpus)), default=free)
    picked: list[CpuSet] = []
    for core in sorted(cores, key=lambda core: (core.isdisjoint(had), not core <= domain, -min(core))):
        if sum(map(len, picked)) < count:
            picked.append(core)
    return sorted(picked, key=min) if sum(map(len, picked)) >= count else None
