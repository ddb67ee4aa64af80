"""Traces a guest's interface to the NICs that carry its traffic."""

from typing import NamedTuple

from vnuioa.host import pci
from vnuioa.host.kernel_files import entries, link_name, read_text
from vnuioa.model.definition import Interface
from vnuioa.model.topology import NetworkFunction, Nic


class Uplink(NamedTuple):
    nics: tuple[Nic, ...]  # empty if the trail ends
    path: tuple[str, ...]
    function: NetworkFunction | None = None


class UplinkFinder:
    """Remembers what lies below each device, so make a new one to see changes."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._net = f"{root}/sys/class/net"
        self._below: dict[str, Uplink] = {}

    def find(self, interface: Interface) -> Uplink | None:
        """None for a passed-through device that is not a NIC."""
        if interface.attach == "vf":
            function = pci.read_function(self._root, interface.pci) if interface.pci else None
            if function is None:
                return None if interface.kind == "pci" else Uplink((), ())
            nic = pci.nic_of(self._root, function)
            return Uplink((nic,), tuple(dict.fromkeys((function.pci, nic.name))), function)
        tap = (interface.tap,) if interface.tap else ()
        # The kernel's word comes first: a tap can be moved to another bridge behind libvirt's back.
        start = link_name(f"{self._net}/{interface.tap}/master") if tap else None
        start = start or interface.source or interface.tap
        below = self._descend(start) if start and "/" not in start else Uplink((), ())
        return Uplink(below.nics, tuple(dict.fromkeys(tap + below.path)))

    def _descend(self, name: str) -> Uplink:
        if name not in self._below:
            self._below[name] = Uplink((), (name,))  # ends any loop
            if nic := pci.read_nic(self._root, name):
                self._below[name] = Uplink((nic,), (name,))
            else:
                branches = [branch for branch in map(self._descend, self._lowers(name)) if branch.nics]
                nics = tuple(dict.fromkeys(nic for branch in branches for nic in branch.nics))
                self._below[name] = Uplink(nics, (name, *(step for branch in branches for step in branch.path)))
        return self._below[name]

    def _lowers(self, name: str) -> list[str]:
        if active := (read_text(f"{self._net}/{name}/bonding/active_slave") or "").strip():
            return [active]
        return sorted(entry[6:] for entry in entries(f"{self._net}/{name}") if entry.startswith("lower_"))
