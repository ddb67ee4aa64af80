"""The process that moves one guest's pages. It reads a MoveRequest on standard input and prints a MoveResult.

It is a process because a thread inside migrate_pages cannot be stopped, and would keep the daemon from exiting.
"""

import ctypes
import errno
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from vnuioa.host.cpu.processes import is_alive
from vnuioa.host.memory import libnuma, page_query
from vnuioa.host.memory.address_space import MIB, read_mappings
from vnuioa.model.reading import Process

CHUNK_BYTES = 16 * MIB
RETRY_PAUSES_S = (0.001, 0.01, 0.05)
LAST_PAUSES_S = (0.2, 0.5, 1.0)  # for the pages that were still busy after those, all together at the end
LAST_PAGES = 4096
_PR_SET_PDEATHSIG = 1
_CAPABILITY_VERSION_3 = 0x20080522
_CAP_SYS_NICE = 23


class Transfer(Struct):
    destination: int
    limit_mib: int
    sources: dict[int, int | None]  # node -> the most MiB to take from it, or None for all
    span: tuple[int, int] | None = None  # addresses; None for the whole process
    first: list[tuple[int, int]] = []  # the hot addresses within that
    only_first: bool = False


class MoveRequest(Struct):
    parent: int
    process: Process
    transfers: list[Transfer]
    page_bytes: int
    mib_per_s: float
    single_call: bool


class MoveResult(Struct):
    shared_mib: int = 0
    error: str | None = None


def _give_up_moving_shared_pages() -> None:
    """With CAP_SYS_NICE, migrate_pages would drag along the pages that KSM shares with other guests."""
    libc = ctypes.CDLL(None, use_errno=True)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()
    failed = libc.capget(header, sets)
    sets[0] &= ~(1 << _CAP_SYS_NICE)
    if failed or libc.capset(header, sets):
        raise OSError(ctypes.get_errno(), "cannot drop CAP_SYS_NICE")


def _chunks(request: MoveRequest, transfer: Transfer) -> Iterator[range]:
    # An ordinary page of QEMU's own would be counted as a hugepage, and use up the room for one.
    mappings = [m for m in read_mappings("", request.process.pid) if m.may_have_pages_of(request.page_bytes)]
    spans = [transfer.span] if transfer.span else [(m.start, m.end) for m in mappings if m.holds_memory]
    width = max(CHUNK_BYTES, request.page_bytes)
    for start, end in (*transfer.first, *([] if transfer.only_first else spans)):
        for first in range(start, end, width):
            yield range(first, min(first + width, end), request.page_bytes)


def _move_with_retries(pid: int, addresses: list[int], node: int, *, last: bool = False) -> tuple[int, list[int]]:
    """Returns how many are shared, and those still busy.

    A page under I/O is busy for a moment, and the kernel gives up on those after it. So in the end each goes alone.
    """
    shared = 0
    for pause in (*(LAST_PAUSES_S if last else RETRY_PAUSES_S), None):
        groups = [[address] for address in addresses] if last else [addresses]
        statuses = [status for group in groups for status in libnuma.move_pages(pid, group, node)]
        shared += statuses.count(-errno.EACCES)
        unsure = [a for a, status in zip(addresses, statuses, strict=True) if status in (libnuma.UNTRIED, -errno.EBUSY)]
        addresses = [a for a, at in zip(unsure, libnuma.locate_pages(pid, unsure), strict=True) if 0 <= at != node]
        if not addresses or pause is None:
            break
        time.sleep(pause)
    return shared, addresses


def _locate(pid: int, chunk: range, transfer: Transfer) -> Sequence[int]:
    """A page that the kernel's query does not see cannot be moved either, until it has been touched."""
    nodes = libnuma.locate_pages(pid, chunk)
    hidden = [page for page, node in page_query.hidden_pages(pid, chunk, nodes).items() if node in transfer.sources]
    if not hidden:
        return nodes
    with libnuma.preferring(transfer.destination):  # without a policy, the balancer would draw them to our own node
        page_query.reveal(pid, hidden)
    return libnuma.locate_pages(pid, chunk)


def _move_in_chunks(request: MoveRequest, transfer: Transfer) -> int:
    """Returns the bytes that stayed because they are shared."""
    pid, page = request.process.pid, request.page_bytes
    allowed = transfer.limit_mib * MIB // page
    quota = Counter({node: allowed if mib is None else mib * MIB // page for node, mib in transfer.sources.items()})
    shared, busy = 0, list[int]()
    for chunk in _chunks(request, transfer):
        began = time.monotonic()
        if allowed <= 0 or not is_alive("", request.process):
            break
        nodes = _locate(pid, chunk, transfer)
        chosen = []
        for source in transfer.sources.keys() & set(nodes):
            found = [address for address, node in zip(chunk, nodes, strict=True) if node == source][: quota[source]]
            quota[source] -= len(found)
            chosen += found
        if chosen := chosen[:allowed]:
            refused, left = _move_with_retries(pid, chosen, transfer.destination)
            busy += left[: LAST_PAGES - len(busy)]
            shared += refused
            allowed -= len(chosen) - refused
            time.sleep(max((len(chosen) - refused) * page / MIB / request.mib_per_s - (time.monotonic() - began), 0))
    if busy and is_alive("", request.process):
        shared += _move_with_retries(pid, busy, transfer.destination, last=True)[0]
    return shared * page


def carry_out(request: MoveRequest) -> MoveResult:
    shared = 0
    try:
        _give_up_moving_shared_pages()
        for transfer in request.transfers:
            if request.single_call and is_alive("", request.process):
                libnuma.migrate_pages(request.process.pid, transfer.sources, transfer.destination)
            # After a single call, this retries what was busy and finds out what is shared.
            shared += _move_in_chunks(request, transfer)
    except OSError as error:
        return MoveResult(shared // MIB, error.strerror)
    return MoveResult(shared // MIB)


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=MoveRequest)
    if os.getppid() == request.parent:
        sys.stdout.buffer.write(msgspec.json.encode(carry_out(request)))


if __name__ == "__main__":
    main()
