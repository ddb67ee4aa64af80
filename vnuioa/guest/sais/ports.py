"""The TCP ports on which parallel file systems serve."""

import re

from vnuioa.errors import BadInput
from vnuioa.text import listed

PRESETS = {
    "glusterfs": "24007,49152-60999",  # a brick takes any port from base-port to max-port
    "orangefs": "3334",
    "pvfs": "3334",
    "beegfs": "8003,8005",
    "lustre": "988",
    "cephfs": "3300,6789,6800-7568",
    "nfs": "2049",
}
_RANGE = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?", re.ASCII)


def parse_ports(text: str) -> frozenset[int]:
    """Parses `nfs,9000,9100-9199`."""
    ports: set[int] = set()
    for item in text.replace(",", " ").split():
        if item.lower() in PRESETS:
            ports |= parse_ports(PRESETS[item.lower()])
            continue
        if not (match := _RANGE.fullmatch(item)):
            raise BadInput(f"{item[:60]!r} is not a port, a range of ports, or one of {listed(PRESETS, 'or')}")
        first, last = int(match[1]), int(match[2] or match[1])
        if not 1 <= first <= last <= 65535:
            raise BadInput(f"{item!r} is not a port or a rising range between 1 and 65535")
        ports.update(range(first, last + 1))
    return frozenset(ports)
