"""Throttles or suspends a guest through its cgroup, which libvirt knows nothing of and no migration takes along."""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct

from vnuioa.errors import Failure
from vnuioa.host import cgroup_controls as controls
from vnuioa.host.cgroup_controls import UNLIMITED
from vnuioa.host.cgroups import guest_cgroup, machine_cgroups
from vnuioa.host.cpu.processes import find_qemu, is_alive
from vnuioa.host.status_files import read_status_files
from vnuioa.managers.holds import Holds, Owned, this_process
from vnuioa.managers.records import VERSION
from vnuioa.managers.stored import Damaged
from vnuioa.model.plan import Outcome
from vnuioa.model.reading import Process
from vnuioa.model.settings import Settings

RELEASED = "it is no longer held back"
NOBODY = Process(0, 0)
_GONE = (errno.ENOENT, errno.ENODEV)  # the cgroup or the device, and the hold with it


class Limit(Struct):
    theirs: str  # what the operator had set
    ours: list[str]  # what we set, or were about to


class DiskHoldRecord(Owned, kw_only=True):
    cgroup: str
    limits: dict[str, Limit] = {}  # by keys such as "8:0 rbps"
    frozen: list[str] = []  # cgroups
    damaged: bool = False  # what the operator's limits were is lost


def _released(hold: DiskHoldRecord) -> str:
    if not hold.damaged:
        return RELEASED
    return f"its vCPUs run again; its record was damaged, so any limit in {hold.cgroup}/io.max stays"


class DiskHolds(Holds[DiskHoldRecord]):
    def __init__(self, settings: Settings, root: str = "") -> None:
        # In memory: the state directory may lie on the very drive that is saturated.
        super().__init__(settings, f"{settings.runtime_dir}/held", DiskHoldRecord)
        self._root = root

    def write(self, record: DiskHoldRecord, *, anyhow: bool = False) -> None:
        """A copy goes on the guest's cgroup, where it lasts exactly as long as the hold could."""
        super().write(record, anyhow=anyhow)
        controls.write_mark(record.cgroup, msgspec.json.encode(record))

    def uuids(self) -> list[str]:
        return sorted({*super().uuids(), *self._copies()})

    def load(self, uuid: str, *, even_void: bool = False) -> DiskHoldRecord | None:
        try:
            return super().load(uuid, even_void=even_void) or self._copies().get(uuid)
        except Damaged:
            return self._copies().get(uuid) or self._guessed(uuid)

    def _copies(self) -> dict[str, DiskHoldRecord]:
        copies = {}
        for cgroup in machine_cgroups(self._root):
            with suppress(msgspec.DecodeError):
                hold = msgspec.json.decode(controls.read_mark(cgroup) or b"", type=DiskHoldRecord)
                if hold.version == VERSION and hold.cgroup == cgroup and is_alive("", hold.process):
                    copies[hold.uuid] = hold
        return copies

    def _guessed(self, uuid: str) -> DiskHoldRecord | None:
        """A damaged record still says that we held this guest, so whatever is frozen in it is ours."""
        definition = read_status_files(self._root, containing=uuid).get(uuid)
        name = definition.name if definition else uuid
        process = find_qemu(self._root, name, uuid, hwuuid=definition.hwuuid if definition else None)
        cgroup = guest_cgroup(self._root, process.pid, "io") if process else None
        if process is None or cgroup is None:
            return None
        hold = DiskHoldRecord(boot_id=self.boot_id, uuid=uuid, name=name, process=process, owner=NOBODY, cgroup=cgroup)
        hold.frozen, hold.damaged = list(filter(controls.is_frozen, controls.vcpu_cgroups(cgroup))), True
        return hold

    def throttle(self, uuid: str, name: str, process: Process, wanted: Mapping[str, int]) -> None:
        """Makes these the guest's only limits of ours. A tighter one of the operator's stays."""
        with self.lock():
            hold = self._hold_for(uuid, name, process)
            self._lift(hold, [key for key in hold.limits if key not in wanted])
            current, values = controls.read_byte_limits(hold.cgroup), {}
            for key, rate in wanted.items():
                now, limit = current.get(key, UNLIMITED), hold.limits.get(key)
                theirs = limit.theirs if limit and now in limit.ours else now
                values[key] = str(rate if theirs == UNLIMITED else min(rate, int(theirs)))
                hold.limits[key] = Limit(theirs, [now, values[key]])
            self.write(hold)
            for key, value in values.items():
                if value != current.get(key):
                    controls.write_byte_limit(hold.cgroup, key, value)
                hold.limits[key].ours = [value]
            self.write(hold)
            if not values.items() <= controls.read_byte_limits(hold.cgroup).items():
                raise Failure("its io.max did not take the limit")

    def suspend(self, uuid: str, name: str, process: Process) -> None:
        """Only the vCPUs, so that requests in flight complete. To libvirt the guest goes on running."""
        with self.lock():
            hold = self._hold_for(uuid, name, process)
            groups = controls.vcpu_cgroups(hold.cgroup)
            if not groups or not os.path.exists(f"{groups[0]}/cgroup.freeze"):
                raise Failure("its vCPUs have no cgroup v2 groups of their own to freeze")
            fresh = [group for group in groups if not controls.is_frozen(group)]
            hold.frozen = sorted({*hold.frozen, *fresh})
            self.write(hold)
            for group in fresh:
                controls.set_frozen(group, True)

    def release(self, uuid: str) -> DiskHoldRecord | None:
        with self.lock():
            hold = self.load(uuid)
            if hold:
                for group in hold.frozen:
                    try:
                        controls.set_frozen(group, False)
                    except OSError as error:
                        if error.errno not in _GONE:
                            raise
                self._lift(hold, list(hold.limits))
                controls.remove_mark(hold.cgroup)
            self.remove(uuid)
        return hold

    def release_each(self, uuids: list[str]) -> Iterator[Outcome]:
        names = self.names() if uuids else {}
        for uuid in uuids:
            try:
                if hold := self.release(uuid):
                    yield Outcome("release_hold", hold.name, uuid, True, _released(hold))
            except (Failure, OSError) as error:
                yield Outcome("release_hold", names.get(uuid, uuid), uuid, False, str(error))

    def _hold_for(self, uuid: str, name: str, process: Process) -> DiskHoldRecord:
        cgroup, owner = guest_cgroup(self._root, process.pid, "io"), this_process()
        if cgroup is None or not is_alive("", process):
            raise Failure("it has stopped, or has no cgroup v2 group of its own")
        blank = DiskHoldRecord(boot_id=self.boot_id, uuid=uuid, name=name, process=process, owner=owner, cgroup=cgroup)
        hold = self.load(uuid) or blank
        hold.owner = owner
        return hold

    def _lift(self, hold: DiskHoldRecord, keys: list[str]) -> None:
        current = controls.read_byte_limits(hold.cgroup) if keys and os.path.isdir(hold.cgroup) else {}
        for key in keys:
            limit = hold.limits.pop(key)
            try:
                if current.get(key) in limit.ours:
                    controls.write_byte_limit(hold.cgroup, key, limit.theirs)
            except OSError as error:
                if error.errno not in _GONE:
                    raise
