"""A QEMU process and its threads, from procfs."""

import os
import re
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from vnuioa.host import cgroups
from vnuioa.host.cpu.halt_polling import HaltPolling, machine_directories
from vnuioa.host.kernel_files import CLOCK_TICKS, numbered, read_int, read_text
from vnuioa.model.cpusets import CpuSet, parse_list
from vnuioa.model.definition import EMULATOR, iothread_group, vcpu_group
from vnuioa.model.reading import Process, Thread

KTHREADD = 2
_PF_KTHREAD = 0x200000
_PF_NO_SETAFFINITY = 0x4000000
_FLAGS, _GUEST_TIME = 6, 40  # among the fields of stat that follow the name
_VCPU = re.compile(r"CPU (\d+)/")
_IOTHREAD = re.compile(r"IO iothread(\d+)")
_MADE_BY = {"kvm-nx-lpage-re": "vcpu", "worker": "iothread"}  # the role that makes each helper, by its cut name
_IO_URING_OWNER = re.compile(r"iou-\w+-(\d+)")
_ALLOWED = re.compile(r"^Cpus_allowed_list:\s*(\S+)", re.MULTILINE)
_NUMA_FAULTS = re.compile(r"numa_faults node=(\d+) task_private=(\d+) task_shared=(\d+)")


class Stat(NamedTuple):
    cpu_s: float
    threads: int
    start_time: int
    last_cpu: int
    kernel: bool
    major_faults: int


def read_stat(directory: str) -> Stat | None:
    """None if the task has exited."""
    # The name may hold spaces and brackets, so fields are counted from its end.
    fields = (read_text(f"{directory}/stat") or "").rpartition(")")[2].split(None, 37)
    if len(fields) < 37 or fields[0] in "ZX":
        return None
    cpu_s = (int(fields[11]) + int(fields[12])) / CLOCK_TICKS
    kernel = bool(int(fields[_FLAGS]) & _PF_KTHREAD)
    return Stat(cpu_s, int(fields[17]), int(fields[19]), int(fields[36]), kernel, int(fields[9]))


def identify(root: str, pid: int) -> Process | None:
    stat = read_stat(f"{root}/proc/{pid}")
    return Process(pid, stat.start_time) if stat else None


def is_alive(root: str, process: Process) -> bool:
    return identify(root, process.pid) == process


def lifetime_load(root: str, process: Process) -> float | None:
    """Returns the CPUs that a guest's process has kept busy on average since it began, without halt polling."""
    stat, uptime = read_stat(f"{root}/proc/{process.pid}"), (read_text(f"{root}/proc/uptime") or "").split()
    if stat is None or not uptime:
        return None
    polling = HaltPolling(root, process.pid)
    polling.find()
    worked_s = max(stat.cpu_s - (polling.read(stat.cpu_s) or 0), 0)
    return worked_s / max(float(uptime[0]) - stat.start_time / CLOCK_TICKS, 1)


def read_boot_id(root: str = "") -> str:
    return (read_text(f"{root}/proc/sys/kernel/random/boot_id") or "").strip()


@lru_cache(maxsize=1024)
def _shared(cpus: CpuSet) -> CpuSet:
    """One object for equal masks. A large host has thousands of threads, and compares their masks every tick."""
    return cpus


def read_allowed(root: str, tid: int) -> CpuSet | None:
    if not root:  # the system call is ten times cheaper than the file
        try:
            return _shared(frozenset(os.sched_getaffinity(tid)))
        except OSError:
            return None
    match = _ALLOWED.search(read_text(f"{root}/proc/{tid}/status") or "")
    return parse_list(match[1]) if match else None


def vhost_kernel_threads(root: str) -> dict[int, list[int]]:
    """By owner's pid. Before Linux 6.4, and by choice on later ones, vhost workers are kernel threads."""
    children = read_text(f"{root}/proc/{KTHREADD}/task/{KTHREADD}/children")
    workers: dict[int, list[int]] = {}
    for pid in numbered(f"{root}/proc") if children is None else map(int, children.split()):
        owner = re.fullmatch(r"vhost-(\d+)\n?", read_text(f"{root}/proc/{pid}/comm") or "")
        if owner and f"\nPPid:\t{KTHREADD}\n" in (read_text(f"{root}/proc/{pid}/status") or ""):
            workers.setdefault(int(owner[1]), []).append(pid)
    return workers


