"""The kernel's main routing tables, from procfs: netlink's bindings would be too slow to import in the hook."""

import re
import sys
from functools import cached_property
from socket import AF_INET, AF_INET6, inet_pton
from typing import NamedTuple

from vnuioa.host.kernel_files import read_text

_RTF_UP, _RTF_REJECT = 0x1, 0x200
_BITS: dict[int, int] = {AF_INET: 32, AF_INET6: 128}


class _Route(NamedTuple):
    family: int
    network: int
    length: int
    metric: int
    device: str


class Routes:
    def __init__(self, root: str) -> None:
        self._root = root
        routes = []
        for row in map(str.split, (read_text(f"{root}/proc/net/route") or "").splitlines()[1:]):
            if len(row) > 7 and _usable(row[3]):
                network = int.from_bytes(bytes.fromhex(row[1]), sys.byteorder)
                routes.append(_Route(AF_INET, network, int(row[7], 16).bit_count(), int(row[6]), row[0]))
        for row in map(str.split, (read_text(f"{root}/proc/net/ipv6_route") or "").splitlines()):
            # Every interface that is up has link-local and multicast routes.
            if len(row) > 9 and _usable(row[8]) and not row[0].startswith(("fe80", "ff")):
                routes.append(_Route(AF_INET6, int(row[0], 16), int(row[1], 16), int(row[5], 16), row[9]))
        self._routes = sorted(routes, key=lambda route: (-route.length, route.family, route.metric))
        self.devices = {route.device for route in routes}

    def toward(self, address: str) -> str | None:
        """The device that packets for this address leave by. None also if it is no address."""
        if (parsed := parse_address(address)) is None:
            return None
        family, number = parsed
        for route in self._routes:
            if route.family == family and (number ^ route.network) >> (_BITS[family] - route.length) == 0:
                return route.device
        return None

    def is_own(self, address: str) -> bool:
        """Whether packets for it stay in this host, which the main table does not tell."""
        parsed = parse_address(address)
        loopback = parsed == (AF_INET6, 1) or (parsed is not None and parsed[0] == AF_INET and parsed[1] >> 24 == 127)
        return loopback or parsed in self._own

    @cached_property
    def _own(self) -> set[tuple[int, int]]:
        four = re.findall(r"(\S+)\n\s+/32 host LOCAL", read_text(f"{self._root}/proc/net/fib_trie") or "")
        six = re.findall(r"(?m)^[0-9a-f]{32}", read_text(f"{self._root}/proc/net/if_inet6") or "")
        return {*filter(None, map(parse_address, four)), *((AF_INET6, int(digits, 16)) for digits in six)}

    def default(self) -> str | None:
        return next((route.device for route in self._routes if not route.length), None)


def parse_address(address: str) -> tuple[int, int] | None:
    """Its family and its number."""
    family = AF_INET6 if ":" in address else AF_INET
    try:
        return family, int.from_bytes(inet_pton(family, address), "big")
    except (OSError, ValueError):
        return None


def _usable(flags: str) -> bool:
    return int(flags, 16) & (_RTF_UP | _RTF_REJECT) == _RTF_UP
