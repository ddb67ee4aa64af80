"""The host as a policy sees it for one request: which guests it may place, on which CPUs, and in how much room.

A *pool* is a node's ordinary memory, or its hugepages of one size. A guest is *new* until it has allocated anything.
A *requirement* is one thing that a rule or an order asks of a guest. Loads are in CPUs.
"""

from collections.abc import Mapping
from functools import cached_property, partial

from msgspec.structs import replace

from vnuioa.model.cores import dedicated_cpu_count, has_own_cores
from vnuioa.model.cpusets import CpuSet, intersection
from vnuioa.model.definition import ORDINARY, Definition
from vnuioa.model.plan import Placement
from vnuioa.model.reading import SETTLED_STATES
from vnuioa.model.reasons import Reason, ReasonCode
from vnuioa.model.room import PoolKey, bound_mib
from vnuioa.model.snapshot import Guest, Snapshot, qemu_overhead_mib
from vnuioa.planner.placement.allotment import Allotment
from vnuioa.planner.placement.bound_guests import headroom_mib, shortfall_mib
from vnuioa.planner.placement.rehoming import as_if_unplugged
from vnuioa.planner.placement.rules import BINDING_KINDS, Requirement, RequirementKind, requirements_of
from vnuioa.planner.request import PlanRequest

QUIET_LOAD = 0.1  # below this a guest without I/O gains nothing from being placed
HOUSEKEEPING_LOAD = 0.5  # of the host's own on each node, which the headroom below the overload mark absorbs
MOST_IO_PER_LOAD = 10.0  # no guest's I/O work is more than this many times its load, so that it never buys crowding
# These only put a move off. A move that has failed is not tried again at once, whoever needs the room.
MERE_DELAYS = (ReasonCode.BEING_MEASURED, ReasonCode.MOVE_COOLDOWN, ReasonCode.MOVE_DID_HARM, ReasonCode.PINS_CONTESTED)


def pinning_device(guest: Guest) -> str:
    """Returns the kind of device that pins the guest's memory: gpu, disk, vf, vdpa or other."""
    for link in guest.links:
        if link.passed_device:
            return "gpu" if link.gpu else "disk"
    attachments = {link.attach for link in guest.links}
    return next((kind for kind in ("vf", "vdpa") if kind in attachments), "other")


def _as_requested(request: PlanRequest, guest: Guest) -> Guest:
    """Returns the guest as the request asks the planner to suppose it."""
    if guest.uuid in request.without_vf:
        guest = as_if_unplugged(guest, request.settings)
    if guest.uuid in request.unbound:
        guest = _as_if_unbound(guest)
    if guest.uuid in request.making_way:
        guest = replace(guest, cpu_load=0)
    if request.moves_cold_memory:
        guest = replace(guest, heat=None)
    return guest


def _as_if_unbound(guest: Guest) -> Guest:
    """Returns the guest without pins and bindings, and without the interfaces that pin or delay its memory."""
    definition = replace(
        guest.definition, operator_pins={}, operator_binding=None, bindings=(), memory_pinned=False, interfaces=()
    )
    if guest.is_new:
        return replace(guest, definition=definition, threads=())  # its threads only stood for its pins
    return replace(guest, definition=definition, state="running")


def _why_operator_placed(guest: Definition) -> Reason:
    """Names the guest's pins and binding as its manager does. Only libvirt has names for pins."""
    by_affinity = bool(guest.operator_pins) and guest.platform != "libvirt"
    means = set() if by_affinity else {group.rstrip("0123456789") + "pin" for group in guest.operator_pins}
    if guest.operator_binding:
        means.add(guest.operator_binding)
    return Reason.of(ReasonCode.OPERATOR_PINNED, means=tuple(sorted(means)), by_affinity=by_affinity)