def read_threads(
    root: str, pid: int, kernel_workers: list[int] | None = None, *, with_io_uring: bool = False
) -> tuple[Thread, ...]:
    """Returns a guest's threads, each with the group whose CPUs it is to have.

    io_uring's workers are listed only on request. They come and go, and the kernel gives a new one its cpuset's CPUs
    rather than its creator's. So their masks show neither an operator's pin nor that a placement was disturbed.
    """
    tids = (*numbered(f"{root}/proc/{pid}/task"), *(kernel_workers or ()))
    names = {tid: read_text(f"{root}/proc/{tid}/comm") for tid in tids}
    if not any(_VCPU.match(name or "") for name in names.values()):
        names |= {tid: f"CPU {index}/" for index, tid in enumerate(_unnamed_vcpus(root, pid)) if tid in names}
    threads: dict[int, Thread] = {}
    for tid, name in names.items():
        cpus = read_allowed(root, tid)
        if name is None or cpus is None:
            continue
        if vcpu := _VCPU.match(name):
            threads[tid] = Thread(tid, "vcpu", vcpu_group(int(vcpu[1])), cpus)
        elif iothread := _IOTHREAD.match(name):
            threads[tid] = Thread(tid, "iothread", iothread_group(int(iothread[1])), cpus)
        elif not name.startswith("iou-"):
            threads[tid] = Thread(tid, "vhost" if name.startswith("vhost-") else "emulator", EMULATOR, cpus)
        elif with_io_uring and _accepts_affinity(root, tid):
            threads[tid] = Thread(tid, "io_uring", EMULATOR, cpus)
    for tid, thread in threads.items():
        if tid != pid and thread.role not in ("vcpu", "iothread"):
            # A thread is born in its creator's cgroup, and cannot be given CPUs outside that.
            group = cgroups.thread_group(root, tid) or _creators_group(thread, names[tid] or "", threads, pid)
            threads[tid] = replace(thread, group=group)
    return tuple(threads.values())


def _creators_group(helper: Thread, name: str, threads: dict[int, Thread], pid: int) -> str:
    """Returns the group of the thread that made a helper, as far as that shows without libvirt's cgroups.

    A vCPU makes `kvm-nx-lpage-recovery`, and an I/O thread makes its workers. Each inherits its creator's mask.
    """
    if owner := _IO_URING_OWNER.match(name):
        creator = threads.get(int(owner[1]))
        return creator.group if creator else EMULATOR
    if name.strip() not in _MADE_BY or pid not in threads or helper.cpus == threads[pid].cpus:
        return EMULATOR
    creators = (thread for thread in threads.values() if thread.role == _MADE_BY[name.strip()])
    return next((creator.group for creator in creators if creator.cpus == helper.cpus), EMULATOR)


def _accepts_affinity(root: str, tid: int) -> bool:
    """Says whether a thread's mask can be set. Older kernels forbid that for io_uring's workers."""
    fields = (read_text(f"{root}/proc/{tid}/stat") or "").rpartition(")")[2].split()
    return len(fields) > _FLAGS and not int(fields[_FLAGS]) & _PF_NO_SETAFFINITY


def _unnamed_vcpus(root: str, pid: int) -> list[int]:
    """In order. Where KVM's debugfs does not list them, they are the threads that have run guest code so far."""
    machines = machine_directories(root, pid)
    listed = [read_int(f"{each}/vcpu{vcpu}/pid") or 0 for each in machines for vcpu in numbered(each, "vcpu")]
    tasks = f"{root}/proc/{pid}/task"
    return listed if any(listed) else [tid for tid in numbered(tasks) if has_run_a_guest(f"{tasks}/{tid}")]


def has_run_a_guest(directory: str) -> bool:
    fields = (read_text(f"{directory}/stat") or "").rpartition(")")[2].split()
    return len(fields) > _GUEST_TIME and fields[_GUEST_TIME] != "0"


def thread_names(root: str, pid: int) -> list[str]:
    return [read_text(f"{root}/proc/{tid}/comm") or "" for tid in numbered(f"{root}/proc/{pid}/task")]


def parse_schedstat(data: bytes) -> tuple[float, float] | None:
    """Seconds spent running, and waiting for a CPU."""
    fields = data.split()
    return (int(fields[0]) / 1e9, int(fields[1]) / 1e9) if len(fields) == 3 else None


def read_numa_faults(task: str) -> dict[int, int] | None:
    """The balancer's decaying count of this thread's hinting faults, by the node of the page."""
    rows = _NUMA_FAULTS.findall(read_text(f"{task}/sched") or "")
    return {int(node): int(private) + int(shared) for node, private, shared in rows} or None
