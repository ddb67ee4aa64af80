"""A PF's per-VF counters, over netlink.

From about 222 VFs the list outgrows its 16-bit length, and general decoders fail or stop short. This one reads the
list's members instead.
"""

import socket
import struct
from collections.abc import Iterator

from vnuioa.model.reading import IoCounter

SOURCE = "VF counters"
_RTM_NEWLINK, _RTM_GETLINK, _REQUEST = 16, 18, 1
_IFNAME, _VFINFO_LIST, _EXT_MASK, _FILTER_VF = 3, 22, 29, 1
_VF_INFO, _VF_MAC, _VF_STATS = 1, 1, 8
_PACKETS, _BYTES, _DROPS = (0, 1), (2, 3), (7, 8)  # received and sent
_HEADERS = 32  # nlmsghdr and ifinfomsg


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _attributes(data: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """The type of each, the length that it claims for its value, and everything from there on."""
    while len(data) >= 4:
        length, kind = struct.unpack_from("=HH", data)
        yield kind & 0x3FFF, length - 4, data[4:]
        data = data[max(length + -length % 4, 4) :]


def _fields(data: memoryview) -> dict[int, memoryview]:
    return {kind: rest[:length] for kind, length, rest in _attributes(data)}


def parse_vf_counters(message: bytes) -> dict[int, IoCounter]:
    """By VF index."""
    if struct.unpack_from("=4xH", message)[0] != _RTM_NEWLINK:
        return {}
    body = memoryview(message)[_HEADERS:]
    members = next((rest for kind, _, rest in _attributes(body) if kind == _VFINFO_LIST), body[:0])
    counters = {}
    for kind, length, rest in _attributes(members):
        if kind != _VF_INFO:
            break
        info = _fields(rest[:length])
        if _VF_STATS in info and _VF_MAC in info:
            stats = _fields(info[_VF_STATS])
            packets, octets, drops = (
                sum(struct.unpack("=Q", stats[way])[0] for way in ways if way in stats)
                for ways in (_PACKETS, _BYTES, _DROPS)
            )
            counters[struct.unpack_from("=I", info[_VF_MAC])[0]] = IoCounter(SOURCE, packets, octets, drops)
    return counters


class VfStatistics:
    def read(self, pf: str) -> dict[int, IoCounter]:
        body = bytes(16) + _attribute(_IFNAME, pf.encode(errors="replace") + b"\0")
        body += _attribute(_EXT_MASK, struct.pack("=I", _FILTER_VF))
        try:
            with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
                netlink.send(struct.pack("=IHHII", 16 + len(body), _RTM_GETLINK, _REQUEST, 1, 0) + body)
                size = netlink.recv_into(bytearray(1), 1, socket.MSG_PEEK | socket.MSG_TRUNC | socket.MSG_DONTWAIT)
                return parse_vf_counters(netlink.recv(size))
        except (OSError, struct.error):
            return {}
