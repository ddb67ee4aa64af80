"""What the daemon itself takes from the host."""

import resource
import time
from collections import deque
from collections.abc import Mapping

from vnuioa.host.kernel_files import PAGE_BYTES, read_text
from vnuioa.store.state import DaemonCost

WINDOW_S = 300.0


class CostMeter:
    def __init__(self) -> None:
        self._past: deque[tuple[float, float]] = deque()

    def read(self, tick_s: float, ticks: Mapping[str, int]) -> DaemonCost:
        """With its children, such as page movers."""
        children, now = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
        cpu_s = time.process_time() + children.ru_utime + children.ru_stime
        while len(self._past) > 1 and now - self._past[1][0] >= WINDOW_S:
            self._past.popleft()
        self._past.append((now, cpu_s))
        then, earlier = self._past[0]
        pages = (read_text("/proc/self/statm") or "").split()[1:2]
        resident = int(pages[0]) * PAGE_BYTES if pages else None
        return DaemonCost(
            cpu_s, (cpu_s - earlier) / (now - then) if now > then else None, resident, tick_s, dict(ticks)
        )
