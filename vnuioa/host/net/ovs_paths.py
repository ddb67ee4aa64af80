"""Follows a port of Open vSwitch through bridges, patches, bonds and tunnels."""

from functools import cached_property
from typing import TYPE_CHECKING

from vnuioa.host.net.functions import uplink_of_dpdk_device
from vnuioa.host.net.ovs import TUNNELS, OpenVSwitch, OvsInterface, Switches
from vnuioa.host.net.uplink import Uplink, merge_branches

if TYPE_CHECKING:
    from vnuioa.host.net.uplinks import UplinkFinder


class OvsPaths:
    def __init__(self, ovs: OpenVSwitch, kernel: "UplinkFinder") -> None:
        """`kernel` takes over wherever the way leaves the switch."""
        self._ovs, self._kernel = ovs, kernel
        self._from_bridge: dict[tuple[str, bool | None], Uplink] = {}

    @cached_property
    def switches(self) -> Switches:
        return self._ovs.switches() or Switches([])

    def enter(self, port: OvsInterface) -> Uplink:
        tunnelled = None if port.network_type is None else port.network_type in TUNNELS
        key = port.bridge, tunnelled
        if key not in self._from_bridge:
            self._from_bridge[key] = Uplink()  # a tunnel's route can lead back here
            found = self._through_bridge(port.bridge, tunnelled, set())
            self._from_bridge[key] = (
                found if found.nics or found.doubt else found._replace(doubt=f"{port.bridge} leads to no NIC")
            )
        return self._from_bridge[key].behind(port.name)

    def _through_bridge(self, bridge: str, tunnelled: bool | None, seen: set[str]) -> Uplink:
        """`tunnelled` says whether the guest's network is an overlay, if that is known."""
        if bridge in seen:
            return Uplink()
        seen.add(bridge)
        if bridge in self._kernel.named:
            return self._kernel.as_named(bridge, seen).behind(bridge)
        ports = [port for port in self.switches.bridges.get(bridge, ()) if port.active and not port.guests]
        bonds: dict[str, list[Uplink]] = {}
        if not tunnelled:
            for port in ports:
                bonds.setdefault(port.bond or port.name, []).append(self._wire(port, seen))
        wires = [merge_branches(bridge, members, bonded=True) for members in bonds.values()]
        if any(wire.nics for wire in wires):
            return merge_branches(bridge, wires)
        peers = (self.switches.interfaces.get(port.options.get("peer", "")) for port in ports if port.type == "patch")
        onward = [self._through_bridge(peer.bridge, tunnelled, seen) for peer in peers if peer]
        return merge_branches(bridge, wires + onward + (self._tunnels(ports) if tunnelled is not False else []))

    def _wire(self, port: OvsInterface, seen: set[str]) -> Uplink:
        if port.type in ("system", "afxdp"):
            return self._kernel.below(port.name, seen)
        arguments = port.options.get("dpdk-devargs", "").lower()
        if port.type != "dpdk" or "representor" in arguments:
            return Uplink()
        if found := uplink_of_dpdk_device(self._kernel.root, self._kernel.devices, arguments):
            return Uplink(found.nics, found.path).behind(port.name)
        return Uplink(doubt=f"the device behind the DPDK port {port.name} ({arguments or 'unnamed'}) is not known")

    def _tunnels(self, ports: list[OvsInterface]) -> list[Uplink]:
        """A host has a tunnel to every other, and they mostly leave by one device."""
        ways: dict[str | None, str] = {}
        for port in ports:
            if port.type in TUNNELS:
                # Where flows choose the far end, it is taken to be on the local end's network.
                ends = (self._kernel.routes.toward(port.options.get(end, "")) for end in ("remote_ip", "local_ip"))
                ways.setdefault(next(filter(None, ends), None), port.name)
        return [
            self._kernel.routed(way, f"the tunnel {name} has no route", set()).behind(name)
            for way, name in ways.items()
        ]
