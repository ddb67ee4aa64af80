"""irqbalance, asked over its socket."""

import re
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from vnuioa.errors import Failure
from vnuioa.host.cpu.processes import identify
from vnuioa.host.kernel_files import entries
from vnuioa.model.cpusets import CpuSet, parse_mask
from vnuioa.model.reading import Process

RUN = "/run/irqbalance"
DEADLINE_S = 2.0
REQUEST_BYTES = 500  # many releases read no more of a request than this
_SOCKET = re.compile(r"irqbalance(\d+)\.sock")
_SETUP = re.compile(r"SLEEP \d+ (.*)BANNED ([0-9a-f][0-9a-f,]*)\s*", re.DOTALL)


class Bans(NamedTuple):
    irqs: frozenset[int]  # from --banirq and from the socket alike
    cpus: CpuSet


def find_irqbalance(root: str) -> Process | None:
    """One that was killed leaves its socket behind."""
    pids = (int(match[1]) for match in map(_SOCKET.fullmatch, sorted(entries(root + RUN))) if match)
    return next(filter(None, (identify(root, pid) for pid in pids)), None)


def read_bans(root: str, process: Process) -> Bans:
    setup = _SETUP.fullmatch(_ask(root, process, "setup"))
    if setup is None:
        raise Failure("irqbalance did not list its bans")
    return Bans(frozenset(map(int, re.findall(r"IRQ (\d+) ", setup[1]))), parse_mask(setup[2]))


def replace_bans(root: str, process: Process, irqs: Sequence[int]) -> None:
    """The list may be cut short, so put first what matters most, and read it back."""
    _ask(root, process, _ban_request(irqs))
    if not surely_fits(irqs) and not read_bans(root, process).irqs >= {*irqs}:
        # It never saw the end of the request, and 1.8 then takes whatever follows in its memory for more numbers.
        fitting = next(irqs[:count] for count in range(len(irqs), -1, -1) if surely_fits(irqs[:count]))
        _ask(root, process, _ban_request(fitting))


def surely_fits(irqs: Sequence[int]) -> bool:
    return len(_ban_request(irqs)) < REQUEST_BYTES


def _ban_request(irqs: Sequence[int]) -> str:
    request = "settings ban irqs"
    # A 0 ends the list unless it comes first.
    for word in [f" {irq}" for irq in sorted(irqs, key=bool)] or [" NONE"]:
        if len(request) < REQUEST_BYTES < len(request + word):
            request = request.ljust(REQUEST_BYTES)  # half a number would ban some other interrupt
        request += word
    return request


def _ask(root: str, process: Process, request: str) -> str:
    """It closes the connection once it has acted."""
    deadline, reply = time.monotonic() + DEADLINE_S, b""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(DEADLINE_S)
            connection.connect(f"{root}{RUN}/irqbalance{process.pid}.sock")
            connection.sendall(request.encode() + b"\0")  # 1.8 does not end the string itself
            with suppress(ConnectionResetError):  # it left the end of a long request unread
                while chunk := connection.recv(1 << 16):
                    reply += chunk
                    if (left := deadline - time.monotonic()) <= 0:
                        raise TimeoutError
                    connection.settimeout(left)
    except (TimeoutError, BlockingIOError) as error:
        raise Failure("irqbalance does not answer") from error
    except OSError as error:
        raise Failure(f"irqbalance cannot be asked: {error.strerror or error}") from error
    return reply.decode(errors="replace")
