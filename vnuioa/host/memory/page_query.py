"""The node of another process's pages, also where the kernel's own query is blind.

NUMA balancing marks pages as inaccessible, to see who touches them next. Linux 6.1's move_pages takes a marked page
for a missing one, while pagemap still has its frame.
"""

import ctypes
import errno
import os
from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from vnuioa.host.kernel_files import PAGE_BYTES, numbered, read_int
from vnuioa.host.memory import libnuma

_PRESENT, _FILE_OR_SHARED, _EXCLUSIVE = 1 << 63, 1 << 61, 1 << 56
_FRAME = (1 << 55) - 1
_MISSING = (-errno.ENOENT, -errno.EFAULT)
_IOV_MAX = 1024


def locate_pages(pid: int, addresses: Sequence[int]) -> Sequence[int]:
    """The node of each page, or a negative errno where there is no page."""
    nodes = libnuma.locate_pages(pid, addresses)
    hidden = hidden_pages(pid, addresses, nodes)
    return [hidden.get(address, node) for address, node in zip(addresses, nodes, strict=True)] if hidden else nodes


def hidden_pages(pid: int, addresses: Sequence[int], nodes: Sequence[int]) -> dict[int, int]:
    """The nodes of those pages that are there although the query said `nodes`, by address."""
    missing = [address for address, node in zip(addresses, nodes, strict=True) if node in _MISSING]
    hidden = {}
    with suppress(OSError):
        for address, entry in zip(missing, _pagemap(pid, missing) if missing else (), strict=True):
            # The zero page is present too, but nobody's.
            owned = entry & _PRESENT and entry & (_EXCLUSIVE | _FILE_OR_SHARED)
            if owned and (node := _node_of(entry & _FRAME)) is not None:
                hidden[address] = node
    return hidden


def reveal(pid: int, addresses: Sequence[int]) -> None:
    """Reads a byte of each page, which clears its mark. Only for pages that are there, or they would be allocated."""
    libc, scratch = ctypes.CDLL(None), ctypes.create_string_buffer(_IOV_MAX)
    local = array("L", (ctypes.addressof(scratch), _IOV_MAX))
    for first in range(0, len(addresses), _IOV_MAX):
        remote = array("L", (word for address in addresses[first : first + _IOV_MAX] for word in (address, 1)))
        vectors = (local.buffer_info()[0], 1, remote.buffer_info()[0], len(remote) // 2, 0)
        libc.process_vm_readv(pid, *map(ctypes.c_ulong, vectors))


def _pagemap(pid: int, addresses: list[int]) -> Sequence[int]:
    pages = [address // PAGE_BYTES for address in addresses]
    first, span = min(pages), max(pages) - min(pages) + 1
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as file:

        def read(page: int, count: int) -> bytes:
            return os.pread(file.fileno(), 8 * count, 8 * page).ljust(8 * count, b"\0")

        if span > 16 * len(pages):  # a sample rather than a run
            return array("Q", b"".join(read(page, 1) for page in pages))
        entries = array("Q", read(first, span))
        return [entries[page - first] for page in pages]


def _node_of(frame: int) -> int | None:
    block_bytes, nodes = _memory_blocks()
    return nodes.get(frame * PAGE_BYTES // block_bytes) if frame and block_bytes else None  # 0 without CAP_SYS_ADMIN


@cache
def _memory_blocks() -> tuple[int, dict[int, int]]:
    base = "/sys/devices/system"
    nodes = numbered(f"{base}/node", "node")
    blocks = {block: node for node in nodes for block in numbered(f"{base}/node/node{node}", "memory")}
    return read_int(f"{base}/memory/block_size_bytes", 16) or 0, blocks
