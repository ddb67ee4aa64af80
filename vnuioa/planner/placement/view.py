"""The host as a policy sees it: which guests it may place, on which CPUs, and in how much room."""

from collections.abc import Iterable, Mapping

from vnuioa.model.affinity import shares
from vnuioa.model.bindings import bound_mib
from vnuioa.model.cpusets import NO_CPUS, CpuSet
from vnuioa.model.dedication import dedicated_cpus
from vnuioa.model.definition import ORDINARY
from vnuioa.model.plan import Constraints, Placement
from vnuioa.model.reading import SETTLED_STATES
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot, qemu_overhead_mib
from vnuioa.model.squeezing import floating_cpus, least_cpus
from vnuioa.text import counted, listed

QUIET_LOAD = 0.1  # CPUs; below this a guest without I/O gains nothing from being placed
HOUSEKEEPING_LOAD = 0.5  # CPUs of the host's own per node that the headroom is there to absorb
MOSTLY_SET_ASIDE = 0.25  # the share of the CPUs that is left

PoolKey = tuple[int, int]  # node, and page size in KiB


def pinning_device(guest: Guest) -> str:
    """What pins its memory, in a word or two."""
    for link in guest.links:
        if link.passed_device:
            return "GPU" if link.gpu else "passed-through drive"
    attached = {link.attach for link in guest.links}
    return "VF" if "vf" in attached else "vDPA device" if "vdpa" in attached else "passed-through device"


def mostly_set_aside(floating: CpuSet, aside: CpuSet) -> bool:
    """As with nohz_full=all. Floating guests use those CPUs, so even small ones would lose by being herded off them."""
    return len(floating - aside) <= MOSTLY_SET_ASIDE * len(floating)


