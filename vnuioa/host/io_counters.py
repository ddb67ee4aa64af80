"""The counters behind VIOR: a PF's per-VF statistics, VFIO interrupts, and tap or macvtap devices."""

from functools import cached_property
from typing import Any

from vnuioa.host.interrupts import vfio_counts
from vnuioa.host.kernel_files import read_text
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

    def __init__(self, root: str, vf_statistics: VfStatistics | None) -> None:
        self._root, self._vf_statistics = root, vf_statistics
        self._by_pf: dict[str, dict[int, IoCounter]] = {}

    @cached_property
    def _interrupts(self) -> dict[str, int]:
        return vfio_counts(read_text(f"{self._root}/proc/interrupts") or "")

    @cached_property
    def _interfaces(self) -> dict[str, str]:
        rows = (line.rpartition(":") for line in (read_text(f"{self._root}/proc/net/dev") or "").splitlines()[2:])
        return {name.strip(): counts for name, _, counts in rows}

    def of(self, interface: Interface, uplink: Uplink) -> tuple[IoCounter, ...]:
        """Best source first."""
        if function := uplink.function:
            counters = []
            if self._vf_statistics and function.vf_index is not None:
                pf = uplink.nics[0].name
                if pf not in self._by_pf:
                    self._by_pf[pf] = self._vf_statistics.read(pf)
                if counter := self._by_pf[pf].get(function.vf_index):
                    counters.append(counter)
            if function.pci in self._interrupts:
                counters.append(IoCounter("VF interrupts", self._interrupts[function.pci]))
            return tuple(counters)
        counts = self._interfaces.get(interface.tap or "", "").split()
        if len(counts) < 12:
            return ()
        source = "macvtap counters" if interface.kind == "direct" else "tap counters"
        octets, packets, drops = (int(counts[column]) + int(counts[8 + column]) for column in (0, 1, 3))
        return (IoCounter(source, packets, octets, drops),)
