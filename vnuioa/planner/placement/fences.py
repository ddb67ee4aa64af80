"""What an operator's pins and bindings leave open, for the guests that `within_pins` names."""

from typing import NamedTuple

from vnuioa.model.cpusets import CpuSet, union
from vnuioa.model.definition import EMULATOR, Definition
from vnuioa.model.plan import CpuTarget
from vnuioa.model.snapshot import Guest
from vnuioa.model.squeezing import why_squeezed
from vnuioa.model.topology import Topology


class PinFence(NamedTuple):
    cpus: CpuSet | None  # for its vCPUs. None is any
    own: bool = False  # they are dedicated to it
    homes: frozenset[int] | None = None  # for its memory
    memory_stays: str | None = None
    nothing_open: str | None = None


def fence_of(topology: Topology, guest: Guest, dedicated: CpuSet) -> PinFence:
    definition, fence = guest.definition, _for_vcpus(topology, guest, dedicated)
    bound = {binding.nodes for binding in definition.bindings}
    partly = sum(binding.memory_mib for binding in definition.bindings) < definition.memory_mib
    if bound and (len(bound) > 1 or partly or any(binding.interleaved for binding in definition.bindings)):
        why = "its numatune says where each part of its memory goes"
        return fence._replace(memory_stays=why, nothing_open=why if guest.is_new else fence.nothing_open)
    if bound:
        return fence._replace(homes=bound.pop())
    if guest.is_new and definition.allocates_at_once and (pin := definition.operator_pins.get(EMULATOR)):
        return fence._replace(homes=frozenset(topology.nodes_of(pin)))  # QEMU's main thread touches it all
    return fence


def _for_vcpus(topology: Topology, guest: Guest, dedicated: CpuSet) -> PinFence:
    definition, pins = guest.definition, guest.definition.vcpu_pins
    if not pins:
        return PinFence(guest.fence)
    pinned, within = union(pins) & topology.cpus, guest.fence or topology.cpus
    if len(pins) >= definition.vcpus and pinned <= dedicated:
        if len(topology.nodes_of(pinned)) == 1:
            return PinFence(pinned, own=True)
    elif shared_pool(definition):
        return PinFence(pinned & within)
    elif nodes := [node.id for node in topology.nodes if _holds_every_vcpu(topology, definition, node.cpus)]:
        return PinFence(topology.cpus_of(nodes) & within)
    return PinFence(guest.fence, nothing_open="its vCPUs are pinned to several nodes, which leaves nothing to choose")


def shared_pool(guest: Definition) -> CpuSet | None:
    """The one set that all its vCPUs are pinned to, as under oVirt."""
    pins = guest.vcpu_pins
    return pins[0] if len(pins) >= guest.vcpus and len({*pins}) == 1 else None


def _holds_every_vcpu(topology: Topology, guest: Definition, cpus: CpuSet) -> bool:
    groups = {group: pin & cpus for group, pin in guest.operator_pins.items()}
    return why_squeezed(guest, CpuTarget(cpus, groups), topology.cpus) is None


def inside_pins(topology: Topology, guest: Definition, target: CpuTarget, floating: CpuSet) -> CpuTarget:
    """Each pinned thread gets the part of its pin that the target holds, or else keeps the whole pin."""
    pins = {group: pin & topology.cpus or pin for group, pin in guest.operator_pins.items()}
    groups = target.groups | {group: pin & target.of(group) or pin for group, pin in pins.items()}
    if why_squeezed(guest, CpuTarget(target.default, groups), floating):
        groups |= {group: pin for group, pin in pins.items() if group.startswith("vcpu")}
    return CpuTarget(target.default, groups)
