"""One short run of the kernel's DAMON over some address ranges, through sysfs.

That interface has no owners, and a change to its number of monitors wipes them all, so it is used only when empty.
"""

import errno
import os
from collections.abc import Sequence
from contextlib import suppress

from vnuioa.host.kernel_files import entries, numbered, read_int, read_text

MONITORS = "/sys/kernel/mm/damon/admin/kdamonds"
MODULES = "/sys/module"
LOOK_US, LOOKS = 100_000, 20  # each look checks one random page of each range
_ANY = {"sz": (1 << 63) - 1, "nr_accesses": (1 << 31) - 1, "age": (1 << 31) - 1}

Span = tuple[int, int]


class Damon:
    def __init__(self, root: str = "") -> None:
        self._monitors, self._modules = root + MONITORS, root + MODULES
        self._monitor = f"{self._monitors}/0"
        self._context = f"{self._monitor}/contexts/0"

    @property
    def exists(self) -> bool:
        return os.path.isdir(self._monitors)

    def why_busy(self) -> str | None:
        """Says who else is using DAMON, or returns None if nobody is.

        The kernel's own users, such as DAMON_STAT, run monitors that exclude all others and that sysfs does not count.
        """
        for module in sorted(name for name in entries(self._modules) if name.startswith("damon_")):
            if (read_text(f"{self._modules}/{module}/parameters/enabled") or "").strip() == "Y":
                return f"the kernel's {module.upper()} is using it"
        return None if read_int(f"{self._monitors}/nr_kdamonds") == 0 else "another program has set it up"

    def target(self) -> int | None:
        """The pid that the only monitor is set up for: 0 if for none yet, and None if there are other monitors."""
        if read_int(f"{self._monitors}/nr_kdamonds") != 1:
            return None
        return read_int(f"{self._context}/targets/0/pid_target") or 0

    def count_accesses(self, pid: int, spans: Sequence[Span]) -> dict[int, int]:
        """How many looks found each range accessed, by its start. Takes about 2 s, and must be followed by `clear`."""
        context, scheme = self._context, f"{self._context}/schemes/0"
        _write(f"{self._monitors}/nr_kdamonds", 1)
        _write(f"{self._monitor}/contexts/nr_contexts", 1)
        values: dict[str, object] = {
            "targets/nr_targets": 1,
            "targets/0/pid_target": pid,
            "operations": "fvaddr",
            "monitoring_attrs/intervals/sample_us": LOOK_US,
            "monitoring_attrs/intervals/aggr_us": LOOK_US * LOOKS,
            # Equal bounds keep it from merging and splitting the ranges.
            "monitoring_attrs/nr_regions/min": len(spans),
            "monitoring_attrs/nr_regions/max": len(spans),
            "targets/0/regions/nr_regions": len(spans),
            "schemes/nr_schemes": 1,
            "schemes/0/action": "stat",
            **{f"schemes/0/access_pattern/{name}/max": most for name, most in _ANY.items()},
        }
        for index, (start, end) in enumerate(sorted(spans)):
            values |= {f"targets/0/regions/{index}/start": start, f"targets/0/regions/{index}/end": end}
        for name, value in values.items():
            _write(f"{context}/{name}", value)
        try:
            _write(f"{self._monitor}/state", "on")
        except OSError as error:
            if error.errno == errno.EBUSY:  # a user that `why_busy` cannot see, such as one of the debugfs interface
                raise OSError(errno.EBUSY, "another monitor has it to itself") from error
            raise
        _write(f"{self._monitor}/state", "update_schemes_tried_regions")  # returns once the looks are done
        regions = (f"{scheme}/tried_regions/{index}" for index in numbered(f"{scheme}/tried_regions"))
        if counts := {read_int(f"{each}/start") or 0: read_int(f"{each}/nr_accesses") or 0 for each in regions}:
            return counts
        raise OSError(errno.ENODATA, "it reported no regions")

    def clear(self) -> None:
        if (read_text(f"{self._monitor}/state") or "").strip() == "on":
            with suppress(OSError):  # it has ended with its target
                _write(f"{self._monitor}/state", "off")
        _write(f"{self._monitors}/nr_kdamonds", 0)


def _write(path: str, value: object) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(str(value).encode())
