"""The file system that a path is on, without touching the path: a dead NFS server would hang us."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from vnuioa.host.kernel_files import read_text

_ESCAPE = re.compile(r"\\([0-7]{3})")


class Mount(NamedTuple):
    point: str
    number: str  # major:minor
    kind: str
    source: str
    options: str


def read_mounts(root: str = "", pid: int | str = "self") -> list[Mount]:
    mounts = []
    for line in (read_text(f"{root}/proc/{pid}/mountinfo") or "").split("\n"):
        own, _, shared = (part.split(" ") for part in line.partition(" - "))
        if len(own) > 4 and len(shared) > 2:
            point, source = (_ESCAPE.sub(lambda code: chr(int(code[1], 8)), text) for text in (own[4], shared[1]))
            mounts.append(Mount(point, own[2], shared[0], source, shared[2]))
    return mounts


def mount_of(path: str, mounts: Iterable[Mount]) -> Mount | None:
    """Of two on one point, the later covers the earlier."""
    above = [mount for mount in mounts if f"{path}/".startswith(f"{mount.point.rstrip('/')}/")]
    return max(reversed(above), key=lambda mount: len(mount.point), default=None)
