"""The readings that show within a fraction of a second that a guest is short of CPU."""

import ctypes
import os
import re
from collections.abc import Iterable

from vnuioa.host import cgroups
from vnuioa.host.kernel_files import CLOCK_TICKS

# No kernel refuses this window as too short. It is checked ten times over, so an alarm comes at most 50 ms late.
ALARM_WINDOW_S = 0.5
ALARM_STALL_S = 0.1  # for so long within that window, some thread must have waited for one CPU
_CPU_LINE = re.compile(rb"\ncpu(\d+) \d+ \d+ \d+ (\d+) (\d+)")
_SCHEDSTAT_BYTES = 128

# os.read gives up the interpreter's lock, and while another thread is planning, getting it back takes far longer than
# the read. Calls through PyDLL keep the lock. Files of procfs never block, so no other thread is held up.
_libc = ctypes.PyDLL(None)


def _read_keeping_the_lock(path: str, size: int) -> bytes:
    """The file's first bytes, or none if it cannot be read."""
    descriptor = _libc.open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return b""
    buffer = ctypes.create_string_buffer(size)
    length = _libc.read(descriptor, buffer, size)
    _libc.close(descriptor)
    return ctypes.string_at(buffer, max(length, 0))


def read_idle_seconds(root: str, cpus: int) -> list[float]:
    """The time that each CPU has been idle, by its id. `cpus` is how many the host may have."""
    longest_line = 160
    text = _read_keeping_the_lock(f"{root}/proc/stat", (cpus + 1) * longest_line)
    rows = _CPU_LINE.findall(text)
    idle = [0.0] * (int(rows[-1][0]) + 1 if rows else 0)
    for cpu, asleep, awaiting_io in rows:
        idle[int(cpu)] = (int(asleep) + int(awaiting_io)) / CLOCK_TICKS
    return idle


def read_run_and_wait(root: str, pid: int, tids: Iterable[int]) -> tuple[float, float] | None:
    """The seconds that these threads of a process have run, and waited for a CPU. None if it has none of them."""
    texts = (_read_keeping_the_lock(f"{root}/proc/{pid}/task/{tid}/schedstat", _SCHEDSTAT_BYTES) for tid in tids)
    rows = [fields for fields in map(bytes.split, texts) if len(fields) == 3]
    if not rows:
        return None
    return sum(int(row[0]) for row in rows) / 1e9, sum(int(row[1]) for row in rows) / 1e9


def slice_of(pid: int) -> str | None:
    """The cgroup that holds this guest and others of its manager. None for a guest that has no cgroup of its own."""
    cgroup = cgroups.guest_cgroup("", pid, "cpu")
    return cgroup and os.path.dirname(cgroup)


def open_pressure_alarm(cgroup: str) -> int | None:
    """A descriptor that polls as POLLPRI when a thread of the cgroup waits for a CPU, by the kernel's PSI.

    None without cgroup v2, PSI or CAP_SYS_RESOURCE.
    """
    # The kernel averages a stall over all the CPUs that the cgroup uses, so on a larger host one counts for less.
    stall_us = max(round(1e6 * ALARM_STALL_S / (os.cpu_count() or 1)), 1)
    try:
        descriptor = os.open(f"{cgroup}/cpu.pressure", os.O_RDWR | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        os.write(descriptor, f"some {stall_us} {round(1e6 * ALARM_WINDOW_S)}\0".encode())
    except OSError:
        os.close(descriptor)
        return None
    return descriptor
