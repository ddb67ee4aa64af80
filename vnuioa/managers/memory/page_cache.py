"""Frees one node's page cache for a guest that is about to start. Left alone, the kernel would spill instead.

It fills the node with ballast and lets go. The ballast only prefers the node, and pages that land elsewhere are then
migrated to it. A migration reclaims on that node alone and, unlike a bound allocation, never calls the OOM killer.
"""

import ctypes
import mmap
import os
import time
from contextlib import ExitStack, suppress

from vnuioa.host import cgroups
from vnuioa.host.kernel_files import PAGE_BYTES, numbered
from vnuioa.host.memory import libnuma
from vnuioa.host.memory.address_space import MIB
from vnuioa.host.memory.nodes import read_pools
from vnuioa.model.definition import ORDINARY
from vnuioa.model.reading import Pool

CHUNK_MIB = 16


def _pool(node: int) -> Pool:
    return read_pools("", node).get(ORDINARY, Pool(0, 0))


def free_cache(node: int, needed_mib: int, floor: int, deadline: float) -> int:
    """Returns the MiB of the node that it could show to be free, which may be less than needed.

    It stops once the node's free memory and cache are down to `floor` MiB.
    """
    headroom = cgroups.memory_headroom("", os.getpid())
    wanted = needed_mib if headroom is None else min(needed_mib, headroom // MIB // 2)
    nodes = numbered("/sys/devices/system/node", "node")
    held = 0
    with ExitStack() as ballast, libnuma.preferring(node):
        while held < wanted and time.monotonic() < deadline:
            here, everywhere = _pool(node), [_pool(other) for other in nodes]
            # What is left must serve whoever is bound to this node, and the host as a whole.
            if here.free_mib + here.cache_mib < floor or sum(p.free_mib + p.cache_mib for p in everywhere) < 2 * floor:
                break
            chunk = ballast.enter_context(mmap.mmap(-1, CHUNK_MIB * MIB, flags=mmap.MAP_PRIVATE))
            if not _bring_to(node, chunk):
                break
            held += CHUNK_MIB
    return held


def _bring_to(node: int, chunk: mmap.mmap) -> bool:
    # QEMU asks for huge pages, and takes them from another node if this one has only small ones free.
    with suppress(OSError):
        chunk.madvise(mmap.MADV_HUGEPAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(chunk))
    pages = range(start, start + len(chunk), PAGE_BYTES)
    chunk[::PAGE_BYTES] = b"\1" * len(pages)  # the kernel drops pages of zeros when it splits a huge one
    for _ in range(3):
        with suppress(OSError):  # ENOMEM: this round of reclaim was not enough
            libnuma.move_pages(0, pages, node)
        if libnuma.locate_pages(0, pages).count(node) == len(pages):
            return True
    return False
