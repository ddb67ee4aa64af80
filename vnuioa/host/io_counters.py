"""The counters behind VIOR: a PF's per-VF statistics, representors, VFIO interrupts, taps and OVS ports."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from vnuioa.host.interrupts import vfio_counts
from vnuioa.host.kernel_files import read_text
from vnuioa.host.ovs import OpenVSwitch
from vnuioa.host.uplinks import Uplink
from vnuioa.model.definition import Interface
from vnuioa.model.reading import IoCounter

RTEXT_FILTER_VF = 1


def parse_vf_counters(link: Any) -> dict[int, IoCounter]:
    """By VF index, from pyroute2's message for a PF."""
    counters = {}
    listing = link.get_attr("IFLA_VFINFO_LIST")
    for info in listing.get_attrs("IFLA_VF_INFO") if listing else ():
        if stats := info.get_attr("IFLA_VF_STATS"):
            packets, octets, drops = (
                sum(stats.get_attr(f"IFLA_VF_STATS_{way}_{unit}") or 0 for way in ("RX", "TX"))
                for unit in ("PACKETS", "BYTES", "DROPPED")
            )
            counters[info.get_attr("IFLA_VF_MAC")["vf"]] = IoCounter("VF counters", packets, octets, drops)
    return counters


class VfStatistics:
    """Asks PFs over netlink. pyroute2 is slow to import, so that waits until a guest has a VF."""

    def __init__(self) -> None:
        self._socket: Any = None

    def read(self, pf: str) -> dict[int, IoCounter]:
        from pyroute2 import IPRoute, NetlinkError

        try:
            self._socket = self._socket or IPRoute()
            return parse_vf_counters(self._socket.link("get", ifname=pf, ext_mask=RTEXT_FILTER_VF)[0])
        except (NetlinkError, OSError):
            return {}


class IoCounters:
    """The counters of one tick. Each table is read once, and only if some guest needs it."""

    def __init__(self, root: str, vf_statistics: VfStatistics | None, ovs: OpenVSwitch) -> None:
        self._root, self._vf_statistics, self._ovs = root, vf_statistics, ovs
        self._by_pf: dict[str, dict[int, IoCounter]] = {}

    @cached_property
    def _interrupts(self) -> dict[str, int]:
        return vfio_counts(read_text(f"{self._root}/proc/interrupts") or "")

    @cached_property
    def _interfaces(self) -> dict[str, str]:
        rows = (line.rpartition(":") for line in (read_text(f"{self._root}/proc/net/dev") or "").splitlines()[2:])
        return {name.strip(): counts for name, _, counts in rows}

    @cached_property
    def _ovs_ports(self) -> dict[str, IoCounter]:
        return self._ovs.counters()

    def of(self, interface: Interface, uplink: Uplink) -> tuple[IoCounter, ...]:
        """Best source first."""
        found: list[IoCounter | None]
        if function := uplink.function:
            interrupts = self._interrupts.get(function.pci)
            found = [
                self._of_vf(uplink.pf_ports, function.vf_index),
                self._of_device(uplink.representor, "representor counters"),
                None if interrupts is None else IoCounter("VF interrupts", interrupts),
            ]
        elif uplink.ovs_port:
            found = [self._ovs_ports.get(uplink.ovs_port)]
        else:
            found = [
                self._of_device(interface.tap, "macvtap counters" if interface.kind == "direct" else "tap counters")
            ]
        return tuple(filter(None, found))

    def bytes_of(self, names: Iterable[str]) -> dict[str, tuple[int, int]]:
        """Received and sent."""
        rows = ((name, self._interfaces.get(name, "").split()) for name in names)
        return {name: (int(counts[0]), int(counts[8])) for name, counts in rows if len(counts) > 8}

    def _of_vf(self, pf_ports: tuple[str, ...], index: int | None) -> IoCounter | None:
        if self._vf_statistics is None or index is None:
            return None
        self._by_pf |= {pf: self._vf_statistics.read(pf) for pf in pf_ports if pf not in self._by_pf}
        parts = [self._by_pf[pf][index] for pf in pf_ports if index in self._by_pf[pf]]
        totals = map(sum, zip(*((part.events, part.bytes or 0, part.drops or 0) for part in parts), strict=True))
        return IoCounter("VF counters", *totals) if parts else None

    def _of_device(self, name: str | None, source: str) -> IoCounter | None:
        counts = self._interfaces.get(name, "").split() if name else ()
        if len(counts) < 12:
            return None
        octets, packets, drops = (int(counts[column]) + int(counts[8 + column]) for column in (0, 1, 3))
        return IoCounter(source, packets, octets, drops)
