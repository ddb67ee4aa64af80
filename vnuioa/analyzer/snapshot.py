"""Puts the tables together."""

from collections.abc import Mapping

from msgspec.structs import replace

from vnuioa.analyzer.accesses import vna_of
from vnuioa.analyzer.disks import disk_links, drive_loads, uses_of
from vnuioa.analyzer.io_rate import links_of, rate
from vnuioa.analyzer.latency import describe_drive, describe_nic, describe_passed
from vnuioa.analyzer.storage_links import passed_links, remote_links
from vnuioa.model.affinity import shares
from vnuioa.model.bindings import with_bindings
from vnuioa.model.cpusets import CpuSet
from vnuioa.model.promises import promised_uuids, with_promises
from vnuioa.model.reading import GuestReading, NodeReading, Reading
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, NodeLoad, Snapshot
from vnuioa.model.topology import Topology

STRAY_SHARE = 0.02


def analyze(before: Reading, after: Reading, settings: Settings) -> Snapshot:
    seconds = max(after.time - before.time, 1e-3)
    topology = after.topology
    earlier = {guest.process: guest for guest in before.guests}
    nics = {nic.name: nic for nic in after.irq_nics}
    nics |= {nic.name: nic for guest in after.guests for nic in guest.nics}
    nics |= {nic.name: nic for nic in topology.nics}
    guests = [_guest(earlier.get(now.process), now, seconds, topology) for now in after.guests]
    past = before.nodes if before is not after else {}  # one reading tells nothing of CPU use, not that there is none
    polling: dict[int, float] = {}  # CPUs, by node
    for now, guest in zip(after.guests, guests, strict=True):
        cpus = _polling_cpus(earlier.get(now.process), now, seconds)
        for node, share in guest.cpu_share.items():
            polling[node] = polling.get(node, 0) + share * cpus
    nodes = {node: _node_load(past.get(node), now, seconds, polling.get(node, 0)) for node, now in after.nodes.items()}
    if after.promises:
        resident = {guest.uuid: guest.resident_mib for guest in guests}
        nodes = with_promises(nodes, after.promises, resident, counted=resident)
        reasons = {promise.uuid: promise.reason for promise in after.promises}
        guests = [replace(guest, start_reason=reasons.get(guest.uuid, "")) for guest in guests]
    promised = promised_uuids(after.promises)
    bound = [(g.definition, g.resident_mib) for g in guests if g.definition.bindings and g.uuid not in promised]
    nodes = with_bindings(nodes, bound, (guest for guest in after.stopped if guest.uuid not in promised))
    devices = {
        name: describe_nic(nic, topology, settings, after.calibrations.get(nic.pci or ""))
        for name, nic in sorted(nics.items())
    }
    linked = {link.device for guest in guests for link in guest.links if link.storage}
    drives = {drive for guest in after.guests for each in guest.volumes or () for drive in each.volume.drives}
    for drive in sorted(drives, key=lambda drive: drive.name):
        if drive.name in linked:
            devices[drive.name] = describe_drive(drive, topology, settings)
    devices |= {one.name: describe_passed(one, topology, settings) for guest in after.guests for one in guest.passed}
    return Snapshot(
        time=after.time,
        topology=topology,
        nodes=nodes,
        devices=devices,
        guests=tuple(guests),
        reserved=settings.reserved | topology.with_siblings(after.polling_cpus),
        notes=after.notes,
        irqs=after.irqs,
        own_bytes_per_s={
            name: max(rate(old, new, seconds) or 0 for old, new in zip(before.nic_bytes[name], counts, strict=True))
            for name, counts in after.nic_bytes.items()
            if name in before.nic_bytes
        },
        drives=drive_loads(before.drives, after.drives, seconds, guests),
        pauses=after.pauses,
        busy=after.busy,
        placed=after.placed,
        irq_limits=after.irq_limits,
        drive_bounds=after.drive_bounds,
        orders=after.orders,
    )


