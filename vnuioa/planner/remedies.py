"""Whether placement is a guest's trouble, what blocks a better place, and what the operator can do about it."""

from msgspec import Struct

from vnuioa.model.affinity import affinities, main_device, remote_events_per_s
from vnuioa.model.plan import Plan
from vnuioa.model.reading import SETTLED_STATES
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Device, Guest, Snapshot
from vnuioa.model.squeezing import WAIT_CPUS, WAIT_SHARE
from vnuioa.planner.alternatives import Alternative
from vnuioa.planner.placement.rehoming import OTHER_DEVICE, has_other_device, why_impossible, why_unsafe
from vnuioa.planner.placement.view import QUIET_LOAD
from vnuioa.text import is_plain_word, listed

NEGLIGIBLE_SHARE = 0.1
ASTRAY_SHARE = 0.25  # of a guest's memory; a little spills from any node


class Circumstances(Struct, frozen=True):
    """What a snapshot does not hold."""

    mode: str
    daemon: bool
    hook: bool
    config: str  # its path
    pause: str | None = None  # why this guest is paused
    host_paused: bool = False
    program: str = "vnuioa"  # as it must be typed to read the same configuration


class Remedy(Struct, frozen=True):
    blocker: str | None
    advice: str
    command: str | None = None


def passed_through(snapshot: Snapshot, guest: Guest) -> list[Device]:
    """The devices behind its VFs, and the drives and GPUs that it drives itself, where their node is known."""
    names = dict.fromkeys(link.device for link in guest.links if link.attach != "virtio" and link.weight)
    return [snapshot.devices[name] for name in names if name and snapshot.devices[name].node is not None]


def stranded_memory(snapshot: Snapshot, guest: Guest) -> dict[int, int]:
    """By node, what is pinned away from all of those devices. Empty if that is too little to matter."""
    homes, memory = {device.node for device in passed_through(snapshot, guest)}, guest.own_memory
    away = {node: mib for node, mib in memory.items() if node not in homes}
    # A guest with cells of its own is meant to span nodes.
    spans = len(guest.definition.cells) > 1 and away != memory
    astray = guest.memory_pinned and homes and not spans and sum(away.values()) > ASTRAY_SHARE * sum(memory.values())
    return away if astray else {}


def io_trouble(snapshot: Snapshot, guest: Guest, *, intensive: bool) -> str | None:
    """How it is too far from its I/O, if it is."""
    share = (remote_events_per_s(guest, snapshot.devices) or 0) / (guest.events_per_s or 1)
    if intensive and share > NEGLIGIBLE_SHARE:
        return f"{share:.0%} of its I/O is remote"
    # The host sees no traffic to a passed-through drive or GPU, so only the distance can be judged.
    unseen = {link.device for link in guest.links if link.passed_device and link.events_per_s is None}
    device = main_device(guest, snapshot.devices) if unseen else None
    if device and device.name in unseen and stranded_memory(snapshot, guest):
        return f"its memory is pinned away from {device.label}"
    return None


def troubles(snapshot: Snapshot, settings: Settings, guest: Guest) -> list[str]:
    """What is wrong with where it is."""
    far = io_trouble(snapshot, guest, intensive=guest.io_intensive(settings.io_threshold))
    found, local = [far] if far else [], affinities(guest, snapshot.devices).local
    if local is not None and 1 - local > NEGLIGIBLE_SHARE and guest.load >= QUIET_LOAD:
        found.append(f"{1 - local:.0%} of its memory accesses are remote")
    if (guest.cpu_wait or 0) > max(WAIT_CPUS, WAIT_SHARE * guest.load):
        found.append(f"its vCPUs wait for a CPU {(guest.cpu_wait or 0) / guest.load:.0%} of the time")
    return found


def verdict(snapshot: Snapshot, settings: Settings, guest: Guest) -> str:
    if found := troubles(snapshot, settings, guest):
        return f"Placement may be slowing it: {listed(found)} (estimated)."
    if guest.links and remote_events_per_s(guest, snapshot.devices) is None:
        return "Its memory and CPUs are no trouble, but whether its I/O is remote is not known."
    return "Placement is not slowing it."


