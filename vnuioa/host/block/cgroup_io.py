"""A cgroup's disk traffic. The kernel charges it every request made on its behalf, swap and mapped files included."""

import re

from vnuioa.host.block.devices import BlockDevices
from vnuioa.host.kernel_files import read_text
from vnuioa.model.disks import VolumeCounters

_V2_ROW = re.compile(r"(\d+:\d+) rbytes=(\d+) wbytes=(\d+) rios=(\d+) wios=(\d+)")
_V1_ROW = re.compile(r"(\d+:\d+) (Read|Write) (\d+)")
_STALLED = re.compile(r"some .* total=(\d+)")


def read_volume_counters(directory: str, devices: BlockDevices) -> tuple[VolumeCounters, ...] | None:
    """None if the cgroup has no I/O controller."""
    text = read_text(f"{directory}/io.stat")
    if text is None:
        rows = _version_1(directory)
    else:
        rows = {
            number: (int(r) + int(w), int(read), int(written)) for number, read, written, r, w in _V2_ROW.findall(text)
        }
    if rows is None:
        return None
    return tuple(VolumeCounters(volume, *row) for number, row in rows.items() if (volume := devices.volume(number)))


def _version_1(directory: str) -> dict[str, tuple[int, int, int]] | None:
    text = read_text(f"{directory}/blkio.throttle.io_service_bytes_recursive")
    if text is None:
        return None
    octets, requests = (
        {(number, way): int(count) for number, way, count in _V1_ROW.findall(table)}
        for table in (text, read_text(f"{directory}/blkio.throttle.io_serviced_recursive") or "")
    )
    return {
        n: (requests.get((n, "Read"), 0) + requests.get((n, "Write"), 0), count, octets.get((n, "Write"), 0))
        for (n, way), count in octets.items()
        if way == "Read"
    }


def read_stall_s(directory: str) -> float | None:
    """How long some task of the cgroup has waited for I/O. Only cgroup v2 with PSI tells."""
    found = _STALLED.match(read_text(f"{directory}/io.pressure") or "")
    return int(found[1]) / 1e6 if found else None
