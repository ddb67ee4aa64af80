"""Says, in an operator's terms, why a guest is where the plan puts it."""

from collections.abc import Mapping

from vnuioa.model.affinity import main_device
from vnuioa.model.cpusets import format_list
from vnuioa.model.definition import ORDINARY
from vnuioa.model.plan import Placement
from vnuioa.model.rules import RuleResult
from vnuioa.model.snapshot import ASSUMED, Device, Guest
from vnuioa.planner.placement.candidates import needed_mib
from vnuioa.planner.placement.cells import vcpu_targets
from vnuioa.planner.placement.tally import Tally
from vnuioa.planner.placement.targets import actions_for, completed
from vnuioa.planner.placement.view import HostView, pinning_device
from vnuioa.planner.placement.wishes import Wish
from vnuioa.text import counted, node_names, size


def left_alone(view: HostView, guest: Guest, rules: Mapping[Wish, RuleResult]) -> str:
    device = main_device(guest, view.snapshot.devices)
    remote = device and view.is_intensive(guest) and guest.own_memory and guest.own_memory.keys() != {device.node}
    aside = f" Its I/O is remote: {device.label} is on node {device.node}." if device and remote else ""
    broken = "".join(f" {result.sentence}" for result in rules.values() if not result.kept)
    return f"Left alone: {view.left_alone[guest.uuid]}.{aside}{broken}"


def placed(view: HostView, tally: Tally, guest: Guest, spot: Placement, rules: Mapping[Wish, RuleResult]) -> str:
    """`tally` holds the whole plan, this guest included."""
    device = main_device(guest, view.snapshot.devices)
    what = _what(view, guest, spot)
    # However quiet it is now, an operator will want to know why a guest with a VF is away from it.
    stranded = device and device.node not in spot.memory_mib and (guest.memory_pinned or guest.start_reason)
    cause = _deciding(rules, guest, device)
    asked = f"{cause.rule} asks for {cause.words}" if cause else None
    if (
        device
        and device.node is not None
        and (view.is_intensive(guest) or guest.is_new or stranded or view.priority(guest) > 0)
    ):
        if device.node in spot.memory_mib and device.node in spot.cpu_nodes:
            sentence = f"{what}, beside {device.label}{_carrying(guest, device)}{_demand(view, guest)}."
            cause = None
        else:
            obstacle = asked or _obstacle(view, tally, guest, spot, device, device.node)
            sentence = f"{what}, although {device.label} is on node {device.node}: {obstacle}."
            sentence += f" When it started: {guest.start_reason}" if guest.start_reason else ""
            sentence += _remedy(guest)
    else:
        sentence = f"{what}, as {asked}." if asked else f"{what}{_without_pull(view, guest, spot)}."
    sentence += (
        _width(view, guest, spot) + _cold(guest, spot) + _fenced(view, guest) + _demoted(guest) + _doubt(view, guest)
    )
    return sentence + "".join(f" {result.sentence}" for wish, result in rules.items() if wish != cause)


def _deciding(rules: Mapping[Wish, RuleResult], guest: Guest, device: Device | None) -> Wish | None:
    """The first wish that is kept, and that could be what moves the guest or keeps it from its device."""
    for wish, result in rules.items():
        otherwise = {*guest.own_memory, device.node if device else None}
        bars = wish.asks == "nodes" and not otherwise <= wish.nodes
        if result.kept and (bars or len(wish.members) > 1):
            return wish
    return None


def _fenced(view: HostView, guest: Guest) -> str:
    if guest.uuid in view.cores:
        return f" Its cores are CPUs {format_list(view.cores[guest.uuid])}."
    return " It is placed within its operator's pins." if guest.uuid in view.pin_fences else ""


def _yields_to(view: HostView, guest: Guest, node: int) -> str:
    """The rule that gives the place to others, if there is one."""
    if wish := view.wants(guest, "low"):
        return f", and {wish.rule} lets others go first"
    for other in view.managed:
        wish, device = view.wants(other, "high"), main_device(other, view.snapshot.devices)
        if wish and device and device.node == node and view.priority(other) > view.priority(guest):
            return f", and {wish.rule} lets {other.name} go first"
    return ""


def _cold(guest: Guest, spot: Placement) -> str:
    if guest.heat is None or spot.untouched or len(spot.cpu_nodes) > 1:
        return ""
    left = {node: mib for node, mib in spot.memory_mib.items() if node not in spot.cpu_nodes}
    if not left or guest.memory_pinned:
        return ""
    return f" The {size(sum(left.values()))} on {node_names(left)} is accessed too little for a move to pay."


