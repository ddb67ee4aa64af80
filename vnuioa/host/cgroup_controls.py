"""The cgroup controls that hold a guest back: io.max, the freezer on its vCPUs, and its threads' cpusets."""

import os
import re
from contextlib import suppress

from vnuioa.errors import Failure
from vnuioa.host.kernel_files import numbered, read_int, read_text
from vnuioa.model.cpusets import CpuSet, format_list

UNLIMITED = "max"
_MARK = "user.vnuioa.hold"
_BYTE_LIMITS = re.compile(r"(\d+:\d+) rbps=(\w+) wbps=(\w+)")


def read_byte_limits(cgroup: str) -> dict[str, str]:
    """By keys such as "8:0 rbps". What is missing is unlimited."""
    text = read_text(f"{cgroup}/io.max")
    if text is None:
        raise Failure("its cgroup has no io.max; that takes cgroup v2 with the io controller")
    rows = _BYTE_LIMITS.findall(text)
    return {f"{n} rbps": read for n, read, _ in rows} | {f"{n} wbps": written for n, _, written in rows}


def write_byte_limit(cgroup: str, key: str, value: str) -> None:
    """The kernel keeps the device's other limits."""
    _write(f"{cgroup}/io.max", f"{key}={value}")


def vcpu_cgroups(cgroup: str) -> list[str]:
    return [f"{parent}/vcpu{n}" for parent in (f"{cgroup}/libvirt", cgroup) for n in numbered(parent, "vcpu")]


def is_frozen(cgroup: str) -> bool:
    """Whether this very cgroup was told to freeze."""
    return read_int(f"{cgroup}/cgroup.freeze") == 1


def set_frozen(cgroup: str, frozen: bool) -> None:
    _write(f"{cgroup}/cgroup.freeze", str(int(frozen)))


def write_cpuset(path: str, cpus: CpuSet) -> None:
    _write(path, format_list(cpus))


def write_mark(cgroup: str, data: bytes) -> None:
    with suppress(OSError):  # before Linux 5.7 a cgroup takes none
        os.setxattr(cgroup, _MARK, data)


def read_mark(cgroup: str) -> bytes | None:
    try:
        return os.getxattr(cgroup, _MARK)
    except OSError:
        return None


def remove_mark(cgroup: str) -> None:
    with suppress(OSError):
        os.removexattr(cgroup, _MARK)


def _write(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)
