"""The process and the cgroup that libvirt gives a guest."""

import os
import re
from collections.abc import Callable

from vnuioa.host import cgroups
from vnuioa.host.cpu.processes import identify
from vnuioa.host.kernel_files import numbered, read_text
from vnuioa.model.cpusets import CpuSet
from vnuioa.model.reading import Process

LIBVIRT_RUN = "/run/libvirt/qemu"
# libvirt escapes the name of the pid file as if it were XML.
_XML_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "'": "&apos;", '"': "&quot;"})
MACHINE_NAME_MAX = 64


def find_qemu(root: str, name: str, uuid: str, *, search: bool = True, hwuuid: str | None = None) -> Process | None:
    """By libvirt's pid file, or else by a search. Either way the command line must name the guest."""

    def runs_guest(pid: int) -> bool:
        command = read_text(f"{root}/proc/{pid}/cmdline") or ""
        # A clone shows the UUID of its original, so the name has to tell them apart.
        clone = "\0-name\0guest=" in command and not re.search(named, command)
        return f"\0-uuid\0{hwuuid or uuid}\0" in command and not clone

    named = rf"\0guest={re.escape(name.replace(',', ',,'))}(\0|,[^,])"
    recorded = (read_text(f"{root}{LIBVIRT_RUN}/{name.translate(_XML_ESCAPES)}.pid") or "").strip()
    if recorded.isdecimal():
        return identify(root, int(recorded)) if runs_guest(int(recorded)) else None
    if search:
        for pid in numbered(f"{root}/proc"):
            # Any user can fake a command line, but cannot join a machine's cgroup.
            if "/machine" in (read_text(f"{root}/proc/{pid}/cgroup") or "") and runs_guest(pid):
                return identify(root, pid)
    return None


def scope_name(domain_id: int, name: str) -> str:
    """As libvirt derives it for systemd-machined."""
    machine = f"qemu-{domain_id}-"
    for char in name:
        separator = char in ".-" and machine[-1] not in ".-"
        if len(machine) < MACHINE_NAME_MAX and (separator or (char.isascii() and char.isalnum())):
            machine += char
    return "machine-" + machine.rstrip(".-").replace("-", "\\x2d") + ".scope"


def partition_cpus(root: str, partition: str) -> CpuSet | None:
    """Returns the CPUs of the slice that libvirt will start a guest in."""
    return _partition_limit(root, partition, cgroups.read_cpu_limit)


def partition_memory_nodes(root: str, partition: str) -> frozenset[int] | None:
    """Returns the memory nodes of the slice that libvirt will start a guest in."""
    return _partition_limit(root, partition, cgroups.read_memory_nodes)


def _partition_limit(root: str, partition: str, read: Callable[[str], frozenset[int] | None]) -> frozenset[int] | None:
    """Returns a limit of the partition's slice, or of its nearest parent that exists."""
    parts = [part.removesuffix(".partition").replace("-", "\\x2d") for part in partition.split("/") if part]
    slices = [f"{'-'.join(parts[: depth + 1])}.slice" for depth in range(len(parts))]
    mount = next(
        filter(os.path.isdir, [f"{root}{cgroups.MOUNT}/cpuset"]), root + cgroups.MOUNT
    )  # v1 has a tree for each controller
    limits = (read(os.path.join(mount, *slices[:depth])) for depth in range(len(slices), 0, -1))
    return next(filter(None, limits), None)
