"""What /proc says about processes and their threads."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from vnuioa.host.kernel_files import entries, numbered, read_text
from vnuioa.model.cpusets import CpuSet, parse_list

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PF_KTHREAD = 0x200000


class Task(NamedTuple):
    pid: int
    start: int  # in clock ticks since boot; tells it from a later process with its pid
    name: str
    parent: int
    group: int
    session: int
    is_kernel: bool
    ticks: int
    threads: int
    last_cpu: int


def read_task(pid: int) -> Task | None:
    head, _, tail = (read_text(f"/proc/{pid}/stat") or "").rpartition(") ")
    row = tail.split()
    if len(row) < 37 or (row[0] in "ZX" and row[17] == "1"):
        return None
    parent, group, session = map(int, row[1:4])
    is_kernel, ticks = bool(int(row[6]) & _PF_KTHREAD), int(row[11]) + int(row[12])
    name = head.partition("(")[2]
    return Task(pid, int(row[19]), name, parent, group, session, is_kernel, ticks, int(row[17]), int(row[36]))


def ticks_since_boot() -> int:
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * TICKS_PER_S)


def pids(cgroup: str | None = None) -> list[int]:
    """Of a cgroup and those below it, or all."""
    if cgroup is None:
        return numbered("/proc")
    lists = (read_text(f"{directory}/cgroup.procs") or "" for directory, _, _ in os.walk(cgroup))
    return sorted(int(pid) for text in lists for pid in text.split() if pid != "0")


def mask_of(tid: int) -> CpuSet | None:
    try:
        return frozenset(os.sched_getaffinity(tid))
    except OSError:
        return None


def thread_masks(pid: int) -> dict[int, CpuSet]:
    return {tid: mask for tid in numbered(f"/proc/{pid}/task") if (mask := mask_of(tid))}


def full_mask(pid: int) -> CpuSet:
    """With the offline CPUs, which sched_getaffinity leaves out."""
    status = read_text(f"/proc/{pid}/status") or ""
    return parse_list(status.partition("\nCpus_allowed_list:")[2].partition("\n")[0])


def waited_seconds(pid: int) -> float:
    """How long its threads have stood in run queues."""
    rows = ((read_text(f"/proc/{pid}/task/{tid}/schedstat") or "").split() for tid in entries(f"/proc/{pid}/task"))
    return sum(int(row[1]) for row in rows if len(row) > 1) / 1e9


def socket_owners(inodes: Iterable[int], candidates: list[int]) -> dict[int, int]:
    """The highest pid that holds each, since a server hands connections to its children."""
    wanted, owners = {f"socket:[{inode}]": inode for inode in inodes}, {}
    for pid in reversed(candidates):
        if not wanted:
            break
        for descriptor in entries(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if inode := wanted.pop(os.readlink(f"/proc/{pid}/fd/{descriptor}"), None):
                    owners[inode] = pid
    return owners
