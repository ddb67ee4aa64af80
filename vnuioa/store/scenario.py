"""The tables and keys of a scenario file. docs/scenarios.md describes them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from vnuioa.model.definition import Attach
from vnuioa.model.settings import NotNegative, Positive

ORDINARY_PAGES = "ordinary"
Mib = Annotated[int, Meta(ge=0, le=1 << 32)]
Load = Annotated[float, Meta(ge=0, le=1e5)]
Pci = Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]$")]
PatternSeconds = Annotated[float, Meta(ge=0.01, le=1e9)]
Name = Annotated[str, Meta(min_length=1)]


class TomlTable(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class NodeTable(TomlTable):
    id: Annotated[int, Meta(ge=0, le=4095)]
    cpus: str
    memory_mib: Mib
    distances: list[Annotated[int, Meta(ge=1, le=255)]]
    threads_per_core: Annotated[int, Meta(ge=1, le=8)] = 1
    used_mib: Mib = 0
    hugepages: dict[str, Mib] = {}
    cores: list[str] = []
    l3_domains: list[str] = []
    isolated: str = ""
    cpu_load: Load = 0
    isolcpus: str = ""
    kept_mib: dict[str, Mib] = {}  # by page size, or ORDINARY_PAGES


class NicTable(TomlTable):
    name: Name
    node: int | None = None
    gbps: Positive | None = None
    irqs: Annotated[list[str], Meta(max_length=4096)] = []  # the CPUs of each queue's interrupt
    pci: Pci | None = None


class LinkTable(TomlTable):
    name: Name
    attach: Attach
    io_per_s: NotNegative | None = None
    cell: Annotated[int, Meta(ge=0)] | None = None  # that the guest sees it on


class DeviceTable(TomlTable):
    name: Name
    node: int | None = None
    pci: Pci | None = None


class DriveTable(DeviceTable):
    mib_per_s: Positive | None = None  # the most that it carries


class DiskTable(TomlTable):
    name: Name  # of a drive, or of the NIC that leads to its server
    io_per_s: NotNegative | None = None
    passthrough: bool = False
    mib_per_s: NotNegative | None = None  # what the guest asks of a drive


class CellTable(TomlTable):
    vcpus: str
    memory_mib: Mib
    resident_mib: dict[int, Mib] = {}


class VmTable(TomlTable):
    name: Name
    vcpus: Annotated[int, Meta(ge=1, le=4096)]
    memory_mib: Annotated[int, Meta(ge=1, le=1 << 32)]
    state: Literal["running", "starting", "migrating"] = "running"
    cpu_load: Load | None = None
    cpu_nodes: Annotated[list[int], Meta(min_length=1)] | None = None
    resident_mib: dict[int, Mib] = {}
    hugepage: str | None = None
    operator_pinned: bool = False
    nics: list[LinkTable] = []
    cpus: str = ""
    cpuset: str = ""
    memory_pinned: bool = False
    cells: list[CellTable] = []
    disks: list[DiskTable] = []
    gpus: list[Name] = []
    pins: dict[Annotated[str, Meta(pattern=r"^(emulator|(vcpu|iothread)(0|[1-9]\d{0,4}))$")], str] = {}
    numatune: str = ""
    page_mib: dict[str, Mib] = {}
    cpu_pattern: Annotated[list[tuple[PatternSeconds, Load]], Meta(max_length=100_000)] = []


class Scenario(TomlTable):
    nodes: list[NodeTable] = field(name="node")
    nics: list[NicTable] = field(name="nic", default_factory=list)
    vms: list[VmTable] = field(name="vm", default_factory=list)
    version: Literal[1] = 1
    drives: list[DriveTable] = field(name="drive", default_factory=list)
    gpus: list[DeviceTable] = field(name="gpu", default_factory=list)
