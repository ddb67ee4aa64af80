"""States the default policy's task as an assignment problem, which a search can solve without knowing about guests.

Each guest takes one of its *options*. An option has a cost of its own, and uses amounts of *resources*, each of which
has a penalty for its total use. The resources are numbered: each node's CPUs, then each memory pool, and then one
*slot* on each node for each rule that keeps guests apart. A *choice* lists the index of each guest's option.
"""

from collections import Counter
from collections.abc import Mapping
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from vnuioa.model.cores import ROUNDING_ERROR
from vnuioa.model.definition import ORDINARY
from vnuioa.model.plan import Placement
from vnuioa.model.room import PoolKey
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement import candidates, cells
from vnuioa.planner.placement.cost import (
    BROKEN_RULE,
    MOVE_PRICE,
    GuestCost,
    Penalty,
    cpu_penalty,
    memory_penalty,
    priority_weights,
)
from vnuioa.planner.placement.hot_memory import by_heat
from vnuioa.planner.placement.rules import groups_kept_apart, groups_kept_together
from vnuioa.planner.placement.view import HostView

MOST_IN_A_SLOT = 16  # of one rule's guests on one node, beyond which one more costs no more than the last

Uses = tuple[tuple[int, float], ...]  # resource and amount


class Option(Struct, frozen=True, gc=False):
    """One place where a guest could be."""

    cost: float
    uses: Uses
    placement: Placement | int  # a bare node stands for the whole guest there, and is far cheaper to make
    companions: tuple[tuple[int, Placement | int], ...] = ()  # the index and placement of each guest that goes with it

    @property
    def nodes(self) -> frozenset[int]:
        return frozenset({self.placement}) if isinstance(self.placement, int) else self.placement.occupied_nodes


class _GuestOptions(NamedTuple):
    first: Option  # where the search begins. It is among the others
    all: list[Option]


