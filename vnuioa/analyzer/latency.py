"""ACL: the latency from each device to each node."""

from msgspec.structs import replace

from vnuioa.model.calibration import Calibration
from vnuioa.model.disks import Drive
from vnuioa.model.reading import PassedDevice
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Device
from vnuioa.model.topology import LOCAL_DISTANCE, Nic, Topology


def describe_nic(nic: Nic, topology: Topology, settings: Settings, calibration: Calibration | None = None) -> Device:
    """Configured latencies are in the operator's unit; the others are multiples of a local access."""
    nodes = [node.id for node in topology.nodes]
    configured = {node: latency for node, latency in settings.acl.get(nic.name, {}).items() if node in nodes}
    # Other nodes mean other firmware settings, which the measurement was not made under.
    usable = calibration and calibration.tells and {*calibration.nodes} <= {n.id for n in topology.nodes if n.cpus}
    calibration = calibration if usable and not configured else None
    named = (settings.node_of_nic(nic), calibration.home if calibration else None, nic.node)
    nearest = min(configured, key=configured.__getitem__, default=None)
    home = next((node for node in named if node in nodes), nearest)
    if home is None:
        return Device(nic.name, None, gbps=nic.gbps)
    scaled = {node: topology.distance(home, node) / LOCAL_DISTANCE for node in nodes}
    if calibration and calibration.home == home:
        return Device(nic.name, home, scaled | _calibrated(calibration, scaled), "calibrated", gbps=nic.gbps)
    if not configured:
        return Device(nic.name, home, scaled, "node distances", gbps=nic.gbps)
    unit = sum(configured.values()) / sum(scaled[node] for node in configured)
    acl = {node: configured.get(node, scaled[node] * unit) for node in nodes}
    return Device(nic.name, home, acl, "configured", gbps=nic.gbps)


def describe_drive(drive: Drive, topology: Topology, settings: Settings) -> Device:
    return replace(describe_nic(Nic(drive.name, drive.pci, drive.node), topology, settings), kind="disk")


def describe_passed(device: PassedDevice, topology: Topology, settings: Settings) -> Device:
    return replace(describe_nic(Nic(device.name, None, device.node), topology, settings), kind=device.kind)


def _calibrated(calibration: Calibration, scaled: dict[int, float]) -> dict[int, float]:
    """Most of a timed read is the system call and the device, so its ratios would make every node look near.

    The measurement gives the order and the spacing of the nodes, and their distances give the scale.
    """
    extra = {node: latency.extra_ns for node, latency in calibration.nodes.items() if latency.distinct}
    farthest = max(scaled[node] for node in extra)
    return {node: round(1 + (farthest - 1) * ns / max(extra.values()), 3) for node, ns in extra.items()}
