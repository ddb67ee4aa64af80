"""An interface's offloads, as `ethtool -k` names them."""

import ctypes
import fcntl
import socket
import struct

_SIOCETHTOOL = 0x8946
_GSTRINGS, _GSSET_INFO, _GFEATURES, _SFEATURES = 0x1B, 0x37, 0x3A, 0x3B
_FEATURE_NAMES = 4
_NAME_BYTES = 32


def is_wanted(interface: str, offload: str) -> bool:
    word, bit, words = _locate(interface, offload)
    blocks = _ethtool(interface, struct.pack("II", _GFEATURES, words), 16 * words)
    _available, wanted = struct.unpack_from("II", blocks, 16 * word)
    return bool(wanted & bit)


def want(interface: str, offload: str, on: bool) -> None:
    word, bit, words = _locate(interface, offload)
    blocks = (struct.pack("II", bit, bit if on else 0) if each == word else bytes(8) for each in range(words))
    _ethtool(interface, struct.pack("II", _SFEATURES, words) + b"".join(blocks), 0)


def _locate(interface: str, offload: str) -> tuple[int, int, int]:
    """Its word and bit, which differ between kernels, and how many words there are."""
    (count,) = struct.unpack("I", _ethtool(interface, struct.pack("IIQ", _GSSET_INFO, 0, 1 << _FEATURE_NAMES), 4))
    table = _ethtool(interface, struct.pack("III", _GSTRINGS, _FEATURE_NAMES, count), count * _NAME_BYTES)
    names = [table[start : start + _NAME_BYTES].rstrip(b"\0") for start in range(0, len(table), _NAME_BYTES)]
    if offload.encode() not in names:
        raise OSError(f"the kernel knows no offload {offload}")
    position = names.index(offload.encode())
    return position // 32, 1 << position % 32, (count + 31) // 32


def _ethtool(interface: str, command: bytes, answer_bytes: int) -> bytes:
    buffer = ctypes.create_string_buffer(command, len(command) + answer_bytes)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCETHTOOL, struct.pack("16sP24x", interface.encode(), ctypes.addressof(buffer)))
    return buffer.raw[len(command) :]
