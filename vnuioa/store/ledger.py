"""The ledger of starts: where the hook put each guest, and what it promised it."""

import time

from msgspec import Struct

from vnuioa.model.reading import Process, Promise
from vnuioa.model.settings import Settings
from vnuioa.store.records import Header, Records
from vnuioa.store.versions import check_cpu_lists, check_paths

NO_EFFECT = "RAM that was allocated as it started was not placed"


UNITS = "/run/systemd/system"


class SystemdScope(Struct, frozen=True):
    """A guest's systemd scope."""

    scope: str
    units: str = UNITS
    fence: str = ""  # the operator's own limit on it, which comes back when ours is lifted


class Start(Header, kw_only=True):
    """Until the guest has started, `process` is the libvirt daemon, or the unit of ours, that is starting it."""

    at: float  # on the monotonic clock
    started: bool = False
    limit: SystemdScope | None = None  # a hold
    cpus: str = ""  # empty for a guest that is only counted, not placed
    groups: dict[str, str] = {}  # the thread groups that have CPUs of their own
    page_kib: int
    memory_mib: dict[int, int]
    cpu_load: dict[int, float]
    reason: str
    trouble: str = ""  # why the limit had no effect
    page_shares: dict[int, float] = {}  # of its memory by page size, if it mixes them
    file_backed: bool = False
    vcpus: int = 1
    cell_nodes: tuple[int, ...] = ()  # where each of its cells is meant to land, if QEMU touches them at once
    follower: Process | None = None  # what steers QEMU from cell to cell
    reach: str = ""  # all the CPUs that it may spill to
    dedicated: bool = False

    def __post_init__(self) -> None:
        check_cpu_lists(self.cpus, *self.groups.values(), self.reach)
        if self.limit:
            check_cpu_lists(self.limit.fence)
            check_paths(f"{self.limit.units}/{self.limit.scope}")

    def promise(self) -> Promise:
        reason = self.reason if self.cpus else ""
        age_s = time.monotonic() - self.at
        return Promise(self.uuid, age_s, self.page_kib, self.memory_mib, self.cpu_load, reason, self.page_shares)


class Ledger(Records[Start]):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, f"{settings.state_dir}/starts", Start)

    def enter(self, start: Start, seen: set[str] | None) -> bool:
        """False if a start was entered that the plan has not seen. With None for `seen`, that does not matter."""
        with self.lock():
            if seen is not None and not seen.issuperset(self.uuids()):
                return False
            self.write(start)
        return True
