"""ACL: the latency from each NIC to each node."""

from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Device
from vnuioa.model.topology import LOCAL_DISTANCE, Nic, Topology


def describe_nic(nic: Nic, topology: Topology, settings: Settings) -> Device:
    """Configured latencies are in the operator's unit; those from distances are multiples of a local access."""
    nodes = [node.id for node in topology.nodes]
    configured = {node: latency for node, latency in settings.acl.get(nic.name, {}).items() if node in nodes}
    named = (settings.nic_nodes.get(nic.name), settings.nic_nodes.get(nic.pci or ""), nic.node)
    nearest = min(configured, key=configured.__getitem__, default=None)
    home = next((node for node in named if node in nodes), nearest)
    if home is None:
        return Device(nic.name, None, gbps=nic.gbps)
    scaled = {node: topology.distance(home, node) / LOCAL_DISTANCE for node in nodes}
    if not configured:
        return Device(nic.name, home, scaled, "node distances", gbps=nic.gbps)
    unit = sum(configured.values()) / sum(scaled[node] for node in configured)
    acl = {node: configured.get(node, scaled[node] * unit) for node in nodes}
    return Device(nic.name, home, acl, "configured", gbps=nic.gbps)
