"""Whole cores for one guest."""

import math

from vnuioa.model.cpusets import NO_CPUS, CpuSet
from vnuioa.model.snapshot import Guest
from vnuioa.model.topology import Topology

KEPT_SURPLUS = 1.5  # a guest keeps this many times the cores that it needs, so that noise takes none away


def whole_cores(topology: Topology, cpus: CpuSet) -> list[CpuSet]:
    cores = {topology.with_siblings(frozenset({cpu})) for cpu in cpus}
    return sorted((core for core in cores if core <= cpus), key=min)


def has_own_cores(topology: Topology, guest: Guest) -> bool:
    """Whether its vCPUs are kept to whole cores, with at least a CPU and at most a core for each."""
    cpus, nodes = guest.vcpu_cpus, topology.nodes_of(guest.vcpu_cpus)
    if not cpus or topology.with_siblings(cpus) != cpus or any(topology.node_by_id[n].cpus <= cpus for n in nodes):
        return False
    vcpus = guest.definition.vcpus
    return vcpus <= len(cpus) and topology.core_count(cpus) < vcpus + len(nodes)


def cores_needed(guest: Guest, overload: float) -> float:
    """The cores that a guest needs so that its threads share none, also in its bursts."""
    if guest.cpu_load is None:
        return guest.load
    # Without that headroom, a guest whose peak is not known would be short whenever it passed its mean.
    with_headroom = min(guest.load / overload, max(guest.definition.vcpus, guest.load))
    return max(guest.peak, with_headroom)


def dedicated_cpu_count(topology: Topology, guest: Guest, overload: float) -> int:
    """The CPUs that a guest with cores of its own is to have: one for each vCPU at least, and its load in cores."""
    vcpus, cpus_per_core = guest.definition.vcpus, len(topology.cpus) / topology.core_count(topology.cpus)
    cores = vcpus if guest.spills_often else min(math.ceil(cores_needed(guest, overload) - 1e-9), vcpus)
    wanted = max(vcpus, math.ceil(cores * cpus_per_core))
    had = len(guest.vcpu_cpus) if has_own_cores(topology, guest) else 0
    return had if wanted <= had <= KEPT_SURPLUS * wanted else wanted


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
