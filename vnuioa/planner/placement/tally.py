"""The load and memory on each node, with guests in given spots."""

from collections import defaultdict
from collections.abc import Mapping

from vnuioa.model.definition import ORDINARY
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement.view import Site, Spot, own_memory


class Tally:
    def __init__(self, site: Site, spots: Mapping[str, Spot]) -> None:
        self._site = site
        self.load = defaultdict(float, site.fixed_load)
        self.used = defaultdict(int, site.used)
        for guest in site.managed:
            for pool, mib in site.footprint(guest, own_memory(guest)).items():
                self.used[pool] -= mib
            if guest.uuid in spots:
                self.add(guest, spots[guest.uuid])

    def add(self, guest: Guest, spot: Spot, sign: int = 1) -> None:
        for node, share in self._site.cpu_shares(guest, spot.cpu_nodes).items():
            self.load[node] += sign * share * guest.load
        for pool, mib in self._site.footprint(guest, spot.memory).items():
            self.used[pool] += sign * mib

    def remove(self, guest: Guest, spot: Spot) -> None:
        self.add(guest, spot, -1)

    def room(self, node: int, guest: Guest) -> int:
        return self._site.room(guest, node, self.used)

    def cpu_share(self, node: int, more: float = 0) -> float:
        return (self.load[node] + more) / self._site.capacity[node]

    def memory_share(self, node: int, more: int = 0) -> float:
        total = self._site.total.get((node, ORDINARY))
        return (self.used[node, ORDINARY] + more) / total if total else 0.0

    def overloaded(self, node: int, more_load: float = 0, more_mib: int = 0) -> bool:
        worst = max(self.cpu_share(node, more_load), self.memory_share(node, more_mib))
        return worst > self._site.settings.overload + 1e-9
