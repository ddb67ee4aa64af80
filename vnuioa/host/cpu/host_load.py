"""CPU time that is no guest's and is tied to a node."""

from collections.abc import Collection

from vnuioa.host.cpu.processes import read_allowed, read_stat
from vnuioa.host.kernel_files import numbered
from vnuioa.model.reading import Process
from vnuioa.model.topology import Topology

SCAN_INTERVAL_S = 10.0


class BoundProcesses:
    """Adds up the time of the host's processes that are confined to one node.

    The rest is left out: the scheduler sends it wherever there is room, so it would make the emptiest node look busy.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self._scanned = -SCAN_INTERVAL_S
        self._watched: dict[Process, tuple[int, float]] = {}
        self.seconds: dict[int, float] = {}

    def update(self, now: float, topology: Topology, guests: Collection[int]) -> None:
        for process, (node, before) in list(self._watched.items()):
            stat = read_stat(f"{self._root}/proc/{process.pid}")
            if stat is None or stat.start_time != process.start_time or process.pid in guests:
                del self._watched[process]
            else:
                self.seconds[node] = self.seconds.get(node, 0) + stat.cpu_s - before
                self._watched[process] = node, stat.cpu_s
        if now - self._scanned >= SCAN_INTERVAL_S:
            self._scanned = now
            self._scan(topology, guests)

    def _scan(self, topology: Topology, guests: Collection[int]) -> None:
        self._watched = {}
        for pid in numbered(f"{self._root}/proc"):
            cpus = None if pid in guests else read_allowed(self._root, pid)
            nodes = topology.nodes_of(cpus) if cpus else ()
            stat = read_stat(f"{self._root}/proc/{pid}") if len(nodes) == 1 else None
            # The kernel's per-CPU threads are many, and their work is mostly counted as interrupt time.
            if stat and not stat.kernel:
                self._watched[Process(pid, stat.start_time)] = nodes[0], stat.cpu_s
