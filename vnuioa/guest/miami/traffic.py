"""Each process's communication intensiveness: its TCP segments a second on each interface."""

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from vnuioa.guest.miami.netlink import Connection, connections, interface_of
from vnuioa.guest.miami.tasks import pids, socket_owners

BUSY_SOCKET_RATE = 2.0
SEARCH_EVERY_S = 3.0
REMEMBER_S = 30.0  # sockets change hands, and routes change


class Sample(NamedTuple):
    rates: dict[int, dict[str, float]]
    steered: set[int]  # the processes with traffic on a steered port


class _Use(NamedTuple):
    pid: int | None
    interface: str | None
    found: float


class Traffic:
    def __init__(self, cgroup: str | None, steered_ports: frozenset[int]) -> None:
        self._cgroup, self._steered_ports = cgroup, steered_ports
        self._segments: dict[int, int] = {}
        self._uses: dict[int, _Use] = {}
        self._then = self._searched = float("-inf")

    def sample(self, now: float, interfaces: Container[str]) -> Sample:
        current = {connection.inode: connection for connection in connections()}
        busy = {}
        for inode, connection in current.items():
            rate = (connection.segments - self._segments.get(inode, connection.segments)) % 2**32 / (now - self._then)
            if rate >= BUSY_SOCKET_RATE or (rate and self._is_steered(connection)):
                busy[inode] = rate
        self._segments, self._then = {inode: connection.segments for inode, connection in current.items()}, now
        self._uses = {inode: use for inode, use in self._uses.items() if inode in current}
        unknown = [inode for inode in busy if inode not in self._uses or now - self._uses[inode].found > REMEMBER_S]
        if unknown and now - self._searched >= SEARCH_EVERY_S:
            self._search(now, [current[inode] for inode in unknown], interfaces)
        rates: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        steered = set()
        for inode in busy.keys() & self._uses.keys():
            pid, interface, _ = self._uses[inode]
            if pid and self._is_steered(current[inode]):
                steered.add(pid)
            elif pid and interface:
                rates[pid][interface] += busy[inode]
        return Sample({pid: dict(by_interface) for pid, by_interface in rates.items()}, steered)

    def _is_steered(self, connection: Connection) -> bool:
        return not self._steered_ports.isdisjoint(connection.ports)

    def _search(self, now: float, unknown: list[Connection], interfaces: Container[str]) -> None:
        """The one dear step, since it may read every descriptor of every process."""
        ways = {one.inode: interface_of(one) for one in unknown}
        wanted = [one.inode for one in unknown if (ways[one.inode] or "") in interfaces or self._is_steered(one)]
        owners = socket_owners(wanted, pids(self._cgroup)) if wanted else {}
        self._uses.update({inode: _Use(owners.get(inode), way, now) for inode, way in ways.items()})
        if wanted:
            self._searched = now