def _demoted(guest: Guest) -> str:
    mib = sum(guest.resident_mib[node] for node in guest.demoted)
    return f" The {size(mib)} on {node_names(guest.demoted)}, without CPUs, is the kernel's to move." if mib else ""


def _carrying(guest: Guest, device: Device) -> str:
    only_disks = device.kind == "nic" and all(link.storage for link in guest.links if link.device == device.name)
    return ", which carries its disks" if only_disks else ""


def _doubt(view: HostView, guest: Guest) -> str:
    doubt = next((link.doubt for link in guest.links if link.doubt and link.events_per_s != 0), None)
    return f" Its NIC is in doubt: {doubt}. `uplinks` can name it." if doubt and view.is_intensive(guest) else ""


def _remedy(guest: Guest) -> str:
    if not guest.memory_pinned:
        return ""
    otherwise = guest.definition.other_pinning_device or guest.definition.confidential
    only_vfs = not otherwise and not any(link.passed_device for link in guest.links)
    if only_vfs and any(interface.standby for interface in guest.definition.interfaces):
        return " `vnuioa rehome` can move it."
    return "" if guest.start_reason else " With the hook installed, it is placed at its next start."


def _what(view: HostView, guest: Guest, spot: Placement) -> str:
    where = node_names(spot.cpu_nodes)
    if guest.is_new:
        return f"Starts on {where}"
    same_nodes = spot.cpu_nodes == view.cpu_nodes_now(guest)
    if spot.moves(guest):
        memory, homes = (
            "Its hot memory" if spot.hot_only else "Its memory",
            spot.cpu_nodes if spot.hot_only else spot.memory_mib,
        )
        if same_nodes:
            return f"{memory} moves to {node_names(homes)}"
        if spot.hot_only or {*homes} != {*spot.cpu_nodes}:
            return f"{memory} moves to {node_names(homes)} and its vCPUs to {where}"
        return f"Moves to {where}"
    if same_nodes:
        repinned = actions_for(guest, spot, completed(view, guest, spot).cpus)
        return f"Its threads get other CPUs on {where}" if repinned else f"Stays on {where}"
    return f"Its vCPUs {'join its memory on' if {*spot.cpu_nodes} == {*spot.memory_mib} else 'move to'} {where}"


def _demand(view: HostView, guest: Guest) -> str:
    rate = guest.events_per_s
    if rate is not None and rate > view.settings.io_threshold and all(link.source != ASSUMED for link in guest.links):
        when = "when it last ran, it" if guest.is_recalled else "it has lately"
        return f": {when} averaged {rate:,.0f} I/O events a second"
    return f": a {pinning_device(guest)} will pin its memory there" if view.is_intensive(guest) else ""


