"""Raw counters from one look at the host. Whatever could not be read is None."""

from typing import Literal

from msgspec import Struct

from vnuioa.model.calibration import Calibration
from vnuioa.model.cpusets import NO_CPUS, CpuSet
from vnuioa.model.definition import ORDINARY as ORDINARY
from vnuioa.model.definition import Attach, Definition
from vnuioa.model.disks import DriveCounters, VolumeCounters
from vnuioa.model.heat import Heat
from vnuioa.model.irqs import Irq, IrqLimits
from vnuioa.model.rules import Orders
from vnuioa.model.topology import Nic, Topology

GuestState = Literal["running", "paused", "starting", "migrating", "saving", "stopping", "locked", "unresponsive"]
SETTLED_STATES = ("running", "paused")
WHOLE_HOST = "host"  # in place of a guest's UUID


class Process(Struct, frozen=True):
    """Pids are reused, so a process is known by its start time too."""

    pid: int
    start_time: int


class Thread(Struct, frozen=True):
    tid: int
    role: Literal["vcpu", "iothread", "vhost", "emulator", "io_uring"]  # no snapshot lists io_uring's workers
    group: str  # the unit that libvirt pins: vcpuN, iothreadN or emulator
    cpus: CpuSet


class VcpuReading(Struct, frozen=True):
    index: int
    run_s: float
    wait_s: float | None
    cpu: int | None  # on the node where it ran last
    node_loads: tuple[int, int] | None = None  # local and remote
    numa_faults: dict[int, int] | None = None


class Fault(Struct, frozen=True):
    """A sampled guest access."""

    vcpu: int
    cpu: int
    offset_mib: int  # within guest RAM
    node: int


class IoCounter(Struct, frozen=True):
    source: str
    events: int
    bytes: int | None = None
    drops: int | None = None
    earlier: "IoCounter | None" = None  # for one that is refreshed too seldom to compare with the last tick's
    span_s: float = 0.0  # since then


class Reported(Struct, frozen=True):
    """What the guest agent claims for one NIC, each a second."""

    packets: float
    bytes: float
    interrupts: float
    requests: float  # to a parallel file system


class InterfaceReading(Struct, frozen=True):
    """A guest interface, traced to the NICs that carry it."""

    attach: Attach
    nics: tuple[Nic, ...]
    path: tuple[str, ...] = ()
    counters: tuple[IoCounter, ...] = ()  # best source first
    weight: float = 1.0
    doubt: str | None = None  # why it has no NIC, or why its NICs are a guess
    reported: Reported | None = None
    cell: int | None = None


class DiskRate(Struct, frozen=True):
    requests_per_s: float
    bytes_per_s: float
    written_bytes_per_s: float = 0.0  # of those


class RemoteDisk(Struct, frozen=True):
    """A disk on a server, traced to the NICs that lead there."""

    name: str
    nics: tuple[Nic, ...]
    path: tuple[str, ...] = ()
    doubt: str | None = None
    kernel: bool = False  # a drive of the host's, so the guest's cgroup counts its traffic
    rate: DiskRate | None = None  # otherwise libvirt does, at a pace of its own


class PassedDevice(Struct, frozen=True):
    """A drive, an HBA or a GPU that a guest drives itself."""

    name: str  # its PCI address
    node: int | None
    kind: Literal["disk", "gpu"]
    cell: int | None = None


class Residency(Struct, frozen=True):
    mib: dict[int, int]
    source: str
    measured: bool = True
    cells: tuple[dict[int, int], ...] = ()  # sampled, for a guest with several cells of its own


class GuestReading(Struct, frozen=True):
    uuid: str
    definition: Definition
    state: GuestState
    process: Process | None = None
    cpu_s: float | None = None
    vcpus: tuple[VcpuReading, ...] = ()
    threads: tuple[Thread, ...] = ()
    cgroup_cpus: CpuSet | None = None
    residency: Residency | None = None
    interfaces: tuple[InterfaceReading, ...] = ()
    faults: tuple[Fault, ...] = ()
    volumes: tuple[VolumeCounters, ...] | None = None
    io_stall_s: float | None = None
    major_faults: int | None = None
    remote_disks: tuple[RemoteDisk, ...] = ()
    passed: tuple[PassedDevice, ...] = ()
    heat: Heat | None = None
    halt_poll_s: float | None = None  # the part of cpu_s that halted vCPUs spent spinning in KVM
    cgroup_memory_nodes: frozenset[int] | None = None  # its effective cpuset.mems

    @property
    def nics(self) -> list[Nic]:
        """Those that carry its packets or its disks."""
        return [nic for interface in self.interfaces for nic in interface.nics] + [
            n for disk in self.remote_disks for n in disk.nics
        ]


class Pool(Struct, frozen=True):
    """A node's ordinary memory, or its hugepages of one size."""

    total_mib: int
    free_mib: int
    cache_mib: int = 0  # reclaimable
    promised_mib: int = 0  # to starting guests
    kept_mib: int = 0  # for guests that are bound here. It bars arrivals, but crowds nobody out

    @property
    def available_mib(self) -> int:
        return self.free_mib + self.cache_mib - self.promised_mib

    @property
    def room_mib(self) -> int:
        return self.available_mib - self.kept_mib


class NodeReading(Struct, frozen=True):
    pools: dict[int, Pool]  # by page size in KiB
    busy_s: float | None = None
    bound_s: float | None = None  # the part of busy_s that is no guest's and cannot leave the node


class Promise(Struct, frozen=True):
    """What the hook set aside for a guest as it started."""

    uuid: str
    age_s: float
    page_kib: int
    memory_mib: dict[int, int]
    cpu_load: dict[int, float]
    reason: str
    page_shares: dict[int, float] = {}  # if it mixes page sizes


class Reading(Struct, frozen=True):
    time: float
    topology: Topology
    nodes: dict[int, NodeReading]
    guests: tuple[GuestReading, ...]
    notes: tuple[str, ...] = ()
    promises: tuple[Promise, ...] = ()
    calibrations: dict[str, Calibration] = {}  # by PCI address
    nic_bytes: dict[str, tuple[int, int]] = {}  # received and sent by the host's own interface
    polling_cpus: CpuSet = NO_CPUS  # Open vSwitch's
    irqs: tuple[Irq, ...] = ()  # with their rates, since they are not read at every look
    irq_nics: tuple[Nic, ...] = ()  # their owners, which no guest need use
    drives: tuple[DriveCounters, ...] = ()  # those that guests have used
    stopped: tuple[Definition, ...] = ()  # the guests that are defined with a binding, and do not run
    pauses: dict[str, str] = {}  # the operator's, with their reasons, by UUID or WHOLE_HOST
    busy: dict[str, str] = {}  # the guests that the hook or `rehome` is at work on, with the reason
    placed: frozenset[str] = frozenset()  # those that have a placement of ours to take back
    irq_limits: IrqLimits = IrqLimits()
    drive_bounds: dict[str, float] = {}  # configured, in bytes a second
    orders: Orders = Orders()
