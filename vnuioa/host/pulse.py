"""The cheap readings that a resting daemon takes each second, so that a steady host need not be read in full."""

import socket
import time
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress

from vnuioa.host.cpu.processes import read_stat
from vnuioa.host.kernel_files import OpenFile, read_text
from vnuioa.model.reading import Process
from vnuioa.model.traffic_rise import TrafficRise

_RTMGRP_LINK = 1
_SCHEDULER_CLOCK = 2


class Pulse:
    def __init__(self, root: str) -> None:
        self._root, self._traffic = root, TrafficRise()
        # Any device that comes or goes moves this count: a CPU, a VF, a tap, a KVM machine.
        self._uevents = OpenFile(f"{root}/sys/kernel/uevent_seqnum")
        self._uevent_count = b""
        self._links: socket.socket | None = None
        if not root:
            with suppress(OSError):  # the next full reading then finds a link that has changed
                links = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.NETLINK_ROUTE)
                links.bind((0, _RTMGRP_LINK))
                self._links = links

    def read_rewiring(self) -> bool:
        """Returns whether a device or a network link has changed since the last call."""
        earlier, self._uevent_count = self._uevent_count, self._uevents.read()
        return self._drain_link_events() or earlier != self._uevent_count

    def read_traffic_rise(self, now: float, taps: Collection[str], io_threshold: float) -> bool:
        """Returns whether the traffic of any of these interfaces has risen. The host's own traffic moves no guest."""
        counts: dict[Hashable, float] = {}
        lines = (read_text(f"{self._root}/proc/net/dev") or "").splitlines() if taps else []
        for line in lines:
            name, _, rest = line.rpartition(":")
            if name.strip() in taps and len(fields := rest.split(None, 10)) > 9:
                counts[name] = int(fields[1]) + int(fields[9])
        return self._traffic.update(counts, now, io_threshold)

    def read_cpu_clocks(self, processes: Iterable[Process]) -> dict[Process, float]:
        """The CPU seconds that each of these processes has used, without those that have gone."""
        seconds = {}
        for process in processes:
            if not self._root:
                # The clock of clock_getcpuclockid(3), which is several times cheaper than the file.
                with suppress(OSError):
                    seconds[process] = time.clock_gettime(~process.pid << 3 | _SCHEDULER_CLOCK)
            elif stat := read_stat(f"{self._root}/proc/{process.pid}"):
                seconds[process] = stat.cpu_s
        return seconds

    def _drain_link_events(self) -> bool:
        heard = False
        while self._links:
            try:
                self._links.recv(1)
            except BlockingIOError:
                break
            except OSError:  # there were too many to keep
                return True
            heard = True
        return heard
