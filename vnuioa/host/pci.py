"""PCI network functions and the interfaces on them."""

import os
import re

from vnuioa.host.kernel_files import entries, link_name, numbered, read_int, read_text
from vnuioa.model.topology import NetworkFunction, Nic

ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
NETWORK_CLASS = 0x02
INFINIBAND_CLASS = 0x0C06  # older HCAs, and some in InfiniBand mode, count as serial buses


def device_directory(root: str, address: str) -> str:
    return f"{root}/sys/bus/pci/devices/{address}"


def _node(directory: str) -> int | None:
    """Firmware sometimes gives a node only to the PF, or to a bridge above."""
    places = [directory, f"{directory}/physfn"]
    parent = os.path.dirname(os.path.realpath(directory))
    while ADDRESS.fullmatch(os.path.basename(parent)):
        places.append(parent)
        parent = os.path.dirname(parent)
    nodes = (read_int(f"{place}/numa_node") for place in places)
    return next((node for node in nodes if node is not None and node >= 0), None)


def node_of(root: str, address: str) -> int | None:
    return _node(device_directory(root, address))


def function_above(directory: str) -> str | None:
    """The nearest PCI function on a resolved path in sysfs."""
    return next(filter(ADDRESS.fullmatch, reversed(directory.split("/"))), None)


def read_class(root: str, address: str) -> int:
    """Its class, subclass and interface, a byte each. 0 if it is not there."""
    return read_int(f"{device_directory(root, address)}/class", 16) or 0


def is_network(root: str, address: str) -> bool:
    code = read_class(root, address)
    return code >> 16 == NETWORK_CLASS or code >> 8 == INFINIBAND_CLASS


def read_function(root: str, address: str) -> NetworkFunction | None:
    """None unless this is a network function."""
    if not is_network(root, address):
        return None
    directory = device_directory(root, address)
    physfn = link_name(f"{directory}/physfn")
    siblings = numbered(f"{directory}/physfn", "virtfn") if physfn else []
    index = next((n for n in siblings if link_name(f"{directory}/physfn/virtfn{n}") == address), None)
    return NetworkFunction(address, _node(directory), physfn, index, read_class(root, address) >> 8 == INFINIBAND_CLASS)


def read_functions(root: str) -> tuple[NetworkFunction, ...]:
    functions = (read_function(root, address) for address in sorted(entries(f"{root}/sys/bus/pci/devices")))
    return tuple(function for function in functions if function)


def read_nic(root: str, name: str) -> Nic | None:
    """None unless a PCI function backs this interface."""
    interface = f"{root}/sys/class/net/{name}"
    if not os.path.islink(f"{interface}/device"):
        return None
    directory = os.path.realpath(f"{interface}/device")
    # virtio and auxiliary devices sit one level below their function. USB adapters lie deeper, and are not counted.
    for candidate in (directory, os.path.dirname(directory)):
        if ADDRESS.fullmatch(address := os.path.basename(candidate)):
            mbps = read_int(f"{interface}/speed") or 0
            return Nic(name, address, _node(candidate), mbps / 1000 if 0 < mbps < 1 << 31 else None)
    return None


def read_nics(root: str) -> tuple[Nic, ...]:
    nics = (read_nic(root, name) for name in sorted(entries(f"{root}/sys/class/net")))
    return tuple(nic for nic in nics if nic)


def interfaces_of(root: str, address: str) -> list[str]:
    return sorted(entries(f"{device_directory(root, address)}/net"))


def sole_port(root: str, function: NetworkFunction) -> int | None:
    """The port, from 0, of a single-port mlx4 VF. Its PF reports the same counters for it on both ports."""
    if function.vf_index is None or link_name(f"{device_directory(root, function.physfn or '')}/driver") != "mlx4_core":
        return None
    # The VFs of port 1, of port 2, and of both. A lone number means both.
    counts = [int(n) for n in re.findall(r"\d+", read_text(f"{root}/sys/module/mlx4_core/parameters/num_vfs") or "")]
    ports = [0] * counts[0] + [1] * counts[1] if len(counts) in (2, 3) else []
    return ports[function.vf_index] if function.vf_index < len(ports) else None


def vdpa_parent(root: str, name: str) -> str | None:
    """The function behind a device such as vhost-vdpa-0. A subfunction may lie between them."""
    bus = f"{root}/sys/bus/vdpa/devices"
    for device in entries(bus):
        if name in entries(f"{bus}/{device}"):
            return function_above(os.path.realpath(f"{bus}/{device}"))
    return None


def is_variant_driver(name: str | None) -> bool:
    """Such as mlx5_vfio_pci. Most exist so that a guest can be saved and migrated with its function."""
    return name is not None and "vfio" in name and name.replace("_", "-") != "vfio-pci"
