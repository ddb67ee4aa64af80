"""The pins that vNUIOA has made, kept so that they can be undone, also after a crash."""

from vnuioa.model.cpusets import CpuSet, format_list, parse_list
from vnuioa.model.homes import Home
from vnuioa.model.plan import CpuTarget
from vnuioa.model.reading import Process
from vnuioa.model.settings import Settings
from vnuioa.store.records import Header, Records
from vnuioa.store.versions import Damaged, check_cpu_lists


class Entry(Header, kw_only=True):
    before: dict[int, str] = {}  # each thread's CPUs before the first pin
    ours: list[str] = []  # the CPU sets that we gave, or were about to give
    via_libvirt: bool = False
    memory_target: dict[int, int] = {}  # of the latest move, which cannot be undone
    memory_before: dict[int, int] = {}  # where it lay before the first
    damaged: bool = False  # the earlier record was lost, so undo can only widen
    online: str = ""  # the host's CPUs before the first pin
    pinning: Process | None = None  # who is at it right now
    owner: Process | None = None  # the `bench` whose own guest this is. Pauses and the daemon then have no say
    fences: dict[str, str] = {}  # the operator's pins that we placed within, by thread group
    waits_for: str = ""  # it was undone but for these CPUs, which could not be had
    home: str = ""  # the CPUs that it was placed on. It may be on wider ones of `ours`
    home_groups: dict[str, str] = {}  # the thread groups that have a home of their own
    reach: str = ""  # all that it may spill to
    dedicated: bool = False
    vcpus: int = 0
    is_watched: bool = True  # its masks may be safe only while they are watched, so they are widened when that ends
    confined_to: str = ""  # the CPUs of its nodes, if it was left on those with nobody watching

    def record_home(self, home: Home, vcpus: int) -> None:
        self.home = format_list(home.masks.default)
        self.home_groups = {group: format_list(cpus) for group, cpus in home.masks.groups.items()}
        self.reach, self.dedicated, self.vcpus = format_list(home.reach), home.dedicated, vcpus
        self.is_watched, self.confined_to = True, ""

    def operator_pins(self) -> dict[str, CpuSet]:
        return {group: parse_list(pin) for group, pin in self.fences.items()}

    def recorded_home(self) -> Home | None:
        if not self.home:
            return None
        groups = {group: parse_list(cpus) for group, cpus in self.home_groups.items()}
        return Home(CpuTarget(parse_list(self.home), groups), parse_list(self.reach), self.dedicated)

    def __post_init__(self) -> None:
        check_cpu_lists(*self.before.values(), *self.ours, self.online, *self.fences.values(), self.waits_for)
        check_cpu_lists(self.home, *self.home_groups.values(), self.reach, self.confined_to)


class Journal(Records[Entry]):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, f"{settings.state_dir}/journal", Entry)

    def read(self, uuid: str) -> Entry | None:
        try:
            return self.load(uuid)
        except Damaged:
            return None

    def not_the_daemons(self) -> set[str]:
        """The guests whose undo has begun, and those of `bench`. It is cheap enough for every tick."""
        return {entry.uuid for entry in self.recent() if entry.waits_for or entry.owner}

    def entry_for(self, uuid: str, name: str, process: Process) -> Entry:
        """The guest's entry, or a new one."""
        blank = Entry(boot_id=self.boot_id, uuid=uuid, name=name, process=process)
        try:
            return self.load(uuid) or blank
        except Damaged:
            blank.damaged = True
            return blank
