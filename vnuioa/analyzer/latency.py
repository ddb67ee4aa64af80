"""Builds ACL: each device's node, and the latency from it to every node."""

from msgspec.structs import replace

from vnuioa.model.calibration import Calibration
from vnuioa.model.disks import Drive
from vnuioa.model.reading import PassedDevice
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Device
from vnuioa.model.topology import LOCAL_DISTANCE, Nic, Topology


def describe_nic(nic: Nic, topology: Topology, settings: Settings, calibration: Calibration | None = None) -> Device:
    """Returns the NIC as a device, with latencies that are configured, else calibrated, else from the node distances.

    Configured latencies are in the operator's unit. The others are multiples of a local access.
    """
    nodes = [node.id for node in topology.nodes]
    configured = {node: latency for node, latency in settings.acl.get(nic.name, {}).items() if node in nodes}
    has_two_nodes = nic.node in nodes and nic.other_node in nodes and nic.node != nic.other_node
    if has_two_nodes and not configured and settings.node_of_nic(nic) is None:
        return _on_two_nodes(nic, topology)
    if configured or (calibration and not _is_usable(calibration, topology)):
        calibration = None
    most_trusted_first = (
        settings.node_of_nic(nic),
        calibration.home if calibration else None,
        nic.node,
        min(configured, key=configured.__getitem__, default=None),
        nodes[0] if len(nodes) == 1 else None,  # such a host's firmware often names no node, and need not
    )
    nic_node = next((node for node in most_trusted_first if node in nodes), None)
    if nic_node is None:
        return Device(nic.name, None, gbps=nic.gbps)
    by_distance = {node: topology.distance(nic_node, node) / LOCAL_DISTANCE for node in nodes}
    if calibration and calibration.home == nic_node:
        acl = by_distance | _calibrated(calibration, by_distance)
        return Device(nic.name, nic_node, acl, "calibrated", gbps=nic.gbps)
    if not configured:
        return Device(nic.name, nic_node, by_distance, "node distances", gbps=nic.gbps)
    # The nodes that the operator left out are filled in from their distances, in the operator's unit.
    unit = sum(configured.values()) / sum(by_distance[node] for node in configured)
    acl = {node: configured.get(node, by_distance[node] * unit) for node in nodes}
    return Device(nic.name, nic_node, acl, "configured", gbps=nic.gbps)


def _on_two_nodes(nic: Nic, topology: Topology) -> Device:
    """Returns a multi-PF NIC, whose latency to each node is that from the nearer of its functions.

    A calibration does not count, since it times only the first function.
    """
    device = Device(nic.name, nic.node, acl_source="node distances", gbps=nic.gbps, other_node=nic.other_node)
    nearest = {node.id: min(topology.distance(own, node.id) for own in device.nodes) for node in topology.nodes}
    return replace(device, acl={node: distance / LOCAL_DISTANCE for node, distance in nearest.items()})


def _is_usable(calibration: Calibration, topology: Topology) -> bool:
    """Says whether it is conclusive and of these nodes. Others mean that the firmware's settings have changed."""
    nodes_with_cpus = {node.id for node in topology.nodes if node.cpus}
    return calibration.is_conclusive and calibration.nodes.keys() <= nodes_with_cpus


def describe_drive(drive: Drive, topology: Topology, settings: Settings) -> Device:
    """Returns the drive as a device. Its node and latencies are found as a NIC's are."""
    return replace(describe_nic(Nic(drive.name, drive.pci, drive.node), topology, settings), kind="disk")


def describe_passed(device: PassedDevice, topology: Topology, settings: Settings) -> Device:
    """Returns a passed-through drive or GPU as a device. Its node and latencies are found as a NIC's are."""
    return replace(describe_nic(Nic(device.name, None, device.node), topology, settings), kind=device.kind)


def _calibrated(calibration: Calibration, by_distance: dict[int, float]) -> dict[int, float]:
    """Returns the latencies of the nodes that were measurably farther than the NIC's own.

    Most of a timed read is the system call and the device, so its ratios would make every node look near. The
    measurement gives the order and the spacing of the nodes, and their distances give the scale.
    """
    extra_ns = {node: latency.extra_ns for node, latency in calibration.nodes.items() if latency.distinct}
    farthest = max(by_distance[node] for node in extra_ns)
    return {node: round(1 + (farthest - 1) * ns / max(extra_ns.values()), 3) for node, ns in extra_ns.items()}