class Problem:
    """The task of minimising the chosen options' costs plus each resource's penalty.

    `guests`, `options` and `start` are parallel lists. Each guest's options are sorted by cost, and `start` is the
    choice in which no memory moves. `fixed` and `penalties` are indexed by resource.
    """

    def __init__(self, view: HostView) -> None:
        self.view = view
        self.guests = view.managed
        self._weights = priority_weights(view)
        self.scale = max(self._weights.values(), default=1.0)  # of the penalties, so that no priority buys crowding

        self._cpu_resource = {node: index for index, node in enumerate(view.capacity)}
        self.cpu_resources = range(len(self._cpu_resource))
        self._pool_resource = {pool: len(self._cpu_resource) + index for index, pool in enumerate(view.total_mib)}
        # What is used whatever the choice.
        self.fixed: list[float] = [*view.fixed_load.values(), *(view.used_mib[pool] for pool in self._pool_resource)]
        self._slots: dict[str, list[dict[int, int]]] = {}  # by UUID, for each of its rules, the resource of each node
        self._slot_penalties: list[Penalty] = []
        for group in groups_kept_apart(view.requirements):
            self._add_slots([guest for guest in view.guests if guest.uuid in group])

        self._used_mib = dict(view.used_mib)  # with the new guests that have their first option so far
        self._immovable_mib = dict(view.used_mib)  # what would be left if every guest that can move made room
        for guest in self.guests:
            can_move = not view.why_memory_stays(guest)
            for pool, mib in view.footprint(guest, guest.own_memory).items():
                if pool in self._pool_resource:
                    self.fixed[self._pool_resource[pool]] -= mib
                    if can_move:
                        self._immovable_mib[pool] -= mib

        self._start_use = list(self.fixed)
        by_uuid = self._options_of_every_guest()
        for group in groups_kept_together(view.requirements):
            self._tie_together([guest for guest in view.guests if guest.uuid in group], by_uuid)
        self.options = [sorted(by_uuid[guest.uuid].all, key=attrgetter("cost")) for guest in self.guests]
        self.start = [self.options[index].index(by_uuid[guest.uuid].first) for index, guest in enumerate(self.guests)]
        self.penalties = self._penalties(self._start_use)

    def placements(self, choice: list[int]) -> dict[str, Placement]:
        """Returns each guest's placement under this choice, by UUID."""
        chosen = self.chosen_options(choice)
        where = [option.placement for option in chosen]
        for option in chosen:
            for index, placement in option.companions:
                where[index] = placement
        placements = {}
        for guest, placement in zip(self.guests, where, strict=True):
            if isinstance(placement, int):
                placements[guest.uuid] = Placement((placement,), {placement: candidates.needed_mib(guest)})
            else:
                placements[guest.uuid] = placement
        return placements

    def chosen_options(self, choice: list[int]) -> list[Option]:
        return [options[index] for options, index in zip(self.options, choice, strict=True)]

    def total(self, choice: list[int]) -> float:
        """Returns the cost of the whole host under this choice."""
        return self.cost_of(self.chosen_options(choice))

    def use(self, chosen: list[Option]) -> list[float]:
        """Returns how much of each resource is used with these options."""
        use = list(self.fixed)
        for option in chosen:
            for resource, amount in option.uses:
                use[resource] += amount
        return use

    def cost_of(self, chosen: list[Option]) -> float:
        """Returns the cost of these options, with the penalties for what they use together."""
        crowding = sum(penalty(level) for penalty, level in zip(self.penalties, self.use(chosen), strict=True))
        return sum(option.cost for option in chosen) + crowding

    def option(self, guest: Guest, cost: GuestCost, placement: Placement) -> Option:
        """Returns the option that puts the guest in this placement."""
        view = self.view
        load = view.shared_load(guest)
        cpu_shares = view.cpu_shares(guest, placement.cpu_nodes)
        memory = view.footprint(guest, placement.memory_mib)
        cpus = self._cpu_resource
        uses = [(cpus[node], share * load) for node, share in cpu_shares.items() if node in cpus]
        uses += [(self._pool_resource[pool], mib) for pool, mib in memory.items() if pool in self._pool_resource]
        for slots in self._slots.get(guest.uuid, ()):
            uses += [(slots[node], 1) for node in placement.occupied_nodes if node in slots]
        own_cost = cost.of(placement) * self._weight(guest)
        if view.breaks_node_rule(guest, placement):
            own_cost += BROKEN_RULE * self.scale
        return Option(own_cost, tuple(uses), placement)

    def _weight(self, guest: Guest) -> float:
        return self._weights.get(self.view.priority(guest), 1.0)

    def _room(self, guest: Guest, used_mib: Mapping[PoolKey, int]) -> dict[int, int]:
        """Returns the MiB of this guest that each node has room for, among those that could hold its memory."""
        return {node: self.view.room(guest, node, used_mib) for node in self.view.memory_nodes(guest)}

    def _penalties(self, use: list[float]) -> list[Penalty]:
        """Returns each resource's penalty, for a host whose resources are used so much to begin with."""
        view = self.view
        overload = view.settings.overload
        tolerated = overload + view.constraints.tolerance

        def overload_mark(size: float, used: float) -> float:
            # A node that has crept just past the mark takes no more, but loses no guest for it.
            return used if overload * size < used <= tolerated * size else overload * size

        penalties = [
            cpu_penalty(capacity, overload_mark(capacity, use[self._cpu_resource[node]]), self.scale)
            for node, capacity in view.capacity.items()
        ]
        # Crowded memory costs as much as crowded CPUs, share for share.
        ordinary_mib = sum(view.total_mib.get((node, ORDINARY), 0) for node in view.capacity)
        cpus_per_mib = sum(view.capacity.values()) / max(ordinary_mib, 1)
        for pool, resource in self._pool_resource.items():
            _, page_kib = pool
            mark = overload_mark(view.total_mib[pool], use[resource]) if page_kib == ORDINARY else None
            if pool in view.shortfall_mib:
                limit = use[resource] - view.shortfall_mib[pool]
            else:  # a pool that is too full already drives nobody out
                limit = max(view.limit(pool), use[resource])
            penalties.append(memory_penalty(limit, mark, cpus_per_mib, self.scale))
        return penalties + self._slot_penalties

    # Each guest's options.

    def _options_of_every_guest(self) -> dict[str, _GuestOptions]:
        """Returns the options by UUID. Running guests begin where they are, and new ones take what is left."""

        def turn(guest: Guest) -> tuple[bool, bool, bool, int]:
            # A new guest that a rule keeps to some nodes comes before those that could go anywhere.
            can_start_anywhere = guest.is_new and guest.uuid not in self.view.allowed_nodes
            return guest.is_new, can_start_anywhere, not self.view.is_intensive(guest), -candidates.needed_mib(guest)

        by_uuid = {}
        for guest in sorted(self.guests, key=turn):
            cost = GuestCost(self.view, guest)
            options = self._for_new(guest, cost) if guest.is_new else self._for_running(guest, cost)
            by_uuid[guest.uuid] = options
            for resource, amount in options.first.uses:
                self._start_use[resource] += amount
        return by_uuid

    def _on_one_node(self, guest: Guest, cost: GuestCost) -> dict[int, Option]:
        """Returns an option for each node that would hold the whole guest if the guests that can move made room."""
        view = self.view
        mib = candidates.needed_mib(guest)
        with_overhead = mib + view.overhead_mib(guest)
        load = view.shared_load(guest)
        capacity = view.capacity_for(guest)
        usable = view.cpus_for(guest)
        least_cpus = view.least_cpus(guest)
        fitting = [
            node
            for node, room_mib in self._room(guest, self._immovable_mib).items()
            if room_mib >= with_overhead and capacity.get(node, -1) >= load and len(usable[node]) >= least_cpus
        ]
        if guest.uuid in view.requirements or guest.uuid in view.own_cpus:
            return {node: self.option(guest, cost, Placement((node,), {node: mib})) for node in fitting}
        # The same as above, for the many plain guests of a large host, at a fraction of the time.
        weight = self._weight(guest)
        by_page = [(page_kib, with_overhead * share) for page_kib, share in guest.definition.page_shares.items()]
        options = {}
        for node, price in zip(fitting, cost.of_whole_nodes(fitting, mib), strict=True):
            memory_uses = [(self._pool_resource[node, page_kib], part) for page_kib, part in by_page]
            options[node] = Option(price * weight, ((self._cpu_resource[node], load), *memory_uses), node)
        return options

    def _for_running(self, guest: Guest, cost: GuestCost) -> _GuestOptions:
        """Returns a running guest's options. It begins with its memory where that is."""
        view = self.view
        is_quiet = view.is_quiet(guest)
        has_cells = cells.has_cells(view, guest)
        gathered = candidates.with_its_memory(view, guest)
        # A quiet guest is not worth a pin.
        is_untouched = is_quiet and (has_cells or gathered.cpu_nodes != view.cpu_nodes_now(guest))
        if is_quiet and view.is_partly_pinned(guest):
            # A new vCPU joins the others all the same, or its first work would touch memory on any node.
            is_untouched = False
            if has_cells:
                gathered = cells.as_it_lies(view, guest) or gathered
        if view.breaks_node_rule(guest, gathered):  # its vCPUs leave only with its memory
            gathered = view.present(guest)
            is_untouched = True
        if has_cells and not is_quiet and (by_cell := self._for_running_cells(guest, cost, gathered)):
            return by_cell

        first = self.option(guest, cost, view.present(guest) if is_untouched else gathered)
        with_heat = []
        for placement in by_heat(view, guest):
            option = self.option(guest, cost, placement)
            if placement == Placement(view.cpu_nodes_now(guest), guest.own_memory):  # its heat shows that all is well
                first = option
            else:
                with_heat.append(option)
        if view.why_memory_stays(guest):
            return _GuestOptions(first, [first, *with_heat])

        whole = self._on_one_node(guest, cost)
        its_only_node = next(iter(gathered.memory_mib)) if len(gathered.memory_mib) == 1 else None
        others = [option for node, option in whole.items() if is_untouched or node != its_only_node]
        others += with_heat
        if its_only_node not in whole and (wider := self._on_several_nodes(guest, cost, gathered, whole)):
            others += wider
            if self._has_outgrown_its_memory_nodes(guest, gathered):
                first = _as_last_resort(first, others)
        return _GuestOptions(first, [first, *others])

    def _on_several_nodes(
        self, guest: Guest, cost: GuestCost, gathered: Placement, whole: Mapping[int, Option]
    ) -> list[Option]:
        """Returns options that spread a running guest anew, unless one of the `whole` nodes has room for it now."""
        free = self._room(guest, self._used_mib)
        room = {node: mib + gathered.memory_mib.get(node, 0) for node, mib in free.items()}
        if any(room[node] >= candidates.needed_mib(guest) for node in whole):
            return []
        spread = candidates.on_fewest_nodes(self.view, guest, room)
        elsewhere = [placement for placement in spread if placement.memory_mib.keys() != gathered.memory_mib.keys()]
        return [self.option(guest, cost, placement) for placement in elsewhere]

    def _has_outgrown_its_memory_nodes(self, guest: Guest, gathered: Placement) -> bool:
        """Says whether its load exceeds its memory's nodes, which no crowding shows, as its vCPUs span more already."""
        near_memory = self.view.cpu_nodes_near(guest, gathered.memory_mib)
        capacity = sum(self.view.capacity_for(guest)[node] for node in near_memory)
        return guest.load > capacity and len(near_memory) < len(gathered.cpu_nodes)

    def _for_running_cells(self, guest: Guest, cost: GuestCost, gathered: Placement) -> _GuestOptions | None:
        """Returns options that keep each of the guest's own NUMA nodes whole, or None if there is no such placement."""
        view = self.view
        as_it_lies = cells.as_it_lies(view, guest)
        spread: list[Placement] = []
        if not view.why_memory_stays(guest):
            spread += cells.cell_per_node(view, guest, self._room(guest, self._immovable_mib))
        if not spread and not as_it_lies:
            return None
        first = self.option(guest, cost, as_it_lies or gathered)
        present_nodes = as_it_lies.cell_nodes if as_it_lies else None
        others = [self.option(guest, cost, placement) for placement in spread if placement.cell_nodes != present_nodes]
        if spread and (as_it_lies is None or len(as_it_lies.cpu_nodes) < len(spread[0].cpu_nodes)):
            # It was given cells so as to use several nodes: staying is only for want of room.
            first = _as_last_resort(first, others)
        return _GuestOptions(first, [first, *others])

    def _for_new(self, guest: Guest, cost: GuestCost) -> _GuestOptions:
        """Returns a new guest's options. It begins with the best that fits now, whose memory is then taken."""
        view = self.view
        room = self._room(guest, self._used_mib)
        by_cell: list[Placement] = []
        if cells.has_cells(view, guest) and not cells.starts_whole(view, guest, room):
            by_cell += cells.cell_per_node(view, guest, room)
        whole = {} if by_cell else self._on_one_node(guest, cost)
        needed_mib = candidates.needed_mib(guest) + view.overhead_mib(guest)
        fitting_now = [option for node, option in whole.items() if room[node] >= needed_mib]
        spread = []
        if not fitting_now:
            placements = by_cell or candidates.for_new_guest(view, guest, room)
            spread = [self.option(guest, cost, placement) for placement in placements]
        first = self._best_to_add(fitting_now or spread)
        for pool, resource in self._pool_resource.items():
            self._used_mib[pool] += int(sum(amount for used, amount in first.uses if used == resource))
        return _GuestOptions(first, [*whole.values(), *spread])

    def _best_to_add(self, options: list[Option]) -> Option:
        """Returns the option that adds least to the cost so far. Between equals, it is that on the emptier nodes."""
        penalties = self._penalties(self._start_use)

        def rank(option: Option) -> tuple[float, float]:
            crowding = fullness = 0.0
            for resource, amount in option.uses:
                penalty = penalties[resource]
                before = self._start_use[resource]
                crowding += penalty(before + amount) - penalty(before)
                fullness += (before + amount) / max(penalty.free, ROUNDING_ERROR)
            return round(option.cost + crowding, 6), fullness

        return min(options, key=rank)

    # Rules that tie guests to each other.

    def _add_slots(self, members: list[Guest]) -> None:
        """Adds a resource on each node that only one of these guests can use without breaking their rule."""
        view = self.view
        staying = (guest for guest in members if guest.uuid in view.left_alone)
        taken = Counter(node for guest in staying for node in view.present(guest).occupied_nodes)
        slots = {node: len(self.fixed) + index for index, node in enumerate(view.topology.node_by_id)}
        # Each further guest costs more than the last, so that too many are at least spread evenly.
        steps = [(count, BROKEN_RULE) for count in range(1, min(len(members), MOST_IN_A_SLOT))]
        for node in slots:
            self.fixed.append(taken[node])
            self._slot_penalties.append(Penalty(steps, self.scale))
        for guest in members:
            self._slots.setdefault(guest.uuid, []).append(slots)

    def _tie_together(self, members: list[Guest], by_uuid: dict[str, _GuestOptions]) -> None:
        """Changes the members' options so that they move as one, if there is any node that all can share.

        The first movable member gets an option for each such node, which takes the others along, and one for staying
        apart at the price of a broken rule. The others are left with a single option that costs and uses nothing.
        """
        index_of = {guest.uuid: index for index, guest in enumerate(self.guests)}
        movable = [guest.uuid for guest in members if guest.uuid in index_of]
        cheapest = {uuid: _cheapest_by_nodes(by_uuid[uuid].all) for uuid in movable}
        fixed_places = [self.view.present(guest).occupied_nodes for guest in members if guest.uuid not in index_of]
        shared_places = [
            place
            for place in (frozenset({node}) for node in self.view.topology.node_by_id)
            if all(place in options for options in cheapest.values()) and all(place == at for at in fixed_places)
        ]
        if not movable or not shared_places:
            return
        parted = _joint({index_of[uuid]: by_uuid[uuid].first for uuid in movable})
        parted = replace(parted, cost=parted.cost + BROKEN_RULE * self.scale)
        joined = [_joint({index_of[uuid]: cheapest[uuid][place] for uuid in movable}) for place in shared_places]
        leader, *followers = movable
        by_uuid[leader] = _GuestOptions(parted, [parted, *joined])
        for uuid in followers:
            carried = replace(by_uuid[uuid].first, cost=0.0, uses=())
            by_uuid[uuid] = _GuestOptions(carried, [carried])


def _as_last_resort(option: Option, others: list[Option]) -> Option:
    """Returns the option made dearer than all the others, so that only their crowding can make it the best."""
    return replace(option, cost=option.cost + max(other.cost for other in others) + MOVE_PRICE)


def _cheapest_by_nodes(options: list[Option]) -> dict[frozenset[int], Option]:
    dearest_first = sorted(options, key=lambda option: -option.cost)
    return {option.nodes: option for option in dearest_first}


def _joint(options: Mapping[int, Option]) -> Option:
    """Returns several guests' options, which are keyed by the guests' indexes, as one option of the first guest."""
    uses: dict[int, float] = {}
    for option in options.values():
        for resource, amount in option.uses:
            uses[resource] = uses.get(resource, 0) + amount
    (_, leading), *following = options.items()
    companions = tuple((index, option.placement) for index, option in following)
    return Option(sum(option.cost for option in options.values()), tuple(uses.items()), leading.placement, companions)