class HostView(Allotment):
    """All that a policy may ask about the host. Dicts about guests are keyed by UUID."""

    def __init__(self, request: PlanRequest, chosen_cores: Mapping[str, CpuSet] | None = None) -> None:
        """`chosen_cores` are those that rules dedicate. Until then such a guest counts as a load of their size."""
        guests = tuple(_as_requested(request, guest) for guest in request.snapshot.guests)
        snapshot = replace(request.snapshot, guests=guests)
        self.request = request
        self.snapshot = snapshot
        self.settings = request.settings
        self.constraints = request.constraints
        self.targets = request.explicit_targets()
        self.uses_l3_domains = self.settings.manage_l3 and not request.whole_nodes
        topology = snapshot.topology
        self._has_choices = len(topology.nodes) > 1 if request.whole_nodes else self.settings.has_choices(topology)

        self.requirements = requirements_of(snapshot, self.settings, request.ignored_rules)
        ruled = [guest for guest in guests if guest.uuid in self.requirements]
        self._priorities = {guest.uuid: self.settings.priority_of(guest.definition) for guest in ruled}
        self._chosen_cores = chosen_cores
        self._in_the_way: set[str] = set()  # the guests that hold memory which a bound guest needs, once that is known
        # The CPUs that rules dedicate. A guest that has its cores keeps them while it is not planned for.
        self.cores = {
            guest.uuid: guest.vcpu_cpus
            for guest in ruled
            if self.requirement(guest, "dedicated") and self._why_not_now(guest) and has_own_cores(topology, guest)
        }
        self.cores.update(chosen_cores or {})
        super().__init__(snapshot, request.is_ours, self.cores)

        pools = {(node, page): pool for node, load in snapshot.nodes.items() for page, pool in load.pools.items()}
        self.total_mib = {key: pool.total_mib for key, pool in pools.items()}
        self.used_mib = {key: pool.total_mib - pool.available_mib for key, pool in pools.items()}
        # The plan for a start moves no running guest, and so cannot make room.
        self.shortfall_mib = shortfall_mib(snapshot, self.settings) if request.starting is None else {}
        self._in_the_way = {guest.uuid for guest in self.guests if self._could_make_room(guest)}
        # A bound guest that is here comes before one that may come.
        self._headroom_mib = {} if self._in_the_way else headroom_mib(snapshot)
        self._limits = {key: self.limit(key) for key in pools}
        self._memory_nodes: dict[object, list[int]] = {}  # the answers of `memory_nodes`, which many guests share
        self.allowed_nodes: dict[str, frozenset[int]] = {}  # of the guests that rules and orders keep to some
        self.unmet: dict[tuple[str, Requirement], Reason] = {}  # why a guest is not kept to the nodes that one asks

        self.shortages = {guest.uuid: why for guest in self.guests if (why := self._why_short_of_cpus(guest))}
        self.left_alone = {guest.uuid: why for guest in self.guests if (why := self._why_left_alone(guest))}
        self.managed = [guest for guest in self.guests if guest.uuid not in self.left_alone]  # the policy's to place
        for guest in self.guests:
            if guest.is_new and guest.uuid in self.left_alone:
                for pool, mib in self.footprint(guest, self.first_touch(guest)).items():
                    self.used_mib[pool] = self.used_mib.get(pool, 0) + mib
        self.fixed_load = self._fixed_load()
        # The same as `used_mib`, with the new guests that requirements have kept to some nodes so far.
        self._booked_mib = dict(self.used_mib)
        # Where those nodes cannot hold all such guests, the I/O-intensive ones come first.
        for guest in sorted(self.managed, key=lambda guest: not self.is_intensive(guest)):
            if guest.uuid in self.requirements:
                self._apply_node_requirements(guest)

    def with_snapshot(self, snapshot: Snapshot) -> "HostView":
        """Returns the view of the same request for a later state of the host."""
        return HostView(replace(self.request, snapshot=snapshot), self._chosen_cores)

    def with_scope(self, scope: frozenset[str], snapshot: Snapshot) -> "HostView":
        """Returns the view for a state of the host in which only these guests are placed."""
        return HostView(replace(self.request, snapshot=snapshot, scope=scope), self._chosen_cores)

    @cached_property
    def without_node_rules(self) -> "HostView":
        """Returns the view in which no rule, order or drain keeps a guest from a node."""
        return HostView(replace(self.request, ignored_rules=self.request.ignored_rules | {"nodes"}), self._chosen_cores)

    # Which guests may be touched.

    def why_off_limits(self, guest: Guest) -> Reason | None:
        """Returns why not even a revert or an explicit target may touch the guest."""
        if guest.is_new:
            return Reason(ReasonCode.BEING_STARTED)
        return self._why_not_ours(guest) or self._why_unavailable(guest)

    def _why_not_ours(self, guest: Guest) -> Reason | None:
        if self.settings.defers_to_pins(guest.definition):
            return _why_operator_placed(guest.definition)
        return self.request.why_excluded(guest)

    def _why_unavailable(self, guest: Guest) -> Reason | None:
        """Returns what the guest, the operator or another process is doing that bars any change."""
        if guest.state == "unresponsive":
            return Reason(ReasonCode.UNRESPONSIVE)
        if guest.state not in SETTLED_STATES and not guest.is_new:
            return Reason.of(ReasonCode.UNSETTLED, state=guest.state)
        return None if guest.uuid in self.request.owned else self.snapshot.why_off_limits(guest.uuid)

    def _why_not_now(self, guest: Guest) -> Reason | None:
        """Returns why the policy may not place the guest in this plan, although it may in another."""
        if why := self._why_unavailable(guest) or self._unless_in_the_way(guest, self.constraints.hands_off):
            return why
        scope = self.request.scope
        if guest.uuid in self.targets or (scope is not None and guest.uuid not in scope):
            runs_already = self.request.starting is not None and not guest.is_new
            return Reason(ReasonCode.ALREADY_RUNNING) if runs_already else Reason(ReasonCode.OUT_OF_SCOPE)
        return None

    def _why_left_alone(self, guest: Guest) -> Reason | None:
        """Returns why the policy may not place the guest, for whatever cause."""
        if why := self._why_not_ours(guest) or self._why_not_now(guest):
            return why
        pins = self.pin_fences.get(guest.uuid)
        if pins and pins.why_nothing_is_open:
            return pins.why_nothing_is_open
        if not self._has_choices and not guest.is_new:
            return Reason(ReasonCode.ONE_NODE)
        if guest.uuid in self.shortages:
            return self.shortages[guest.uuid]
        if not self.cpus_for(guest):
            return Reason(ReasonCode.NO_CPU)
        if guest.is_new:
            return None if self.memory_nodes(guest) else Reason(ReasonCode.NO_MEMORY_OF_ITS_KIND)
        return None if guest.own_memory else Reason(ReasonCode.RESIDENCY_UNKNOWN)

    def _why_short_of_cpus(self, guest: Guest) -> Reason | None:
        """Returns why no placement would leave enough CPUs to a guest that we would otherwise place."""
        if not self._has_choices or guest.uuid in self.own_cpus or not self.request.is_ours(guest):
            return None
        pins = self.pin_fences.get(guest.uuid)
        return None if pins and pins.why_nothing_is_open else self._why_too_few_cpus(guest)

    def why_memory_cannot_move(self, guest: Guest) -> Reason | None:
        """Returns what keeps the guest's memory where it is, whoever asks."""
        if guest.memory_pinned and guest.definition.confidential:
            return Reason(ReasonCode.MEMORY_ENCRYPTED)
        if guest.memory_pinned:
            return Reason.of(ReasonCode.MEMORY_PINNED, pinned_by=pinning_device(guest))
        if guest.definition.page_mib and not guest.is_new:
            return Reason(ReasonCode.MIXED_PAGE_SIZES)
        if guest.demoted and len(guest.demoted) == len(guest.resident_mib):
            return Reason(ReasonCode.MEMORY_ALL_DEMOTED)
        pins = self.pin_fences.get(guest.uuid)
        return pins.why_memory_stays if pins else None

    def why_memory_stays(self, guest: Guest) -> Reason | None:
        """Returns why a policy may not move the guest's memory: it cannot, or something bars that for now."""
        if why := self.why_memory_cannot_move(guest):
            return why
        if guest.uuid not in self._in_the_way:
            if self.settings.move_gib_per_hour == 0 and not guest.is_new and guest.uuid not in self.request.unbound:
                return Reason(ReasonCode.NO_MOVE_BUDGET)
            if self.constraints.outside_move_window and not self._may_move_at_any_hour(guest):
                return Reason.of(ReasonCode.OUTSIDE_MOVE_WINDOW, window=self.settings.move_window)
        return self._unless_in_the_way(guest, self.constraints.keep_memory)

    def _unless_in_the_way(self, guest: Guest, bars: Mapping[str, Reason]) -> Reason | None:
        """Returns the guest's entry in `bars`, unless that is a mere delay and a bound guest needs its memory gone."""
        why = bars.get(guest.uuid)
        return None if why and guest.uuid in self._in_the_way and why.code in MERE_DELAYS else why

    def short_nodes(self, guest: Guest) -> list[int]:
        """Returns the nodes on which the guest holds memory that a strictly bound guest needs."""
        if not self.shortfall_mib:
            return []
        return [node for node in guest.own_memory if (node, guest.page_kib) in self.shortfall_mib]

    def _could_make_room(self, guest: Guest) -> bool:
        return bool(self.short_nodes(guest)) and self.request.is_ours(guest) and not self.why_memory_cannot_move(guest)

    def vacated_node(self, guest: Guest, placement: Placement) -> int | None:
        """Returns a node on which this placement frees memory that a strictly bound guest needs, if there is any."""
        memory = guest.own_memory
        vacated = (node for node in self.short_nodes(guest) if placement.memory_mib.get(node, 0) < memory[node])
        return next(vacated, None)

    def _may_move_at_any_hour(self, guest: Guest) -> bool:
        """Says whether more than locality is at stake: a start, an operator's command, or room for a bound guest."""
        if guest.is_new or guest.uuid in self.request.asked_for:
            return True
        for requirement in self.requirements.get(guest.uuid, ()):
            is_order = requirement.rule.code in (ReasonCode.PLACE_ORDER, ReasonCode.DRAIN_ORDER)
            if is_order and not guest.own_memory.keys() <= requirement.nodes:
                return True
        pools = ((node, guest.page_kib) for node in guest.own_memory)
        return any(
            self.kept(pool) > self.headroom(pool) and self.used_mib[pool] > self.limit(pool) + self.headroom(pool)
            for pool in pools
        )

    # What rules and orders ask.

    def requirement(self, guest: Guest, *kinds: RequirementKind) -> Requirement | None:
        """Returns the guest's first requirement of any of these kinds."""
        return next((found for found in self.requirements.get(guest.uuid, ()) if found.kind in kinds), None)

    def priority(self, guest: Guest) -> int:
        """Returns 1 for high priority, -1 for low, or else 0."""
        return self._priorities.get(guest.uuid, 0)

    def _apply_node_requirements(self, guest: Guest) -> None:
        """Narrows the guest's nodes by each requirement that can be met, and notes why any other cannot."""
        allowed = frozenset(self.topology.node_by_id)
        for requirement in self.requirements[guest.uuid]:
            if requirement.kind != "nodes":
                continue
            if why := self._why_not_on(guest, requirement.nodes, allowed):
                self.unmet[guest.uuid, requirement] = why
            else:
                allowed &= requirement.nodes
                self.allowed_nodes[guest.uuid] = allowed
        if guest.uuid in self.cores and not self.why_memory_stays(guest):  # its memory is to follow its cores
            self.allowed_nodes[guest.uuid] = frozenset(self.cpus_for(guest))
        if guest.uuid in self.allowed_nodes:
            self._keep_to_nodes(guest, self.allowed_nodes[guest.uuid])
            self._memory_nodes.pop(self._memory_nodes_key(guest), None)
            if guest.is_new:
                self._book_room(guest)

    def _book_room(self, guest: Guest) -> None:
        """Books a new guest's memory on the roomiest of its nodes, so that the next cannot count on the same room."""
        room = {node: max(self.room(guest, node, self._booked_mib), 0) for node in self.memory_nodes(guest)}
        unbooked_mib = guest.definition.memory_mib + self.overhead_mib(guest)
        for node in sorted(room, key=lambda node: -room[node]):
            mib = min(unbooked_mib, room[node])
            unbooked_mib -= mib
            for page_kib, part in guest.definition.by_page(mib).items():
                self._booked_mib[node, page_kib] += part

    def _why_not_on(self, guest: Guest, wanted: frozenset[int], allowed: frozenset[int]) -> Reason | None:
        """Returns why the guest cannot be kept to the wanted nodes, given those that earlier requirements allow."""
        if wanted.isdisjoint(self.topology.node_by_id):
            return Reason.of(ReasonCode.NO_SUCH_NODE, nodes=tuple(sorted(wanted)))
        nodes = tuple(sorted(wanted & allowed))
        if not nodes:
            return Reason.of(ReasonCode.EARLIER_RULE, nodes=tuple(sorted(allowed)))
        cpu_count = sum(len(cpus) for node, cpus in self.cpus_for(guest).items() if node in nodes)
        if cpu_count < self.least_cpus(guest):
            return Reason.of(ReasonCode.TOO_FEW_CPUS_THERE, nodes=nodes, cpus=cpu_count, vcpus=guest.definition.vcpus)
        if not any(map(guest.may_have_memory_on, nodes)):
            return Reason.of(ReasonCode.MEMS_EXCLUDES_NODES, nodes=nodes)
        memory_nodes = [node for node in self.memory_nodes(guest) if node in nodes]
        if not memory_nodes:
            return Reason.of(ReasonCode.MEMORY_RULED_OUT, nodes=nodes)
        if not guest.is_new:
            return self.why_memory_stays(guest) if guest.own_memory.keys() - nodes else None
        room_mib = sum(max(self.room(guest, node, self._booked_mib), 0) for node in memory_nodes)
        if room_mib < guest.definition.memory_mib + self.overhead_mib(guest):
            return Reason.of(ReasonCode.TOO_LITTLE_ROOM_THERE, nodes=nodes, room_mib=room_mib)
        return None

    def breaks_node_rule(self, guest: Guest, placement: Placement) -> bool:
        """Says whether the guest's memory would lie where a rule or an order forbids."""
        allowed = self.allowed_nodes.get(guest.uuid)
        return allowed is not None and not placement.memory_mib.keys() <= allowed

    def reach(self, guest: Guest) -> CpuSet:
        """Returns the CPUs that the guest may spill to: the shared ones that it would float on, within the rules."""
        cpus = intersection(self.shared, self.floating(guest))
        for requirement in self.requirements.get(guest.uuid, ()):
            if requirement.kind == "nodes":
                required = self.topology.cpus_of(requirement.nodes & self.topology.node_by_id.keys())
                cpus = intersection(cpus, required) or cpus
        return cpus

    # Memory.

    def reserve(self, pool: PoolKey) -> int:
        """Returns the MiB that the configuration keeps free of guests. A hugepage pool exists to be used up."""
        _, page_kib = pool
        return self.settings.reserve_mib(self.total_mib.get(pool, 0)) if page_kib == ORDINARY else 0

    def headroom(self, pool: PoolKey) -> int:
        """Returns the MiB that are left free for a guest that Nova may yet bind there."""
        return self._headroom_mib.get(pool, 0)

    def kept(self, pool: PoolKey) -> int:
        """Returns the MiB that are kept for guests that are bound there, are due to start, or may come."""
        if pool not in self.total_mib:
            return 0
        node, page_kib = pool
        return self.snapshot.nodes[node].pools[page_kib].kept_mib + self.headroom(pool)

    def limit(self, pool: PoolKey) -> int:
        """Returns the MiB up to which a policy may fill the pool."""
        return self.total_mib.get(pool, 0) - self.reserve(pool) - self.kept(pool)

    def room(self, guest: Guest, node: int, used_mib: Mapping[PoolKey, int]) -> int:
        """Returns how many MiB of this guest the node has room for, in the scarcest of the pools that it needs."""
        if not guest.definition.page_mib:
            pool = node, guest.page_kib
            return self._limits.get(pool, 0) - used_mib.get(pool, 0)
        shares = {(node, page_kib): share for page_kib, share in guest.definition.page_shares.items()}
        return min(round((self._limits.get(pool, 0) - used_mib.get(pool, 0)) / share) for pool, share in shares.items())

    def overhead_mib(self, guest: Guest) -> int:
        """Returns what a new guest needs in its pool beyond its RAM. A running guest's overhead is already in use."""
        return qemu_overhead_mib(guest.definition) if guest.is_new and guest.page_kib == ORDINARY else 0

    def footprint(self, guest: Guest, memory: Mapping[int, int]) -> dict[PoolKey, int]:
        """Returns the MiB that the guest takes from each pool if it has this memory on each node."""
        overhead_per_node = self.overhead_mib(guest) // max(len(memory), 1)
        return {
            (node, page_kib): part
            for node, mib in memory.items()
            for page_kib, part in guest.definition.by_page(mib + overhead_per_node).items()
        }

    def first_touch(self, guest: Guest) -> dict[int, int]:
        """Estimates the MiB by node of a new guest that we do not place: where it is bound, and else where it runs."""
        with_its_pages = [node for (node, page), mib in self.total_mib.items() if page == guest.page_kib and mib]
        memory = bound_mib(guest.definition.bindings, with_its_pages)
        if unbound_mib := guest.definition.memory_mib - sum(memory.values()):
            for cpu_node, share in self.cpu_shares(guest, self.cpu_nodes_now(guest)).items():
                node = cpu_node
                if guest.memory_fence and not guest.may_have_memory_on(cpu_node):
                    node = min(sorted(guest.memory_fence), key=partial(self.topology.distance, cpu_node))
                memory[node] = memory.get(node, 0) + round(share * unbound_mib)
        return memory

    def may_have_memory_on(self, guest: Guest, node: int) -> bool:
        """Says whether both the guest's cgroup and its operator's binding allow memory on this node."""
        pins = self.pin_fences.get(guest.uuid)
        if pins and pins.memory_nodes and node not in pins.memory_nodes:
            return False
        return not guest.memory_fence or node in guest.memory_fence

    def memory_nodes(self, guest: Guest) -> list[int]:
        """Returns the nodes that could hold the guest's memory: those with CPUs for it too, unless none has both."""
        key = self._memory_nodes_key(guest)
        if key not in self._memory_nodes:
            allowed = self.allowed_nodes.get(guest.uuid) or self.topology.node_by_id
            with_memory = [
                node
                for node in self.topology.node_by_id
                if node in allowed
                and self.may_have_memory_on(guest, node)
                and all(self.total_mib.get((node, page_kib)) for page_kib in guest.definition.page_shares)
            ]
            self._memory_nodes[key] = [node for node in with_memory if node in self.cpus_for(guest)] or with_memory
        return self._memory_nodes[key]

    def _memory_nodes_key(self, guest: Guest) -> object:
        """Returns all that `memory_nodes` depends on, so that guests that are alike share the answer."""
        cpus = guest.uuid if guest.uuid in self._individual else guest.fence
        return cpus, tuple(guest.definition.page_shares), guest.memory_fence

    # Load and traffic.

    def present(self, guest: Guest) -> Placement:
        """Returns the placement that leaves the guest exactly as it is."""
        return Placement(self.cpu_nodes_now(guest), guest.own_memory, untouched=True)

    def is_intensive(self, guest: Guest) -> bool:
        return guest.io_intensive(self.settings.io_threshold)

    def is_quiet(self, guest: Guest) -> bool:
        """Says whether nothing would be gained by touching the guest."""
        if guest.load >= QUIET_LOAD or self.is_intensive(guest) or self.requirement(guest, *BINDING_KINDS):
            return False
        # Even an idle guest must leave the cores that a rule dedicates to another.
        return all(guest.vcpu_cpus.isdisjoint(cpus) for cpus in self.cores.values())

    def is_partly_pinned(self, guest: Guest) -> bool:
        """Says whether we have placed the guest, and yet some of its vCPUs float, as after one is hot-added."""
        if guest.uuid not in self.snapshot.placed:
            return False
        pins = guest.definition.operator_pins
        vcpus = [thread for thread in guest.threads if thread.role == "vcpu" and thread.group not in pins]
        floating = [thread for thread in vcpus if thread.cpus >= self.floating(guest)]
        return 0 < len(floating) < len(vcpus)

    def shared_load(self, guest: Guest) -> float:
        """Returns what the guest takes from the CPUs that guests share."""
        if guest.uuid in self.own_cpus:
            return 0.0
        if self.requirements and self._chosen_cores is None and self.requirement(guest, "dedicated"):
            # Its cores will be gone from the shared ones, which are then loaded up to the overload mark.
            capacity_per_cpu = sum(self.capacity.values()) / max(sum(map(len, self.usable.values())), 1)
            cpu_count = dedicated_cpu_count(self.topology, guest, self.settings.overload)
            return cpu_count * capacity_per_cpu * self.settings.overload
        return guest.load

    def _fixed_load(self) -> dict[int, float]:
        """Returns the load on each node's usable CPUs that no policy can move."""
        load = {}
        for node in self.capacity:
            measured = self.snapshot.nodes[node]
            load[node] = max(measured.host_cpu - HOUSEKEEPING_LOAD, 0) + measured.promised_cpu
        for guest in self.guests:
            if guest.uuid in self.left_alone and not self._runs_apart(guest):
                for node, share in self.cpu_shares(guest, self.cpu_nodes_now(guest)).items():
                    if node in load:
                        load[node] += share * guest.load
        return load

    def _runs_apart(self, guest: Guest) -> bool:
        """Says whether its vCPUs use none of the CPUs that other guests are placed on."""
        cpus = guest.vcpu_cpus
        return bool(cpus) and all(cpus.isdisjoint(usable) for usable in self.usable.values())

    @cached_property
    def usual_priority(self) -> int:
        """Returns the priority that counts as normal: 0, unless every guest's is low."""
        return min(max(map(self.priority, self.guests), default=0), 0)

    @cached_property
    def events_per_cpu(self) -> float:
        """Returns the I/O events a second that a busy CPU of the I/O-intensive guests handles on average.

        This rate of exchange is one for the whole host, so that the cost of remote I/O follows the traffic.
        """
        threshold = self.settings.io_threshold
        competing = (guest for guest in self.guests if self.request.starting is None or guest.is_new)
        rates_and_loads = [
            (rate, max(guest.load, 1))
            for guest in competing
            if (rate := known_events_per_s(guest) or 0) > threshold
            and self.priority(guest) == self.usual_priority
            and self.request.is_ours(guest)
        ]
        if not rates_and_loads:
            return threshold
        mean = sum(rate for rate, _ in rates_and_loads) / sum(load for _, load in rates_and_loads)
        return max(mean, *(rate / load / MOST_IO_PER_LOAD for rate, load in rates_and_loads))


def known_events_per_s(guest: Guest) -> float | None:
    """Returns the guest's I/O events a second, or None if a part is unknown, as that of a starting guest's VF is."""
    return None if guest.is_new and guest.has_unseen_traffic else guest.events_per_s
