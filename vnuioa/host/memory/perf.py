"""perf events on one thread: counters, and samples of KVM's page fault tracepoint."""

import ctypes
import errno
import mmap
import os
import platform
import re
import struct
from typing import NamedTuple

from vnuioa.host.kernel_files import read_text

TYPE_SOFTWARE, TYPE_TRACEPOINT, TYPE_HW_CACHE = 1, 2, 3
NODE_LOADS, NODE_LOAD_MISSES = 6, 6 | 1 << 16
_SYSCALL = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "ppc64le": 319, "s390x": 331}
_SAMPLE_CPU, _SAMPLE_RAW = 1 << 7, 1 << 10
_RECORD_SAMPLE = 9
_FLAG_FD_CLOEXEC = 8
_HEAD, _TAIL = 1024, 1032  # in the ring's first page
_RING_PAGES = 2  # a full ring drops samples, which bounds the work of a tick


class Tracepoint(NamedTuple):
    id: int
    field_offset: int


def find_tracepoint(root: str, event: str, field: str) -> Tracepoint | None:
    for mount in ("sys/kernel/tracing", "sys/kernel/debug/tracing"):
        text = read_text(f"{root}/{mount}/events/{event}/format") or ""
        number = re.search(r"^ID: (\d+)", text, re.MULTILINE)
        offset = re.search(rf"\b{field};\s+offset:(\d+);\s+size:8;", text)
        if number and offset:
            return Tracepoint(int(number[1]), int(offset[1]))
    return None


def _open(tid: int, kind: int, config: int, sample_type: int = 0) -> int:
    number = _SYSCALL.get(platform.machine())
    if number is None:
        raise OSError(errno.ENOSYS, f"perf is not supported on {platform.machine()}")
    attributes = struct.pack("=IIQQQ", kind, 64, config, 1 if sample_type else 0, sample_type).ljust(64, b"\0")
    arguments = (ctypes.c_long(value) for value in (tid, -1, -1, _FLAG_FD_CLOEXEC))
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), attributes, *arguments)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class EventCounter:
    def __init__(self, tid: int, kind: int, config: int) -> None:
        self._descriptor = _open(tid, kind, config)

    def read(self) -> int:
        count: int = struct.unpack("=Q", os.read(self._descriptor, 8))[0]
        return count

    def close(self) -> None:
        os.close(self._descriptor)


class TracepointSampler:
    """Collects the CPU and one 64-bit field of each hit."""

    def __init__(self, tid: int, tracepoint: Tracepoint) -> None:
        self._offset = tracepoint.field_offset
        descriptor = _open(tid, TYPE_TRACEPOINT, tracepoint.id, _SAMPLE_CPU | _SAMPLE_RAW)
        try:
            self._ring = mmap.mmap(descriptor, (1 + _RING_PAGES) * mmap.PAGESIZE)
        finally:
            os.close(descriptor)  # the mapping keeps its own

    def drain(self) -> list[tuple[int, int]]:
        head, tail = struct.unpack_from("=QQ", self._ring, _HEAD)
        if head == tail:
            return []
        data = self._ring[mmap.PAGESIZE :]
        start = tail % len(data)
        records = (data[start:] + data[:start])[: head - tail]
        struct.pack_into("=Q", self._ring, _TAIL, head)
        samples = []
        position = 0
        while position + 8 <= len(records):
            kind, _, length = struct.unpack_from("=IHH", records, position)
            if kind == _RECORD_SAMPLE:
                # After the header come the CPU, padding and the size of the raw record.
                cpu = struct.unpack_from("=I", records, position + 8)[0]
                samples.append((cpu, struct.unpack_from("=Q", records, position + 20 + self._offset)[0]))
            position += max(length, 8)
        return samples

    def close(self) -> None:
        self._ring.close()
