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
from vnuioa.host.memory.address_space import Mapping, guest_ram, read_mappings
from vnuioa.managers.cpu.masks import set_mask
from vnuioa.managers.cpu.scope_limit import ScopeLimit
from vnuioa.model.cpusets import CpuSet
from vnuioa.model.definition import Definition
from vnuioa.model.reading import Process

POLL_S = 0.002  # what QEMU touches in this time lands on the last cell's node
LONGEST_S = 1800.0


def follow_in_background(
    find: Callable[[], Process | None], guest: Definition, cpus: Sequence[CpuSet], wide: CpuSet, limit: ScopeLimit
) -> Process | None:
    """`cpus` has a set for each cell. The follower ends with the last cell or with the limit, and leaves `wide`."""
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
        with suppress(ProcessLookupError):
            os.kill(follower.pid, signal.SIGKILL)


def _follow(
    find: Callable[[], Process | None], guest: Definition, cpus: Sequence[CpuSet], wide: CpuSet, limit: ScopeLimit
) -> None:
    from vnuioa.host.memory.libnuma import locate_pages

    deadline = time.monotonic() + LONGEST_S

    def goes_on() -> bool:
        time.sleep(POLL_S)
        return limit.is_imposed() and time.monotonic() < deadline

    locate_pages(0, [0])  # loads the library while there is time
    while not (qemu := find()):
        if not goes_on():
            return
    try:
        for count, mask in enumerate(cpus, 1):
            _confine(qemu.pid, mask)
            ram: list[Mapping] = []
            while not ram or locate_pages(qemu.pid, [ram[-1].end - 1])[0] < 0:
                if not goes_on():
                    return
                if read_allowed("", qemu.pid) != mask:  # libvirt is still setting it up
                    _confine(qemu.pid, mask)
                ram = ram or guest_ram(read_mappings("", qemu.pid), replace(guest, cells=guest.cells[:count]))
    finally:
        if is_alive("", qemu):
            _confine(qemu.pid, wide)


def _confine(pid: int, cpus: CpuSet) -> None:
    set_mask(pid, cpus)  # first, since it is the one at work
    for tid in numbered(f"/proc/{pid}/task"):
        with suppress(Failure):  # libvirt may have pinned a vCPU already
            set_mask(tid, cpus)
