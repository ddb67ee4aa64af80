"""Traces a guest's interface to the NICs that carry its traffic."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from vnuioa.host import pci
from vnuioa.host.kernel_files import read_int
from vnuioa.host.net.netdevs import Netdevs
from vnuioa.host.net.ovs import TUNNELS, OpenVSwitch, OvsInterface, Switches
from vnuioa.host.status_files import read_networks
from vnuioa.model.definition import Interface
from vnuioa.model.topology import NetworkFunction, Nic
from vnuioa.text import listed

if TYPE_CHECKING:
    from vnuioa.host.net.routes import Routes

OVS_DATAPATH = "ovs-system"
_OVS_SILENT = "Open vSwitch's database does not answer"


class Uplink(NamedTuple):
    nics: tuple[Nic, ...] = ()  # empty if the trail ends
    path: tuple[str, ...] = ()
    doubt: str | None = None  # why there is no NIC, or why these are a guess
    function: NetworkFunction | None = None
    pf_ports: tuple[str, ...] = ()  # the interfaces that may have this function's counters
    representor: str | None = None
    ovs_port: str | None = None  # of a vhost-user interface, which the kernel does not see

    def behind(self, *steps: str) -> "Uplink":
        return self._replace(path=tuple(dict.fromkeys((*steps, *self.path))))


def _merge(name: str, branches: Iterable[Uplink], *, bonded: bool = False) -> Uplink:
    """A bond uses all its branches. Any other device uses some, and which is not known."""
    branches = list(branches)
    live = [branch for branch in branches if branch.nics]
    nics = tuple(dict.fromkeys(nic for branch in live for nic in branch.nics))
    doubt = next((branch.doubt for branch in live or branches if branch.doubt), None)
    if not bonded and len({frozenset(nic.node for nic in branch.nics) for branch in live}) > 1:
        doubt = f"{name} leads to {listed(nic.name for nic in nics)}, and which of them it uses is not known"
    return Uplink(nics, tuple(step for branch in live for step in branch.path), doubt).behind(name)


class UplinkFinder:
    """Remembers what lies below each device, so make a new one to see changes."""

    def __init__(self, root: str, named: Mapping[str, str] | None = None, ovs: OpenVSwitch | None = None) -> None:
        """`named` is the operator's word on what lies behind a device or a guest's MAC address."""
        self._root, self._devices, self._ovs = root, Netdevs(root), ovs or OpenVSwitch(root)
        self._named = {key.lower() if key.count(":") == 5 else key: value for key, value in (named or {}).items()}
        self._from_device: dict[str, Uplink] = {}
        self._from_switch: dict[tuple[str, bool | None], Uplink] = {}

    @cached_property
    def _switches(self) -> Switches:
        return self._ovs.switches() or Switches([])

    @cached_property
    def _routes(self) -> "Routes":
        from vnuioa.host.net.routes import Routes

        return Routes(self._root)

    @cached_property
    def _networks(self) -> dict[str, tuple[str | None, str | None]]:
        return read_networks(self._root)

    def find(self, interface: Interface) -> Uplink | None:
        """None for a passed-through device that is not a NIC."""
        if interface.attach == "vf":
            found = self._of_function(interface.pci)
            return found or (None if interface.kind == "pci" else Uplink(doubt="its VF is not among this host's"))
        if interface.tap and interface.kind not in ("vhostuser", "user"):
            return self._software(interface).behind(interface.tap)
        return self._software(interface)

    def toward(
        self, disk: str, servers: Sequence[str], protocol: str, resolve: Callable[[str], str | None]
    ) -> Uplink | None:
        """The way to a disk's servers. None if they are all this host."""
        if not servers:
            unnamed = Uplink(doubt=f"the {protocol} disk {disk} names no server")
            return (self._as_named(protocol, set()) if protocol in self._named else unnamed).behind(disk)
        ways = [way for server in servers if (way := self._toward(server, resolve))]
        return _merge(disk, ways, bonded=True) if ways else None

    def _toward(self, server: str, resolve: Callable[[str], str | None]) -> Uplink | None:
        from vnuioa.host.net.routes import parse_address

        if server in self._named:
            return self._as_named(server, set())
        if server == "localhost":
            return None
        address = server if parse_address(server) else resolve(server)
        if address is None:
            return Uplink(doubt=f"the address of the storage server {server} is not known")
        if self._routes.is_own(address):
            return None
        return self._routed(self._routes.toward(address), f"the storage server {server} has no route", set())

    def _software(self, interface: Interface) -> Uplink:
        port = (
            self._switches.vhost_user(interface.source) if interface.kind == "vhostuser" and interface.source else None
        )
        ovs_port = port.name if port else None
        for key in ((interface.mac or "").lower(), interface.tap):
            if key in self._named:
                return self._as_named(key, set())._replace(ovs_port=ovs_port)
        if port:
            return self._enter_switch(port)._replace(ovs_port=ovs_port)
        if interface.kind == "user" or interface.backend == "passt":  # they use the host's own sockets
            named = interface.source if interface.source and "/" not in interface.source else None
            return self._routed(named or self._routes.default(), "the host has no default route", set())
        if interface.kind == "vhostuser":
            return Uplink(doubt="no Open vSwitch port serves its vhost-user socket")
        if interface.attach == "vdpa":
            name = os.path.basename(interface.source or "")
            found = self._of_function(pci.vdpa_parent(self._root, name))
            return (found or Uplink(doubt=f"{name} is not on a PCI network function")).behind(name)
        return self._of_tap(interface)

    def _of_tap(self, interface: Interface) -> Uplink:
        # The kernel's word comes first: a tap can be moved to another bridge behind libvirt's back.
        master = self._devices.master(interface.tap) if interface.tap else None
        if master in (None, OVS_DATAPATH) and (port := self._switches.interfaces.get(interface.tap or "")):
            return self._enter_switch(port)
        if master == OVS_DATAPATH:
            return Uplink(doubt=_OVS_SILENT)
        start = master or interface.source or interface.tap
        if not start or "/" in start:
            return Uplink(doubt=f"an interface of type {interface.kind} has no device on the host")
        if start not in self._from_device:
            below = self._below(start, set())
            self._from_device[start] = below if below.nics or below.doubt else self._forwarded(start).behind(start)
        return self._from_device[start]

    def _of_function(self, address: str | None) -> Uplink | None:
        function = pci.read_function(self._root, address) if address else None
        if function is None:
            return None
        names = pci.interfaces_of(self._root, function.physfn or function.pci)
        # mlx4 has two ports on one function.
        ports = sorted((name for name in names if not self._devices.is_representor(name)), key=self._devices.is_down)
        if (sole := pci.sole_port(self._root, function)) is not None:
            ports = [name for name in ports if self._devices.is_port(name, sole)] or ports[:1]
        nic = pci.read_nic(self._root, ports[0]) if ports else None
        nic = nic or Nic(function.physfn or function.pci, function.physfn or function.pci, function.node)
        index = function.vf_index
        representor = self._devices.representor(ports[0], index) if ports and index is not None else None
        # Many kernels leave no room for InfiniBand's GUIDs in their answer about VFs, and warn when they are asked.
        asked = tuple(name for name in ports if not self._devices.is_infiniband(name))
        return Uplink((nic,), (nic.name,), None, function, asked, representor).behind(function.pci)

    def physical_nics(self, functions: Iterable[NetworkFunction]) -> dict[str, Nic]:
        """One for each PF, by its address."""
        found = ((function.pci, self._of_function(function.pci)) for function in functions if not function.physfn)
        return {address: uplink.nics[0] for address, uplink in found if uplink}

    def _as_named(self, key: str, seen: set[str]) -> Uplink:
        target = self._named[key]
        found = self._of_function(target) if pci.ADDRESS.fullmatch(target) else self._below(target, seen)
        if found and found.nics:
            return Uplink(found.nics, found.path, found.doubt)
        return Uplink(doubt=f"the configuration names {target} for {key}, which leads to no NIC")

    def _below(self, name: str, seen: set[str]) -> Uplink:
        if name in seen or self._devices.is_representor(name):
            return Uplink()
        seen.add(name)
        if name in self._named:
            return self._as_named(name, seen).behind(name)
        if nic := pci.read_nic(self._root, name):
            return Uplink((nic,), (name,))
        kind = self._devices.kind(name)
        if lowers := self._devices.lowers(name):
            return _merge(name, (self._below(lower, seen) for lower in lowers), bonded=kind != "bridge")
        if peer := self._devices.veth_peer(name):
            return self._across_veth(peer, seen).behind(name)
        if kind in TUNNELS:
            return Uplink(path=(name,), doubt=f"the tunnel {name} is not bound to a device")
        port = self._switches.interfaces.get(name) if kind != "bridge" else None
        return self._enter_switch(port) if port and port.type in ("internal", "tap") else Uplink(path=(name,))

    def _across_veth(self, peer: str, seen: set[str]) -> Uplink:
        seen.add(peer)
        master = self._devices.master(peer)
        if master == OVS_DATAPATH:
            port = self._switches.interfaces.get(peer)
            return self._enter_switch(port) if port else Uplink(doubt=_OVS_SILENT)
        return self._below(master, seen).behind(peer) if master else Uplink()

    def _forwarded(self, name: str) -> Uplink:
        """For a device that leads to no NIC by itself: the host may route for it."""
        if name in self._networks:
            mode, device = self._networks[name]
            if mode is None:
                return Uplink(doubt=f"{name} is an isolated network")
        else:
            device = None
            if name not in self._routes.devices or not read_int(f"{self._root}/proc/sys/net/ipv4/ip_forward"):
                return Uplink(doubt=f"{name} leads to no NIC")
        return self._routed(
            device or self._routes.default(), f"{name} is routed, but there is no default route", {name}
        )

    def _routed(self, device: str | None, otherwise: str, seen: set[str]) -> Uplink:
        if device is None:
            return Uplink(doubt=otherwise)
        found = self._below(device, seen)
        return found if found.nics or found.doubt else Uplink(doubt=f"its route is by {device}, which leads to no NIC")

    def _enter_switch(self, port: OvsInterface) -> Uplink:
        tunnelled = None if port.network_type is None else port.network_type in TUNNELS
        key = port.bridge, tunnelled
        if key not in self._from_switch:
            self._from_switch[key] = Uplink()  # a tunnel's route can lead back here
            found = self._through_bridge(port.bridge, tunnelled, set())
            self._from_switch[key] = (
                found if found.nics or found.doubt else found._replace(doubt=f"{port.bridge} leads to no NIC")
            )
        return self._from_switch[key].behind(port.name)

    def _through_bridge(self, bridge: str, tunnelled: bool | None, seen: set[str]) -> Uplink:
        """`tunnelled` says whether the guest's network is an overlay, if that is known."""
        if bridge in seen:
            return Uplink()
        seen.add(bridge)
        if bridge in self._named:
            return self._as_named(bridge, seen).behind(bridge)
        ports = [port for port in self._switches.bridges.get(bridge, ()) if port.active and not port.guests]
        bonds: dict[str, list[Uplink]] = {}
        for port in () if tunnelled else ports:
            bonds.setdefault(port.bond or port.name, []).append(self._wire(port, seen))
        wires = [_merge(bridge, members, bonded=True) for members in bonds.values()]
        if any(wire.nics for wire in wires):
            return _merge(bridge, wires)
        peers = (self._switches.interfaces.get(port.options.get("peer", "")) for port in ports if port.type == "patch")
        onward = [self._through_bridge(peer.bridge, tunnelled, seen) for peer in peers if peer]
        return _merge(bridge, wires + onward + (self._tunnels(ports) if tunnelled is not False else []))

    def _wire(self, port: OvsInterface, seen: set[str]) -> Uplink:
        if port.type in ("system", "afxdp"):
            return self._below(port.name, seen)
        arguments = port.options.get("dpdk-devargs", "").lower()
        if port.type != "dpdk" or "representor" in arguments:
            return Uplink()
        if found := self._of_dpdk_device(arguments):
            return Uplink(found.nics, found.path).behind(port.name)
        return Uplink(doubt=f"the device behind the DPDK port {port.name} ({arguments or 'unnamed'}) is not known")

    def _of_dpdk_device(self, arguments: str) -> Uplink | None:
        """A port that shares its function with another is given by MAC address, and keeps its kernel interface."""
        if mac := re.search(r"\bmac=([0-9a-f:]{17})", arguments):
            nics = filter(None, (pci.read_nic(self._root, name) for name in self._devices.with_address(mac[1])))
            return next((Uplink((nic,), (nic.name,)) for nic in nics), None)
        address = re.search(r"(?:^|addr=)([0-9a-f]{4,}:)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", arguments)
        return self._of_function((address[1] or "0000:") + address[2]) if address else None

    def _tunnels(self, ports: list[OvsInterface]) -> list[Uplink]:
        """A host has a tunnel to every other, and they mostly leave by one device."""
        ways: dict[str | None, str] = {}
        for port in ports:
            if port.type in TUNNELS:
                # Where flows choose the far end, it is taken to be on the local end's network.
                ends = (self._routes.toward(port.options.get(end, "")) for end in ("remote_ip", "local_ip"))
                ways.setdefault(next(filter(None, ends), None), port.name)
        return [self._routed(way, f"the tunnel {name} has no route", set()).behind(name) for way, name in ways.items()]