def remedy(
    snapshot: Snapshot, settings: Settings, plan: Plan, guest: Guest, options: list[Alternative], host: Circumstances
) -> Remedy | None:
    """None if there is nothing to put right."""
    name = guest.name if is_plain_word(guest.name) else guest.uuid
    pending = guest.uuid in plan.pending()
    if not pending and (unknown := _unknown(snapshot, guest, host)):
        return unknown
    if not pending and not troubles(snapshot, settings, guest):
        return None
    if theirs := _not_ours(settings, guest, name, host):
        return theirs
    if shortage := next((target.cpu_shortage for target in plan.vms if target.uuid == guest.uuid), ""):
        return Remedy(shortage, "Set fewer CPUs aside with reserved_cpus, nohz_full or pins, or give it fewer vCPUs")
    nic = main_device(guest, snapshot.devices)
    there = next((option for option in options if nic and option.node == nic.node), None)
    astray = there is not None and guest.resident_mib.get(there.node or 0, 0) < sum(guest.resident_mib.values()) / 2
    if there and astray and guest.memory_pinned and not there.obstacle:
        return for_pinned_memory(guest, name, host)
    if pending:
        return _for_pending(host)
    if nic and there and astray and there.obstacle:
        by_interface = any(link.network and link.device == nic.name for link in guest.links)
        instead = (
            "attach the guest to" if by_interface else "give the guest" if nic.kind == "gpu" else "serve its disks from"
        )
        advice = f"Make room on node {there.node}, or {instead} a {nic.noun} on its own node"
        blocker = f"node {there.node} cannot take it, since {there.obstacle}"
        return Remedy(blocker, advice, f"{host.program} rails" if nic.kind == "nic" else None)
    priced = [option.cost.total for option in options if option.cost]
    if priced and min(priced) < priced[0] / 2:
        blocker = "vNUIOA is holding back, for the reason above, or the other guests would lose more than it gains"
        command = f"{host.program} pause {name} && sleep 3 && {host.program} resume {name}"
        return Remedy(blocker, "To end a rest after a move", command)
    return Remedy("no node would be clearly better", "Only less load on this host, or a smaller guest, would help")


def _unknown(snapshot: Snapshot, guest: Guest, host: Circumstances) -> Remedy | None:
    for link in guest.links:
        if link.events_per_s != 0 and (link.doubt or link.device is None):
            return Remedy(link.doubt or "its NIC is not known", f"Name its NIC under [uplinks] in {host.config}")
        if link.device and snapshot.devices[link.device].node is None:
            device = snapshot.devices[link.device]
            blocker, advice = f"the node of {device.label} is not known", f"Name it under [nic_nodes] in {host.config}"
            if device.kind != "nic":
                return Remedy(blocker, advice)
            return Remedy(blocker, f"{advice}, or measure it", f"{host.program} calibrate")
    return None


def _not_ours(settings: Settings, guest: Guest, name: str, host: Circumstances) -> Remedy | None:
    definition = guest.definition
    if definition.operator_pinned and definition.cloud_manager:
        return Remedy(f"{definition.cloud_manager} pinned it", f"Change its pinning in {definition.cloud_manager}")
    if definition.operator_pinned:
        advice = "Change or remove its <cputune> pins and <numatune>, then restart it"
        return Remedy("its operator pinned it", advice, f"virsh edit {name}")
    if why := settings.why_excluded(definition):
        return Remedy(why, f"Include it in {host.config} or in its metadata")
    if host.pause:
        return Remedy(host.pause, "Hand it back", f"{host.program} resume" + f" {name}" * (not host.host_paused))
    if guest.state not in SETTLED_STATES and guest.process:
        return Remedy(f"it is {guest.state}", "It is placed once that is over")
    return None


def why_restart(guest: Guest) -> str | None:
    """Why not even a forced `rehome` can move its pinned memory."""
    return why_impossible(guest.definition) or (OTHER_DEVICE if has_other_device(guest) else None)


def for_pinned_memory(guest: Guest, name: str, host: Circumstances) -> Remedy:
    blocker = "a device pins its RAM, and Linux cannot move pinned memory"
    if not (why_restart(guest) or why_unsafe(guest.definition)):
        return Remedy(blocker, "Its standby can carry the traffic while the VF is out", f"{host.program} rehome {name}")
    if not host.hook:
        return Remedy(blocker, "Install the hook, then stop and start the guest", f"{host.program} setup")
    if host.mode not in ("active", "start-only"):
        return Remedy(blocker, f'Set mode = "start-only" or "active" in {host.config}, then stop and start the guest')
    if manager := guest.definition.cloud_manager:
        return Remedy(blocker, f"Stop and start it through {manager}, and the hook places it")
    return Remedy(blocker, "Stop it, and the hook places it when it is started again", f"virsh shutdown {name}")


def _for_pending(host: Circumstances) -> Remedy:
    if host.mode != "active":
        then = "systemctl reload vnuioa" if host.daemon else f"{host.program} apply"
        return Remedy(f"the mode is {host.mode}", f'Set mode = "active" in {host.config}, and then', then)
    if host.daemon:
        return Remedy(None, "The daemon is about to put it right")
    return Remedy("no daemon is running", "Carry out the plan", f"{host.program} apply")
