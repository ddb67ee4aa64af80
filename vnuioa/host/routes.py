"""The kernel's main routing tables, from procfs: netlink's bindings would be too slow to import in the hook."""

import sys
from socket import AF_INET, AF_INET6, inet_pton
from typing import NamedTuple

from vnuioa.host.kernel_files import read_text

_RTF_UP, _RTF_REJECT = 0x1, 0x200
_BITS = {AF_INET: 32, AF_INET6: 128}


class _Route(NamedTuple):
    family: int
    network: int
    length: int
    metric: int
    device: str


class Routes:
    def __init__(self, root: str) -> None:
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
        family = AF_INET6 if ":" in address else AF_INET
        try:
            number = int.from_bytes(inet_pton(family, address), "big")
        except (OSError, ValueError):
            return None
        for route in self._routes:
            if route.family == family and (number ^ route.network) >> (_BITS[family] - route.length) == 0:
                return route.device
        return None

    def default(self) -> str | None:
        return next((route.device for route in self._routes if not route.length), None)


def _usable(flags: str) -> bool:
    return int(flags, 16) & (_RTF_UP | _RTF_REJECT) == _RTF_UP
