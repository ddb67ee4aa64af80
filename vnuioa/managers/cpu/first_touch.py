"""Steers a starting QEMU from node to node as it touches one cell's RAM after another.

A page is allocated beside the thread that first touches it, and a VF or hugepages have QEMU touch them all in order.
"""

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from vnuioa.errors import Failure
from vnuioa.host.cpu.processes import identify, is_alive, read_allowed
from vnuioa.host.kernel_files import numbered
from vnuioa.host.memory.address_space import guest_ram, read_mappings
from vnuioa.managers.cpu.masks import set_mask
from vnuioa.managers.cpu.scope_limit import ScopeLimit
from vnuioa.model.cpusets import CpuSet
from vnuioa.model.definition import Definition
from vnuioa.model.reading import Process

POLL_S = 0.002  # what QEMU touches in this time lands on the last cell's node
IDLE_POLL_S = 0.2
PROBES = 32
LONGEST_S = 1800.0


def follow_in_background(
    find: Callable[[], Process | None], guest: Definition, cpus: Sequence[CpuSet], wide: CpuSet, limit: ScopeLimit
) -> Process | None:
    """`cpus` has a set for each cell. If the limit goes before the follower is dismissed, it leaves QEMU `wide`."""
    if pid := os.fork():
        return identify("", pid)
    try:
        os.setsid()
        os.close(0)
        with suppress(OSError):
            os.nice(-20)
        _follow(find, guest, cpus, wide, limit)
    finally:
        os._exit(0)  # where the cells landed is read back once the guest has started


def dismiss(follower: Process | None) -> None:
    if follower and is_alive("", follower):
        with suppress(OSError):  # it then ends with the limit
            os.kill(follower.pid, signal.SIGKILL)


def _follow(
    find: Callable[[], Process | None], guest: Definition, cpus: Sequence[CpuSet], wide: CpuSet, limit: ScopeLimit
) -> None:
    from vnuioa.host.memory.libnuma import locate_pages

    deadline = time.monotonic() + LONGEST_S

    def goes_on(seconds: float = POLL_S) -> bool:
        time.sleep(seconds)
        return limit.is_imposed() and time.monotonic() < deadline

    locate_pages(0, [0])  # loads the library while there is time
    while not (qemu := find()):
        if not goes_on():
            return
    try:
        for count, mask in enumerate(cpus, 1):
            _confine(qemu.pid, mask)
            untouched: list[int] | None = None
            while untouched != []:
                if not goes_on():
                    return
                if read_allowed("", qemu.pid) != mask:  # libvirt is still setting it up
                    _confine(qemu.pid, mask)
                if probes := untouched or _probes(qemu.pid, guest, count):
                    nodes = locate_pages(qemu.pid, probes)
                    untouched = [address for address, node in zip(probes, nodes, strict=True) if node < 0]
        # Its reset unpins the lowest RAM for a moment, and NUMA balancing then moves that to wherever QEMU runs.
        _confine(qemu.pid, cpus[0])
        while goes_on(IDLE_POLL_S):
            pass
    finally:
        if is_alive("", qemu) and read_allowed("", qemu.pid) in cpus:  # or the hook has placed it since
            _confine(qemu.pid, wide)


def _probes(pid: int, guest: Definition, count: int) -> list[int]:
    """The ends of even slices of the last of so many cells, once it is mapped. Several threads may be touching it."""
    ram = guest_ram(read_mappings("", pid), replace(guest, cells=guest.cells[:count]))[-1:]
    return [cell.start + cell.size * (index + 1) // PROBES - 1 for cell in ram for index in range(PROBES)]


def _confine(pid: int, cpus: CpuSet) -> None:
    set_mask(pid, cpus)  # first, since it is the one at work
    for tid in numbered(f"/proc/{pid}/task"):
        with suppress(Failure):  # libvirt may have pinned a vCPU already
            set_mask(tid, cpus)
