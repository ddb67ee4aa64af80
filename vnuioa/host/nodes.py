"""A NUMA node's memory, and the time that each CPU has been busy."""

import os
import re

from vnuioa.host.kernel_files import entries, read_int, read_text
from vnuioa.model.reading import ORDINARY, Pool

CLOCK_TICKS = os.sysconf("SC_CLK_TCK")
_MEMINFO = re.compile(r"^Node \d+ (\S+):\s+(\d+)", re.MULTILINE)


def node_directory(root: str, node: int) -> str:
    return f"{root}/sys/devices/system/node/node{node}"


def read_meminfo(root: str, node: int) -> dict[str, int]:
    """In KiB. Empty if the node has no such file."""
    return {key: int(kib) for key, kib in _MEMINFO.findall(read_text(f"{node_directory(root, node)}/meminfo") or "")}


def read_hugepages(root: str, node: int, count: str = "nr_hugepages") -> dict[int, int]:
    """Pages by their size in KiB."""
    directory = f"{node_directory(root, node)}/hugepages"
    sizes = (re.fullmatch(r"hugepages-(\d+)kB", name) for name in sorted(entries(directory)))
    return {int(size[1]): read_int(f"{directory}/{size[0]}/{count}") or 0 for size in sizes if size}


def read_pools(root: str, node: int) -> dict[int, Pool]:
    info = read_meminfo(root, node)
    if "MemTotal" not in info:
        return {}
    totals = {size: pages for size, pages in read_hugepages(root, node).items() if pages}
    free = read_hugepages(root, node, "free_hugepages") if totals else {}
    pools = {size: Pool(pages * size >> 10, free.get(size, 0) * size >> 10) for size, pages in totals.items()}
    ordinary_kib = info["MemTotal"] - sum(size * pages for size, pages in totals.items())
    # Dirty pages must be written first, so they are no room for a guest that needs it now.
    cache_kib = info.get("Active(file)", 0) + info.get("Inactive(file)", 0)
    cache_kib -= info.get("Dirty", 0) + info.get("Writeback", 0)
    pools[ORDINARY] = Pool(ordinary_kib >> 10, info.get("MemFree", 0) >> 10, max(cache_kib, 0) >> 10)
    return pools


def read_cpu_times(root: str) -> dict[int, tuple[float, float]]:
    """Seconds that each CPU has spent busy, and of those in interrupts."""
    times = {}
    for line in (read_text(f"{root}/proc/stat") or "").splitlines()[1:]:
        if not line.startswith("cpu"):
            break
        name, user, nice, system, _idle, _iowait, irq, softirq, *_ = line.split()
        interrupts = int(irq) + int(softirq)
        busy = int(user) + int(nice) + int(system) + interrupts
        times[int(name[3:])] = busy / CLOCK_TICKS, interrupts / CLOCK_TICKS
    return times
