"""Asks the kernel for its TCP connections, and for the interface that each uses."""

import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _INET_DIAG_INFO = 4, 20, 2
_RTM_GETROUTE, _RTA_DST, _RTA_SRC, _RTA_OIF = 26, 1, 2, 4
_REQUEST, _DUMP, _ERROR, _DONE = 0x1, 0x300, 2, 3
_CARRYING = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8  # ESTABLISHED, and half closed: FIN_WAIT1, FIN_WAIT2, CLOSE_WAIT
_HEADER, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=HH")
_PORTS, _DIAG = struct.Struct("!4xHH"), struct.Struct("=8x16s16sI24xI")
_SEGMENTS = struct.Struct("=136xII")  # tcpi_segs_out and tcpi_segs_in
_ROUTE = struct.Struct("=BBB9x")
_V4_MAPPED = bytes(10) + b"\xff\xff"


class Connection(NamedTuple):
    inode: int
    ports: tuple[int, int]
    local: bytes
    remote: bytes
    bound_to: int  # an interface's index, or 0
    segments: int  # both ways, modulo 2**32


def connections() -> Iterator[Connection]:
    """Those of this network namespace that a process holds."""
    for family in (socket.AF_INET, socket.AF_INET6):
        request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _CARRYING)
        for message in _ask(_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP, request):
            local, remote, bound_to, inode = _DIAG.unpack_from(message)
            info = _attribute(message, _DIAG.size, _INET_DIAG_INFO)
            if not inode or len(info) < _SEGMENTS.size:
                continue
            if family == socket.AF_INET:
                local, remote = local[:4], remote[:4]
            elif remote.startswith(_V4_MAPPED):
                local, remote = local[12:], remote[12:]
            segments = sum(_SEGMENTS.unpack_from(info)) % 2**32
            yield Connection(inode, _PORTS.unpack_from(message), local, remote, bound_to, segments)


def interface_of(connection: Connection) -> str | None:
    """The kernel's own lookup, unlike the main table, knows source rules and which addresses are local."""
    size = len(connection.remote)
    request = _ROUTE.pack(socket.AF_INET if size == 4 else socket.AF_INET6, 8 * size, 8 * size)
    for kind, address in ((_RTA_DST, connection.remote), (_RTA_SRC, connection.local)):
        request += _ATTRIBUTE.pack(_ATTRIBUTE.size + size, kind) + address
    try:
        if connection.bound_to:
            return socket.if_indextoname(connection.bound_to)
        (route,) = _ask(socket.NETLINK_ROUTE, _RTM_GETROUTE, 0, request)
        return socket.if_indextoname(*struct.unpack("=I", _attribute(route, _ROUTE.size, _RTA_OIF)))
    except (OSError, struct.error):
        return None


def _ask(protocol: int, kind: int, flags: int, request: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as link:
        link.settimeout(2)
        link.send(_HEADER.pack(_HEADER.size + len(request), kind, _REQUEST | flags, 1, 0) + request)
        while True:
            data, offset = link.recv(1 << 16), 0
            while offset < len(data):
                length, answer, *_ = _HEADER.unpack_from(data, offset)
                message = data[offset + _HEADER.size : offset + length]
                if answer in (_ERROR, _DONE):
                    if code := -struct.unpack_from("=i", message)[0]:
                        raise OSError(code, f"the kernel does not describe its connections: {os.strerror(code)}")
                    return
                yield message
                offset += length + 3 & ~3
            if not flags:
                return


def _attribute(message: bytes, offset: int, wanted: int) -> bytes:
    while offset + _ATTRIBUTE.size <= len(message):
        length, kind = _ATTRIBUTE.unpack_from(message, offset)
        if kind == wanted:
            return message[offset + _ATTRIBUTE.size : offset + length]
        offset += max(length + 3 & ~3, _ATTRIBUTE.size)
    return b""
