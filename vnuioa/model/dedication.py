"""The CPUs that operators' pins set aside for single guests. Any other pin is load on shared CPUs."""

from collections import Counter
from collections.abc import Sequence

from vnuioa.model.cpusets import NO_CPUS, CpuSet
from vnuioa.model.definition import Definition
from vnuioa.model.topology import Topology


def dedicated_cpus(topology: Topology, guests: Sequence[Definition]) -> CpuSet:
    if not any(guest.operator_pins for guest in guests):
        return NO_CPUS
    claims = Counter(cpus for guest in guests for cpus in _claims(guest))
    dedicated: set[int] = set()
    for guest in guests:
        for cpus, vcpus in Counter(guest.vcpu_pins).items():
            one_core = cpus <= topology.with_siblings(frozenset(sorted(cpus)[:1]))
            if one_core or (len(cpus) <= vcpus and not _overlaps_another(cpus, _claims(guest), claims)):
                dedicated |= cpus
    return frozenset(dedicated)


def _claims(guest: Definition) -> set[CpuSet]:
    return {*guest.operator_pins.values(), *([guest.fence] if guest.fence else [])}


def _overlaps_another(cpus: CpuSet, own: set[CpuSet], claims: Counter[CpuSet]) -> bool:
    return any(guests > (claim in own) and not claim.isdisjoint(cpus) for claim, guests in claims.items())