class HostView:
    def __init__(self, snapshot: Snapshot, settings: Settings, constraints: Constraints) -> None:
        self.snapshot, self.settings, self.constraints = snapshot, settings, constraints
        self.topology = topology = snapshot.topology
        self.guests = sorted(snapshot.guests, key=lambda guest: (guest.name, guest.uuid))
        dedicated = dedicated_cpus(topology, [guest.definition for guest in self.guests])
        self._aside = topology.isolated | snapshot.reserved
        free = topology.cpus - self._aside - topology.with_siblings(dedicated)
        # Where every guest is fenced, as under Nova, the CPUs outside the fences are no room for any of them.
        fences = {guest.fence for guest in self.guests if not guest.definition.operator_pinned}
        if fences and None not in fences:
            free &= NO_CPUS.union(*filter(None, fences))
        self.usable = {node.id: node.cpus & free for node in topology.nodes if node.cpus & free}
        self._fenced: dict[CpuSet | None, tuple[dict[int, CpuSet], dict[int, float]]] = {}
        self._homes: dict[tuple[CpuSet | None, tuple[int, ...]], list[int]] = {}
        self._nodes_now: dict[str, tuple[int, ...]] = {}
        self._floating: dict[tuple[CpuSet | None, CpuSet | None], tuple[CpuSet, bool]] = {}
        self.capacity = self._within(None)[1]
        self.total = {
            (node, page): pool.total_mib for node, load in snapshot.nodes.items() for page, pool in load.pools.items()
        }
        self.used = {
            (node, page): pool.total_mib - pool.available_mib
            for node, load in snapshot.nodes.items()
            for page, pool in load.pools.items()
        }
        self._limits = {pool: self.limit(pool) for pool in self.total}
        self.shortages = {guest.uuid: why for guest in self.guests if (why := self._cpu_shortage(guest))}
        self.left_alone = {guest.uuid: why for guest in self.guests if (why := self._why_left_alone(guest))}
        for guest in self.guests:
            if guest.is_new and guest.uuid in self.left_alone:
                for pool, mib in self.footprint(guest, self.first_touch(guest)).items():
                    self.used[pool] = self.used.get(pool, 0) + mib
        self.managed = [guest for guest in self.guests if guest.uuid not in self.left_alone]
        self.fixed_load = self._fixed_load()

    def _within(self, fence: CpuSet | None) -> tuple[dict[int, CpuSet], dict[int, float]]:
        if fence not in self._fenced:
            cpus = {node: cpus if fence is None else cpus & fence for node, cpus in self.usable.items()}
            cpus = {node: within for node, within in cpus.items() if within}
            self._fenced[fence] = cpus, {node: self.topology.capacity(within) for node, within in cpus.items()}
        return self._fenced[fence]

    def cpus_for(self, guest: Guest) -> dict[int, CpuSet]:
        """The CPUs that this guest may use, on each node that has any."""
        return self._within(guest.fence)[0]

    def capacity_for(self, guest: Guest) -> dict[int, float]:
        return self._within(guest.fence)[1]

    def _floats_on(self, guest: Guest) -> tuple[CpuSet, bool]:
        key = guest.definition.fence, guest.fence
        if key not in self._floating:
            cpus = floating_cpus(self.topology, *key)
            self._floating[key] = cpus, mostly_set_aside(cpus, self._aside)
        return self._floating[key]

    def floating(self, guest: Guest) -> CpuSet:
        return self._floats_on(guest)[0]

    def least_cpus(self, guest: Guest) -> int:
        return least_cpus(guest.definition.vcpus, self.floating(guest))

    def with_enough_cpus(self, guest: Guest, nodes: tuple[int, ...]) -> tuple[int, ...]:
        """These nodes, and as many of the nearest as it takes to give the guest the CPUs that it must have."""
        usable, least, distance = self.cpus_for(guest), self.least_cpus(guest), self.topology.distance
        while sum(len(usable.get(node, ())) for node in nodes) < least and (others := usable.keys() - nodes):
            now = self.cpu_nodes_now(guest)
            *_, nearest = min((sum(distance(own, node) for own in nodes), node not in now, node) for node in others)
            nodes = tuple(sorted((*nodes, nearest)))
        return nodes

    def reserve(self, pool: PoolKey) -> int:
        return self.settings.reserve_mib(self.total.get(pool, 0)) if pool[1] == ORDINARY else 0

    def kept(self, pool: PoolKey) -> int:
        return self.snapshot.nodes[pool[0]].pools[pool[1]].kept_mib if pool in self.total else 0

    def limit(self, pool: PoolKey) -> int:
        return self.total.get(pool, 0) - self.reserve(pool) - self.kept(pool)

    def first_touch(self, guest: Guest) -> dict[int, int]:
        """Where a new guest that we do not place will allocate: where it is bound, and otherwise where it runs."""
        nodes = [node for node, page in self.total if page == guest.page_kib and self.total[node, page]]
        memory = bound_mib(guest.definition.bindings, nodes)
        if unbound := guest.definition.memory_mib - sum(memory.values()):
            for node, share in self.cpu_shares(guest, self.cpu_nodes_now(guest)).items():
                memory[node] = memory.get(node, 0) + round(share * unbound)
        return memory

    def homes(self, guest: Guest) -> list[int]:
        """The nodes that could hold this guest's memory: with CPUs for it, unless none has both."""
        pages = tuple(guest.definition.page_shares)
        key = guest.fence, pages
        if key not in self._homes:
            with_memory = [n.id for n in self.topology.nodes if all(self.total.get((n.id, page)) for page in pages)]
            self._homes[key] = [node for node in with_memory if node in self.cpus_for(guest)] or with_memory
        return self._homes[key]

    def cpu_nodes_near(self, guest: Guest, memory_nodes: Iterable[int]) -> tuple[int, ...]:
        usable = self.cpus_for(guest)
        nearest = (
            node if node in usable else min(usable, key=lambda other: self.topology.distance(node, other))
            for node in memory_nodes
        )
        return tuple(sorted(set(nearest)))

    def cpu_nodes_now(self, guest: Guest) -> tuple[int, ...]:
        if guest.uuid not in self._nodes_now:
            self._nodes_now[guest.uuid] = self.topology.nodes_of(guest.vcpu_cpus or guest.fence or self.topology.cpus)
        return self._nodes_now[guest.uuid]

    def present(self, guest: Guest) -> Placement:
        return Placement(self.cpu_nodes_now(guest), guest.own_memory, untouched=True)

    def cpu_shares(self, guest: Guest, cpu_nodes: tuple[int, ...]) -> dict[int, float]:
        """The scheduler spreads a guest over whatever CPUs it may use."""
        if len(cpu_nodes) == 1:
            return {cpu_nodes[0]: 1.0}
        capacity = self.capacity_for(guest)
        return shares({node: capacity.get(node, 0) for node in cpu_nodes}) or shares(dict.fromkeys(cpu_nodes, 1))

    def overhead_mib(self, guest: Guest) -> int:
        """What a new guest needs in its pool beyond its RAM. A running guest's overhead is already in use."""
        return qemu_overhead_mib(guest.definition) if guest.is_new and guest.page_kib == ORDINARY else 0

    def footprint(self, guest: Guest, memory: Mapping[int, int]) -> dict[PoolKey, int]:
        overhead = self.overhead_mib(guest) // max(len(memory), 1)
        parts = ((node, guest.definition.by_page(mib + overhead)) for node, mib in memory.items())
        return {(node, page): mib for node, by_page in parts for page, mib in by_page.items()}

    def room(self, guest: Guest, node: int, used: Mapping[PoolKey, int]) -> int:
        """How much of this guest the node has room for, in whichever of its pools is scarcest."""
        if not guest.definition.page_mib:
            pool = node, guest.page_kib
            return self._limits.get(pool, 0) - used.get(pool, 0)
        pools = (((node, page), share) for page, share in guest.definition.page_shares.items())
        return min(round((self._limits.get(pool, 0) - used.get(pool, 0)) / share) for pool, share in pools)

    def is_intensive(self, guest: Guest) -> bool:
        return guest.io_intensive(self.settings.io_threshold)

    def is_quiet(self, guest: Guest) -> bool:
        return guest.load < QUIET_LOAD and not self.is_intensive(guest)

    def why_memory_stays(self, guest: Guest) -> str | None:
        if guest.memory_pinned and guest.definition.confidential:
            return "its RAM is encrypted, and Linux cannot move that"
        if guest.definition.page_mib and not guest.memory_pinned and not guest.is_new:
            return "its RAM mixes page sizes, and such memory is placed only as it starts"
        if guest.memory_pinned:
            return f"its {pinning_device(guest)} pins its RAM for DMA, and Linux cannot move pinned memory"
        if guest.demoted and len(guest.demoted) == len(guest.resident_mib):
            return "the kernel has put all its memory on a node without CPUs"
        return self.constraints.keep_memory.get(guest.uuid)

    def _cpu_shortage(self, guest: Guest) -> str | None:
        definition = guest.definition
        if len(self.topology.nodes) < 2 or definition.operator_pinned or self.settings.why_excluded(definition):
            return None
        usable, (floating, set_aside) = sum(map(len, self.cpus_for(guest).values())), self._floats_on(guest)
        if not usable:
            return "every CPU that it may use is reserved, isolated or pinned to another guest"
        left = f"of the {len(floating)} CPUs that it floats on, all but {usable} are"
        if usable < self.least_cpus(guest):
            return f"it has {counted(definition.vcpus, 'vCPU')}, and {left} reserved, isolated or pinned to others"
        return f"{left} reserved or isolated, so placing guests would crowd them together" if set_aside else None

    def _why_left_alone(self, guest: Guest) -> str | None:
        definition = guest.definition
        if definition.operator_pinned:
            pins = {group.rstrip("0123456789") + "pin" for group in definition.operator_pins}
            means = listed(sorted(pins | set(filter(None, [definition.operator_binding]))))
            return f"its operator placed it ({means})"
        if why := self.settings.why_excluded(definition):
            return why
        if guest.state not in SETTLED_STATES and not guest.is_new:
            return "its manager does not answer for it" if guest.state == "unresponsive" else f"it is {guest.state}"
        if why := self.snapshot.why_off_limits(guest.uuid) or self.constraints.hands_off.get(guest.uuid):
            return why
        if len(self.topology.nodes) < 2 and not guest.is_new:
            return "this host has one NUMA node"
        if not self.cpus_for(guest) or guest.uuid in self.shortages:
            return self.shortages.get(guest.uuid, "it may use no CPU")
        if guest.is_new:
            return None if self.homes(guest) else "no node has the kind of memory that it needs"
        return None if guest.own_memory else "where its memory lies is not known"

    def _fixed_load(self) -> dict[int, float]:
        """The load on each node's usable CPUs that no policy can move."""
        nodes = self.snapshot.nodes
        load = {
            node: max(nodes[node].host_cpu - HOUSEKEEPING_LOAD, 0) + nodes[node].promised_cpu for node in self.capacity
        }
        for guest in self.guests:
            if guest.uuid in self.left_alone and not self._runs_apart(guest):
                for node, share in self.cpu_shares(guest, self.cpu_nodes_now(guest)).items():
                    if node in load:
                        load[node] += share * guest.load
        return load

    def _runs_apart(self, guest: Guest) -> bool:
        """Whether its vCPUs use none of the CPUs that other guests are placed on."""
        cpus = guest.vcpu_cpus
        return bool(cpus) and all(cpus.isdisjoint(usable) for usable in self.usable.values())
