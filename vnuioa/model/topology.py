"""The host's hardware: nodes, cores, caches and network functions."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache

from msgspec import Struct

from vnuioa.model.cpusets import NO_CPUS, CpuSet, union

LOCAL_DISTANCE = 10
SIBLING_WORTH = 0.25  # what a core gains from running more than one thread


class Node(Struct, frozen=True):
    id: int
    cpus: CpuSet
    memory_bytes: int | None
    distances: dict[int, int] = {}
    hugepages: dict[int, int] = {}  # page size in KiB -> pages in the pool


class Nic(Struct, frozen=True):
    """A network interface that a PCI function backs."""

    name: str
    pci: str | None
    node: int | None
    gbps: float | None = None


class NetworkFunction(Struct, frozen=True):
    """A PCI network function, which need not have an interface on the host."""

    pci: str
    node: int | None
    physfn: str | None = None
    vf_index: int | None = None
    serial_bus: bool = False  # by its PCI class, as some InfiniBand adapters are


class Topology(Struct, frozen=True, dict=True):
    nodes: tuple[Node, ...]
    nics: tuple[Nic, ...] = ()
    functions: tuple[NetworkFunction, ...] = ()
    cores: tuple[CpuSet, ...] = ()
    l3_domains: tuple[CpuSet, ...] = ()
    isolated: CpuSet = NO_CPUS
    offline: CpuSet = NO_CPUS
    isolcpus: CpuSet = NO_CPUS  # of the isolated, those that libvirt keeps guests off too; it ignores nohz_full

    @cached_property
    def node_by_id(self) -> dict[int, Node]:
        return {node.id: node for node in self.nodes}

    @cached_property
    def node_of(self) -> dict[int, int]:
        return {cpu: node.id for node in self.nodes for cpu in node.cpus}

    @cached_property
    def cpus(self) -> CpuSet:
        return frozenset(self.node_of)

    @cached_property
    def _core_of(self) -> dict[int, CpuSet]:
        return {cpu: core for core in self.cores for cpu in core}

    @cached_property
    def cpus_per_node(self) -> Callable[[CpuSet], Mapping[int, int]]:
        """How many of these CPUs each node has. Many guests share each set, so the answers are kept."""
        nodes = self.nodes
        return lru_cache(256)(lambda cpus: {node.id: count for node in nodes if (count := len(node.cpus & cpus))})

    def nodes_of(self, cpus: CpuSet) -> tuple[int, ...]:
        return tuple(self.cpus_per_node(cpus))

    def cpus_of(self, nodes: Iterable[int]) -> CpuSet:
        return union(self.node_by_id[node].cpus for node in nodes)

    def l3_within(self, cpus: CpuSet) -> list[CpuSet]:
        return [domain & cpus for domain in self.l3_domains if not domain.isdisjoint(cpus)]

    def l3_of(self, cpus: CpuSet) -> tuple[int, ...]:
        """The numbers of the domains that these CPUs are in."""
        return tuple(index for index, domain in enumerate(self.l3_domains) if not domain.isdisjoint(cpus))

    @cached_property
    def has_chiplets(self) -> bool:
        """Whether some node has several L3 domains."""
        return any(len(self.l3_of(node.cpus)) > 1 for node in self.nodes)

    def without_cpus(self, nodes: Iterable[int]) -> tuple[int, ...]:
        return tuple(node for node in nodes if node in self.node_by_id and not self.node_by_id[node].cpus)

    def with_siblings(self, cpus: CpuSet) -> CpuSet:
        return cpus.union(*(self._core_of.get(cpu, NO_CPUS) for cpu in cpus))

    def capacity(self, cpus: CpuSet) -> float:
        """What these CPUs are worth, in whole cores."""
        cores = {self._core_of.get(cpu) or frozenset((cpu,)) for cpu in cpus}
        return sum(1 + SIBLING_WORTH if len(core & cpus) > 1 else 1 for core in cores)

    @cached_property
    def core_count(self) -> Callable[[CpuSet], int]:
        """How many threads these CPUs can run before two must share a core. It is asked often, so answers are kept."""
        core_of = self._core_of
        return lru_cache(1024)(lambda cpus: len({core_of.get(cpu, cpu) for cpu in cpus}))

    def nearest(self, firsts: tuple[int, ...], among: tuple[int, ...], count: int) -> tuple[int, ...]:
        """So many nodes: these, and those closest to any of them."""
        others = sorted(among, key=lambda node: min(self.distance(first, node) for first in firsts))
        return tuple(sorted([*dict.fromkeys((*firsts, *others))][:count]))

    @cached_property
    def neighbourhoods(self) -> Callable[[tuple[int, ...], int], frozenset[tuple[int, ...]]]:
        """The `nearest` from each of these nodes. Many guests ask the same, so the answers are kept."""
        return lru_cache(64)(lambda among, count: frozenset(self.nearest((n,), among, count) for n in among))

    @cached_property
    def remoteness(self) -> dict[int, dict[int, float]]:
        """The local latencies that are added on the way from each node to each other."""
        ids = self.node_by_id
        return {a: {b: (a != b) * max(self.distance(a, b) / LOCAL_DISTANCE - 1, 0) for b in ids} for a in ids}

    def distance(self, first: int, second: int) -> int:
        """The firmware's distance, or the kernel's default where there is none."""
        node = self.node_by_id.get(first)
        default = LOCAL_DISTANCE if first == second else 2 * LOCAL_DISTANCE
        return node.distances.get(second, default) if node else default
