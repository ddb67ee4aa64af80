"""The load and memory on each node, with guests in given spots."""

from collections import defaultdict
from collections.abc import Mapping

from vnuioa.model.definition import ORDINARY
from vnuioa.model.plan import Placement
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement.view import HostView


class Tally:
    def __init__(self, view: HostView, spots: Mapping[str, Placement]) -> None:
        self._view = view
        self.load = defaultdict(float, view.fixed_load)
        self.used = defaultdict(int, view.used)
        for guest in view.managed:
            for pool, mib in view.footprint(guest, guest.own_memory).items():
                self.used[pool] -= mib
            if guest.uuid in spots:
                self.add(guest, spots[guest.uuid])

    def add(self, guest: Guest, spot: Placement, sign: int = 1) -> None:
        for node, share in self._view.cpu_shares(guest, spot.cpu_nodes).items():
            self.load[node] += sign * share * self._view.shared_load(guest)
        for pool, mib in self._view.footprint(guest, spot.memory_mib).items():
            self.used[pool] += sign * mib

    def remove(self, guest: Guest, spot: Placement) -> None:
        self.add(guest, spot, -1)

    def room(self, node: int, guest: Guest) -> int:
        return self._view.room(guest, node, self.used)

    def cpu_share(self, node: int, more: float = 0) -> float:
        capacity = self._view.capacity.get(node)  # none if all its CPUs are some guest's own
        return (self.load[node] + more) / capacity if capacity else 0.0

    def memory_share(self, node: int, more: int = 0) -> float:
        total = self._view.total.get((node, ORDINARY))
        return (self.used[node, ORDINARY] + more) / total if total else 0.0

    def overloaded(self, node: int, more_load: float = 0, more_mib: int = 0) -> bool:
        worst = max(self.cpu_share(node, more_load), self.memory_share(node, more_mib))
        return worst > self._view.settings.overload + 1e-9
