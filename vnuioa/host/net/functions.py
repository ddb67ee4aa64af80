"""The NIC behind a PCI function: a PF, one of its VFs, or a device that DPDK drives."""

import re
from collections.abc import Iterable

from vnuioa.host import pci
from vnuioa.host.net.netdevs import Netdevs
from vnuioa.host.net.uplink import Uplink
from vnuioa.model.topology import NetworkFunction, Nic


def uplink_of_function(root: str, devices: Netdevs, address: str | None) -> Uplink | None:
    function = pci.read_function(root, address) if address else None
    if function is None:
        return None
    names = pci.interfaces_of(root, function.physfn or function.pci)
    # mlx4 has two ports on one function.
    ports = sorted((name for name in names if not devices.is_representor(name)), key=devices.is_down)
    if (sole := pci.sole_port(root, function)) is not None:
        ports = [name for name in ports if devices.is_port(name, sole)] or ports[:1]
    nic = pci.read_nic(root, ports[0]) if ports else None
    nic = nic or Nic(function.physfn or function.pci, function.physfn or function.pci, function.node)
    index = function.vf_index
    representor = devices.representor(ports[0], index) if ports and index is not None else None
    # Many kernels leave no room for InfiniBand's GUIDs in their answer about VFs, and warn when they are asked.
    asked = tuple(name for name in ports if not devices.is_infiniband(name))
    return Uplink((nic,), (nic.name,), None, function, asked, representor).behind(function.pci)


def physical_nics(root: str, functions: Iterable[NetworkFunction]) -> dict[str, Nic]:
    """One for each PF, by its address."""
    devices = Netdevs(root)
    found = (
        (function.pci, uplink_of_function(root, devices, function.pci)) for function in functions if not function.physfn
    )
    return {address: uplink.nics[0] for address, uplink in found if uplink}


def uplink_of_dpdk_device(root: str, devices: Netdevs, arguments: str) -> Uplink | None:
    """A port that shares its function with another is given by MAC address, and keeps its kernel interface."""
    if mac := re.search(r"\bmac=([0-9a-f:]{17})", arguments):
        nics = filter(None, (pci.read_nic(root, name) for name in devices.with_address(mac[1])))
        return next((Uplink((nic,), (nic.name,)) for nic in nics), None)
    address = re.search(r"(?:^|addr=)([0-9a-f]{4,}:)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", arguments)
    return uplink_of_function(root, devices, (address[1] or "0000:") + address[2]) if address else None
