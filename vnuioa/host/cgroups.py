"""A guest's cgroup."""

import os
import re
from collections.abc import Callable, Iterator

from vnuioa.host.kernel_files import entries, read_cpus, read_int, read_text
from vnuioa.model.cpusets import CpuSet

MOUNT = "/sys/fs/cgroup"
# The rows of memory.numa_stat that hold a guest's RAM.
ANONYMOUS = "anon|shmem"
MAPPED = "anon|file_mapped"  # a file that it maps, without the cache of its disk images
LISTED = "active_anon|inactive_anon|unevictable"  # a confidential guest's private RAM is mapped by nobody
_V1_ROWS = r"\nhierarchical_(?:anon|unevictable)=\d+ (.*)"
_ONE_GUESTS = re.compile(r"/machine-qemu[^/]*\.scope$|\.libvirt-qemu$|^/qemu\.slice/\d+\.scope$")
_LIBVIRT_LEVELS = re.compile(r"(/libvirt)?(/emulator)?$")
_THREAD_GROUP = re.compile(r"^(?:0:|\d+:(?:\w+,)*cpuset[\w,]*):.*/(emulator|vcpu\d+|iothread\d+)$", re.MULTILINE)


def thread_group(root: str, tid: int) -> str | None:
    """Returns the group of threads whose cgroup libvirt keeps this thread in, or None if it is in no such cgroup."""
    match = _THREAD_GROUP.search(read_text(f"{root}/proc/{tid}/cgroup") or "")
    return match[1] if match else None


def guest_cgroup(root: str, pid: int, controller: str, *, shared: bool = False) -> str | None:
    """The directory of the guest as a whole, above the groups that libvirt makes for its threads.

    Unless `shared` will do, only one that its manager made for it alone: any other's memory and limits are not its own.
    """
    unified = None
    for line in (read_text(f"{root}/proc/{pid}/cgroup") or "").splitlines():
        _, controllers, path = line.split(":", 2)
        path = _LIBVIRT_LEVELS.sub("", path)
        if not (shared or _ONE_GUESTS.search(path)):
            continue
        if controller in controllers.split(","):
            return f"{root}{MOUNT}/{controllers}{path}"
        if not controllers:
            unified = f"{root}{MOUNT}{path}"
    return unified


def machine_cgroups(root: str) -> Iterator[str]:
    """The cgroup v2 directory of every guest."""
    partitions = [f"{root}{MOUNT}/machine.slice", f"{root}{MOUNT}/machine", f"{root}{MOUNT}/qemu.slice"]
    for partition in partitions:
        for name in entries(partition):
            if name.endswith((".slice", ".partition")):
                partitions.append(f"{partition}/{name}")
            elif name.endswith((".scope", ".libvirt-qemu")):
                yield f"{partition}/{name}"


def guest_cpu_limit(root: str, pid: int) -> CpuSet | None:
    """Returns the CPUs that a guest's scope and slices allow it."""
    return _cpuset_limit(root, pid, read_cpu_limit)


def guest_memory_nodes(root: str, pid: int) -> frozenset[int] | None:
    """Returns the nodes on which a guest's scope and slices allow it to have memory."""
    return _cpuset_limit(root, pid, read_memory_nodes)


def _cpuset_limit(root: str, pid: int, read: Callable[[str], frozenset[int] | None]) -> frozenset[int] | None:
    """Returns a limit of the guest's cgroup. One without the controller is held by the nearest that has it."""
    cgroup = guest_cgroup(root, pid, "cpuset", shared=True) or ""
    while cgroup.startswith(root + MOUNT):
        if limit := read(cgroup):
            return limit
        cgroup = os.path.dirname(cgroup)
    return None


def thread_cpusets(root: str, pid: int, group: str) -> list[str]:
    """The file in which libvirt's pin confines this group of threads, if there is one."""
    cgroup = guest_cgroup(root, pid, "cpuset")
    paths = [f"{cgroup}/{level}{group}/cpuset.cpus" for level in ("libvirt/", "")] if cgroup else []
    return list(filter(os.path.exists, paths))


def read_cpu_limit(directory: str) -> CpuSet | None:
    return read_cpus(f"{directory}/cpuset.cpus.effective") or read_cpus(f"{directory}/cpuset.effective_cpus")


def read_memory_nodes(directory: str) -> frozenset[int] | None:
    """Returns the effective `cpuset.mems` of a cgroup of either version."""
    return read_cpus(f"{directory}/cpuset.mems.effective") or read_cpus(f"{directory}/cpuset.effective_mems")


def memory_headroom(root: str, pid: int) -> int | None:
    """Bytes that a process can allocate before one of its cgroups reaches its limit. None if none has a limit."""
    path = re.search(r"^0::(.*)", read_text(f"{root}/proc/{pid}/cgroup") or "", re.MULTILINE)
    parts = path[1].split("/") if path else []
    groups = [root + MOUNT + "/".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
    limits = [(read_int(f"{group}/memory.max"), read_int(f"{group}/memory.current")) for group in groups]
    return min((limit - (used or 0) for limit, used in limits if limit is not None), default=None)


def read_numa_stat(directory: str, page_bytes: int, rows: str = ANONYMOUS) -> dict[int, int] | None:
    """Bytes per node. The kernel keeps these counts, so no page table is walked."""
    text = read_text(f"{directory}/memory.numa_stat")
    version_1 = bool(text and text.startswith("total="))
    if not text or (version_1 and rows == MAPPED):
        return None
    resident: dict[int, int] = {}
    for row in re.findall(_V1_ROWS if version_1 else rf"\n(?:{rows}) (.*)", f"\n{text}"):
        for item in row.split():
            node, _, amount = item[1:].partition("=")
            resident[int(node)] = resident.get(int(node), 0) + int(amount) * (page_bytes if version_1 else 1)
    return resident or None