def lack_on(view: HostView, tally: Tally, guest: Guest, spot: Placement, node: int) -> str | None:
    """Why the node cannot hold the guest at all. `tally` has the guest in this spot."""
    if not view.topology.node_by_id[node].cpus:
        return "that node has no CPUs"
    if node not in view.allowed.get(guest.uuid, {node}):
        return "a rule or an order keeps it elsewhere"
    if guest.uuid in view.pin_fences and not (node in view.cpus_for(guest) and node in view.homes(guest)):
        return "its operator's pins keep it elsewhere"
    if node not in view.cpus_for(guest):
        fenced = guest.fence is not None and guest.fence.isdisjoint(view.topology.node_by_id[node].cpus)
        return (
            "its cpuset has no CPU there" if fenced else "its CPUs are reserved, isolated, polling or pinned to others"
        )
    if not view.total.get((node, guest.page_kib)):
        return f"that node has no {'memory' if guest.page_kib == ORDINARY else 'hugepages of its size'}"
    if not guest.may_have_memory_on(node):
        return "its cgroup's cpuset.mems allows no memory there"
    more_mib = needed_mib(guest) + view.overhead_mib(guest) - spot.memory_mib.get(node, 0)
    room = max(tally.room(node, guest), 0)
    kept = view.kept((node, guest.page_kib))
    aside = f"; {size(kept)} is kept for guests that are bound there or due to start" if kept else ""
    if room < more_mib and guest.definition.page_mib:
        return f"that node lacks the hugepages or the ordinary memory for {size(more_mib - room)} of it{aside}"
    if room < more_mib and guest.page_kib != ORDINARY:
        have, need = (mib * 1024 // guest.page_kib for mib in (room, more_mib))
        return f"that node has {have} free hugepages, {need - have} short of the {need} needed{aside}"
    if room < more_mib:
        return f"that node has room for {size(room)} of the {size(more_mib)} needed{aside}"
    if (width := len(view.cpus_for(guest)[node])) < view.least_cpus(guest):
        return f"that node has {counted(width, 'CPU')} for its {guest.definition.vcpus} vCPUs"
    return None


def _obstacle(view: HostView, tally: Tally, guest: Guest, spot: Placement, device: Device, node: int) -> str:
    if why := view.why_memory_stays(guest) or lack_on(view, tally, guest, spot, node):
        return why
    more_mib = needed_mib(guest) + view.overhead_mib(guest) - spot.memory_mib.get(node, 0)
    more_load = guest.load * (1 - view.cpu_shares(guest, spot.cpu_nodes).get(node, 0))
    cpu = tally.cpu_share(node, more_load)
    memory = tally.memory_share(node, more_mib) if guest.page_kib == ORDINARY else 0
    if max(cpu, memory) > view.settings.overload:
        crowded = f"{max(cpu, memory):.0%} of its {'CPUs' if cpu >= memory else 'memory'}"
        return f"it would take that node to {crowded}{_yields_to(view, guest, node) if view.wishes else ''}"
    if guest.load > view.capacity_for(guest)[node]:
        return f"it needs {guest.load:.1f} CPUs, more than it may use there"
    if not view.is_intensive(guest) and not guest.is_new:
        return "it does too little I/O to be moved"
    if len({link.device for link in guest.links}) > 1:
        return f"its other {'NICs' if all(link.network for link in guest.links) else 'devices'} draw it here"
    if node in spot.cpu_nodes:
        return "too few of its accesses are remote for its memory to follow"
    return f"moving {size(more_mib)} would cost more than being closer to {device.label} would gain"


def _without_pull(view: HostView, guest: Guest, spot: Placement) -> str:
    """The rest of the sentence for a guest that no device draws."""
    memory = guest.own_memory
    if guest.is_new:
        return ", where there is most room"
    if spot.moves(guest):
        gathers = len(memory) > len(spot.memory_mib) and spot.memory_mib.keys() <= memory.keys()
        if spot.cell_nodes or spot.hot_only or gathers or {*spot.memory_mib} == {*view.cpu_nodes_now(guest)}:
            return ", so that its vCPUs and memory are together"
        return f", to make room on {node_names(memory)}"
    if len(view.topology.nodes) == 1:
        return ", the host's only one"
    if view.is_intensive(guest):
        named = [link.device for link in guest.links if link.device]
        return (
            f": the node of {named[0]} is unknown; `nic_nodes` can name it"
            if named
            else f": no NIC was found behind its {'interfaces' if any(k.network for k in guest.links) else 'disks'}"
        )
    if view.is_quiet(guest):
        return ": it is idle, so a move would gain nothing"
    if not guest.links:
        return ": it has no NIC to be near"
    if guest.events_per_s is None:
        return ": its I/O rate is not known"
    device = main_device(guest, view.snapshot.devices)
    noun = device.noun if device else "NIC" if any(link.network for link in guest.links) else "storage"
    return f": its {guest.events_per_s:,.0f} I/O events a second are too few to draw it to its {noun}"


def _width(view: HostView, guest: Guest, spot: Placement) -> str:
    if spot.cpus.default:
        count = len(view.topology.l3_of(spot.cpus.default))
        domains = "one L3 domain" if count == 1 else f"{count} L3 domains"
        own = " Each of its cells has its own." + _unaware(guest) if spot.cpus.groups else ""
        return f" It is kept in {domains}, CPUs {format_list(spot.cpus.default)}.{own}"
    if not spot.untouched and vcpu_targets(view, guest, spot):
        return " Each of its NUMA cells is whole on a node, with its vCPUs." + _unaware(guest)
    if spot.untouched or len(spot.cpu_nodes) < 2:
        return ""
    if extra := {*spot.cpu_nodes} - {*view.with_enough_cpus(guest, view.cpu_nodes_near(guest, spot.memory_mib))}:
        return f" It borrows CPUs on {node_names(extra)}, as its own are full and its memory cannot follow."
    if all(
        len(view.cpus_for(guest)[node]) < view.least_cpus(guest) for node in spot.memory_mib.keys() & spot.cpu_nodes
    ):
        return f" Its {guest.definition.vcpus} vCPUs need the CPUs of more than one node."
    return " No one node has room for it." if spot.memory_mib != guest.own_memory else ""


def _unaware(guest: Guest) -> str:
    blind = any(link.device and link.cell is None and link.attach != "virtio" for link in guest.links)
    return " It cannot see which cell each device is on; `vnuioa tune` would show it." if blind else ""
