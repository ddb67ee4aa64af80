"""The parts of libnuma that find and move another process's pages."""

import ctypes
import errno
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

MPOL_MF_MOVE = 2  # unlike MPOL_MF_MOVE_ALL, leaves pages that other processes map
UNTRIED = -errno.EAGAIN  # the kernel does not write the status of pages after the first that it fails to move


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnuma.so.1", use_errno=True)
    except OSError as error:
        raise OSError(errno.ENOENT, "libnuma is not installed (libnuma1 or numactl-libs)") from error
    pointer = ctypes.c_void_p
    library.numa_move_pages.argtypes = (ctypes.c_int, ctypes.c_ulong, pointer, pointer, pointer, ctypes.c_int)
    library.numa_migrate_pages.argtypes = (ctypes.c_int, pointer, pointer)
    library.numa_allocate_nodemask.restype = pointer
    library.numa_bitmask_setbit.argtypes = (pointer, ctypes.c_uint)
    library.numa_bitmask_free.argtypes = (pointer,)
    return library


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _move_pages(pid: int, addresses: Sequence[int], node: int | None) -> "array[int]":
    pages = array("L", addresses)
    status = array("i", (UNTRIED,)) * len(pages)
    nodes = array("i", () if node is None else (node,)) * len(pages)
    if pages:
        pointers = (values.buffer_info()[0] if values else None for values in (pages, nodes, status))
        _checked(_library().numa_move_pages(pid, len(pages), *pointers, MPOL_MF_MOVE))
    return status


def locate_pages(pid: int, addresses: Sequence[int]) -> Sequence[int]:
    """The node of each page, or a negative errno where there is no page."""
    return _move_pages(pid, addresses, None)


def move_pages(pid: int, addresses: Sequence[int], node: int) -> Sequence[int]:
    """The node that each page is now on, or a negative errno. EACCES means that it is shared."""
    return _move_pages(pid, addresses, node)


@contextmanager
def preferring(node: int) -> Iterator[None]:
    """This thread allocates on the node while that has free pages, and elsewhere after that."""
    _library().numa_set_preferred(node)
    try:
        yield
    finally:
        _library().numa_set_localalloc()


def migrate_pages(pid: int, sources: Iterable[int], destination: int) -> None:
    """Moves a whole process in one call. Its result says little: pinned pages stay, and count as moved."""
    library = _library()
    masks = [library.numa_allocate_nodemask() for _ in range(2)]
    try:
        for mask, nodes in zip(masks, (sources, (destination,)), strict=True):
            for node in nodes:
                library.numa_bitmask_setbit(mask, node)
        _checked(library.numa_migrate_pages(pid, *masks))
    finally:
        for mask in masks:
            library.numa_bitmask_free(mask)
