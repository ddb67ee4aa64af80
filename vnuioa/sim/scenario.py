"""Scenario files, which describe a host for capacity planning and for tests. docs/scenarios.md has the format."""

import re
import uuid
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from vnuioa.analyzer.latency import describe_nic
from vnuioa.errors import BadInput
from vnuioa.files import read_toml
from vnuioa.model.affinity import estimated_vna, shares
from vnuioa.model.cpusets import CpuSet, format_list, parse_list
from vnuioa.model.definition import Attach, Definition, Interface, vcpu_group
from vnuioa.model.reading import ORDINARY, Pool, Process, Thread
from vnuioa.model.settings import NotNegative, Positive, Settings
from vnuioa.model.snapshot import Guest, Link, NodeLoad, Snapshot
from vnuioa.model.topology import Nic, Node, Topology

MAX_NODES = 64
MAX_GUESTS = 2000
Mib = Annotated[int, Meta(ge=0, le=1 << 32)]
Name = Annotated[str, Meta(min_length=1)]


class Table(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class NodeTable(Table):
    id: Annotated[int, Meta(ge=0, le=4095)]
    cpus: str
    memory_mib: Mib
    distances: list[Annotated[int, Meta(ge=1, le=255)]]
    threads_per_core: Annotated[int, Meta(ge=1, le=8)] = 1
    used_mib: Mib = 0
    hugepages: dict[str, Mib] = {}


class NicTable(Table):
    name: Name
    node: int | None = None
    gbps: Positive | None = None


class LinkTable(Table):
    name: Name
    attach: Attach
    io_per_s: NotNegative | None = None


class VmTable(Table):
    name: Name
    vcpus: Annotated[int, Meta(ge=1, le=4096)]
    memory_mib: Annotated[int, Meta(ge=1, le=1 << 32)]
    state: Literal["running", "starting", "migrating"] = "running"
    cpu_load: Annotated[float, Meta(ge=0, le=1e5)] | None = None
    cpu_nodes: Annotated[list[int], Meta(min_length=1)] | None = None
    resident_mib: dict[int, Mib] = {}
    hugepage: str | None = None
    operator_pinned: bool = False
    nics: list[LinkTable] = []


class Scenario(Table):
    nodes: list[NodeTable] = field(name="node")
    nics: list[NicTable] = field(name="nic", default_factory=list)
    vms: list[VmTable] = field(name="vm", default_factory=list)
    version: Literal[1] = 1


def load_scenario(path: str, settings: Settings) -> Snapshot:
    scenario = read_toml(path, Scenario)
    try:
        return snapshot_of(scenario, settings)
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from error


def snapshot_of(scenario: Scenario, settings: Settings) -> Snapshot:
    """Raises ValueError if the scenario contradicts itself."""
    if not 0 < len(scenario.nodes) <= MAX_NODES:
        raise ValueError(f"it has {len(scenario.nodes)} nodes; a scenario has 1 to {MAX_NODES}")
    if len(scenario.vms) > MAX_GUESTS:
        raise ValueError(f"it has {len(scenario.vms):,} guests; the limit is {MAX_GUESTS:,}")
    _no_repeats("node", (node.id for node in scenario.nodes))
    _no_repeats("nic", (nic.name for nic in scenario.nics))
    _no_repeats("vm", (vm.name for vm in scenario.vms))
    topology = _topology(scenario)
    guests = tuple(_guest(vm, topology, index) for index, vm in enumerate(scenario.vms))
    return Snapshot(
        time=0.0,
        topology=topology,
        nodes={table.id: _node_load(table, topology, guests) for table in scenario.nodes},
        devices={nic.name: describe_nic(nic, topology, settings) for nic in topology.nics},
        guests=guests,
        reserved=settings.reserved,
    )


def _no_repeats(what: str, names: Iterable[object]) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise ValueError(f"{what} {name!r} is given {count} times")


def _page_kib(text: str) -> int:
    match = re.fullmatch(r"\s*([1-9]\d{0,8})\s*([KMG])(?:I?B)?\s*", text.upper(), re.ASCII)
    if not match:
        raise ValueError(f'{text!r} is not a page size such as "2M" or "1G"')
    return int(match[1]) << 10 * "KMG".index(match[2])


def _topology(scenario: Scenario) -> Topology:
    ids = [table.id for table in scenario.nodes]
    nodes, cores = [], []
    for table in scenario.nodes:
        if len(table.distances) != len(ids):
            raise ValueError(f"node {table.id} has {len(table.distances)} distances for {len(ids)} nodes")
        try:
            cpus = sorted(parse_list(table.cpus))
        except ValueError as error:
            raise ValueError(f"the cpus of node {table.id}: {error}") from error
        width = table.threads_per_core
        cores += [frozenset(cpus[first : first + width]) for first in range(0, len(cpus), width)]
        pages = {_page_kib(size): count for size, count in table.hugepages.items()}
        memory = (table.memory_mib << 20) + sum(size * count << 10 for size, count in pages.items())
        nodes.append(Node(table.id, frozenset(cpus), memory, dict(zip(ids, table.distances, strict=True)), pages))
    claims = Counter(cpu for node in nodes for cpu in node.cpus)
    if twice := [cpu for cpu, count in claims.items() if count > 1]:
        raise ValueError(f"CPUs {format_list(twice)} are on more than one node")
    if not claims:
        raise ValueError("no node has CPUs")
    for nic in scenario.nics:
        if nic.node is not None and nic.node not in ids:
            raise ValueError(f"nic {nic.name!r} is on node {nic.node}, which is not defined")
    nics = tuple(Nic(nic.name, None, nic.node, nic.gbps) for nic in scenario.nics)
    return Topology(tuple(sorted(nodes, key=lambda node: node.id)), nics, cores=tuple(cores))


def _check_vm(vm: VmTable, topology: Topology) -> None:
    for node in (*(vm.cpu_nodes or ()), *vm.resident_mib):
        if node not in topology.node_by_id:
            raise ValueError(f"vm {vm.name!r} uses node {node}, which is not defined")
    if vm.cpu_nodes and not topology.cpus_of(vm.cpu_nodes):
        raise ValueError(f"vm {vm.name!r} has cpu_nodes {vm.cpu_nodes}, where there are no CPUs")
    for link in vm.nics:
        if all(nic.name != link.name for nic in topology.nics):
            raise ValueError(f"vm {vm.name!r} uses nic {link.name!r}, which is not defined")
    resident = sum(vm.resident_mib.values())
    if vm.state == "starting" and resident:
        raise ValueError(f"vm {vm.name!r} is starting, so it cannot have resident_mib")
    if vm.state != "starting" and not resident:
        raise ValueError(f"vm {vm.name!r} is {vm.state}, so it needs resident_mib")
    if resident > vm.memory_mib + len(vm.resident_mib):
        raise ValueError(f"vm {vm.name!r} has {resident} MiB resident, more than its memory_mib of {vm.memory_mib}")


def _guest(vm: VmTable, topology: Topology, index: int) -> Guest:
    _check_vm(vm, topology)
    identity = str(uuid.uuid5(uuid.NAMESPACE_OID, vm.name))
    definition = Definition(
        name=vm.name,
        uuid=identity,
        vcpus=vm.vcpus,
        memory_mib=vm.memory_mib,
        hugepage_kib=_page_kib(vm.hugepage) if vm.hugepage else None,
        memory_pinned=any(link.attach != "virtio" for link in vm.nics),
        interfaces=tuple(Interface(link.attach, "scenario", source=link.name) for link in vm.nics),
        operator_binding="operator_pinned" if vm.operator_pinned else None,
    )
    cpus: CpuSet = topology.cpus_of(vm.cpu_nodes) if vm.cpu_nodes else topology.cpus
    running = vm.state != "starting"
    cpu_share = shares({node.id: len(node.cpus) for node in topology.nodes if node.cpus <= cpus}) if running else {}
    resident = {node: mib for node, mib in sorted(vm.resident_mib.items()) if mib}
    return Guest(
        uuid=identity,
        definition=definition,
        state=vm.state,
        process=Process(index + 1, 0) if running else None,
        threads=(Thread(0, "vcpu", vcpu_group(0), cpus),),  # one stands for all
        cpu_load=vm.cpu_load,
        cpu_share=cpu_share,
        resident_mib=resident,
        resident_source="scenario",
        links=tuple(Link(link.name, link.attach, link.io_per_s, source="scenario") for link in vm.nics),
        vna=estimated_vna(cpu_share, resident) if running else None,
    )


def _node_load(table: NodeTable, topology: Topology, guests: tuple[Guest, ...]) -> NodeLoad:
    totals = {size: size * count >> 10 for size, count in topology.node_by_id[table.id].hugepages.items()}
    totals[ORDINARY] = table.memory_mib
    used = Counter({ORDINARY: table.used_mib})
    for guest in guests:
        used[guest.page_kib] += guest.resident_mib.get(table.id, 0)
    for page, mib in used.items():
        if mib > totals.get(page, 0):
            kind = "memory" if page == ORDINARY else f"{page} KiB hugepages"
            raise ValueError(f"node {table.id} has {totals.get(page, 0)} MiB of {kind}, but {mib} MiB is in use")
    busy = sum(guest.load * guest.cpu_share.get(table.id, 0) for guest in guests)
    return NodeLoad({page: Pool(mib, mib - used[page]) for page, mib in totals.items()}, busy)