def _node_load(before: NodeReading | None, after: NodeReading, seconds: float, polling_cpus: float) -> NodeLoad:
    if before is None:
        return NodeLoad(after.pools)
    busy = rate(before.busy_s, after.busy_s, seconds)
    if busy is not None:
        busy = max(busy - polling_cpus, 0)
    return NodeLoad(after.pools, busy, min(rate(before.bound_s, after.bound_s, seconds) or 0, busy or 0))


def _polling_cpus(before: GuestReading | None, after: GuestReading, seconds: float) -> float:
    """Returns the CPUs that are known to have been spent on the guest's halt polling."""
    if before is None:
        return 0.0
    polling = rate(before.halt_poll_s, after.halt_poll_s, seconds) or 0.0
    # KVM times its polls by the wall clock, while CPU time comes in ticks.
    return min(polling, rate(before.cpu_s, after.cpu_s, seconds) or 0.0)


def _guest(before: GuestReading | None, after: GuestReading, seconds: float, topology: Topology) -> Guest:
    node_of = topology.node_of
    cpu_share, waited = _vcpu_time(before, after, node_of)
    running = rate(before.cpu_s if before else None, after.cpu_s, seconds)
    if running is not None:
        running -= _polling_cpus(before, after, seconds)
    earlier = {interface.path: interface for interface in before.interfaces} if before else {}
    resident = after.residency.mib if after.residency else {}
    total = sum(resident.values())
    # Pinned RAM is all resident, so whatever exceeds it is QEMU's own memory, wherever that lies.
    overhead = max(total - after.definition.memory_mib, 0) if after.definition.memory_pinned else 0
    links = [
        link for interface in after.interfaces for link in links_of(earlier.get(interface.path), interface, seconds)
    ]
    disks = uses_of(before.volumes if before else None, after.volumes, seconds)
    measured = disks if before and None not in (before.volumes, after.volumes) else None
    links += disk_links(after.volumes, measured) + remote_links(after.remote_disks, measured)
    stalled = rate(before.io_stall_s if before else None, after.io_stall_s, seconds)
    return Guest(
        uuid=after.uuid,
        definition=after.definition,
        state=after.state,
        process=after.process,
        threads=after.threads,
        fence=_fence(after.definition.fence, after.cgroup_cpus),
        # Waiting counts, or a guest that has outgrown its node would never look larger than it.
        cpu_load=None if running is None else running + waited / seconds,
        cpu_wait=None if running is None else waited / seconds,
        cpu_share=cpu_share,
        resident_mib=resident,
        cell_mib=after.residency.cells if after.residency else (),
        resident_source=after.residency.source if after.residency else None,
        resident_measured=bool(after.residency and after.residency.measured),
        stray_mib=overhead + round(total * STRAY_SHARE),
        links=(*links, *passed_links(after.passed)),
        vna=vna_of(before, after, cpu_share, node_of),
        disks=disks,
        disks_measured=measured is not None,
        io_pressure=stalled and min(stalled, 1),
        major_faults_per_s=rate(before.major_faults if before else None, after.major_faults, seconds),
        demoted=topology.without_cpus(resident),
        heat=after.heat,
        memory_fence=after.cgroup_memory_nodes,
    )


def _fence(defined: CpuSet | None, cgroup: CpuSet | None) -> CpuSet | None:
    return defined & cgroup if defined and cgroup else defined or cgroup


def _vcpu_time(
    before: GuestReading | None, after: GuestReading, node_of: Mapping[int, int]
) -> tuple[dict[int, float], float]:
    """The share of vCPU time on each node, and the seconds spent waiting for a CPU."""
    earlier = {vcpu.index: vcpu for vcpu in before.vcpus} if before else {}
    ran: dict[int, float] = {}
    waited = 0.0
    for vcpu in after.vcpus:
        old = earlier.get(vcpu.index, vcpu)
        if vcpu.cpu is not None and vcpu.cpu in node_of:
            node = node_of[vcpu.cpu]
            # The tiny term places an idle guest where its vCPUs ran last.
            ran[node] = ran.get(node, 0) + max(vcpu.run_s - old.run_s, 1e-9)
        if vcpu.wait_s and old.wait_s is not None:
            waited += max(vcpu.wait_s - old.wait_s, 0)
    return shares(ran), waited
