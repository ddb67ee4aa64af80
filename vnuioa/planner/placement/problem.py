"""The default policy's task as an assignment problem: one option per guest, sharing CPUs and memory pools."""

from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from vnuioa.model.definition import ORDINARY
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement import candidates, cells
from vnuioa.planner.placement.cost import MOVE_PRICE, GuestCost, Penalty, cpu_penalty, memory_penalty
from vnuioa.planner.placement.view import PoolKey, Site, Spot, is_new, own_memory

Uses = tuple[tuple[int, float], ...]  # resource and amount


class Option(Struct, frozen=True, gc=False):
    cost: float
    uses: Uses
    spot: Spot | int  # a bare node stands for the whole guest on that node


def _last_resort(option: Option, others: list[Option]) -> Option:
    return replace(option, cost=option.cost + max(other.cost for other in others) + MOVE_PRICE)


class Problem:
    """Minimise the chosen options' costs plus each resource's penalty. Options are sorted by cost."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.guests = site.managed
        self._cpu = {node: index for index, node in enumerate(site.capacity)}
        self.cpu_resources = range(len(self._cpu))
        self._pool = {pool: len(self._cpu) + index for index, pool in enumerate(site.total)}
        self._limit = {pool: site.limit(pool) for pool in site.total}
        self._used = dict(site.used)
        self.fixed: list[float] = [*site.fixed_load.values(), *(site.used[pool] for pool in self._pool)]
        self._immovable = dict(site.used)
        for guest in self.guests:
            for pool, mib in site.footprint(guest, own_memory(guest)).items():
                if pool in self._pool:
                    self.fixed[self._pool[pool]] -= mib
                    self._immovable[pool] -= 0 if site.why_memory_stays(guest) else mib
        self._load = list(self.fixed)
        first: dict[str, Option] = {}
        options: dict[str, list[Option]] = {}
        # Running guests are where they are. New ones then take what is left, the most demanding first.
        for guest in sorted(
            self.guests, key=lambda g: (is_new(g), not site.is_intensive(g), -candidates.needed_mib(g))
        ):
            first[guest.uuid], options[guest.uuid] = (self._new if is_new(guest) else self._running)(guest)
            for resource, amount in first[guest.uuid].uses:
                self._load[resource] += amount
        self.options = [sorted(options[guest.uuid], key=attrgetter("cost")) for guest in self.guests]
        self.start = [
            options.index(first[guest.uuid]) for guest, options in zip(self.guests, self.options, strict=True)
        ]
        self.penalties = self._penalties(self._load)

    def spot(self, guest: int, option: int) -> Spot:
        spot = self.options[guest][option].spot
        return Spot((spot,), {spot: candidates.needed_mib(self.guests[guest])}) if isinstance(spot, int) else spot

    def total(self, choice: list[int]) -> float:
        return self.cost_of([options[chosen] for options, chosen in zip(self.options, choice, strict=True)])

    def use(self, chosen: list[Option]) -> list[float]:
        use = list(self.fixed)
        for option in chosen:
            for resource, amount in option.uses:
                use[resource] += amount
        return use

    def cost_of(self, chosen: list[Option]) -> float:
        crowding = sum(penalty(level) for penalty, level in zip(self.penalties, self.use(chosen), strict=True))
        return sum(option.cost for option in chosen) + crowding

    def option(self, guest: Guest, cost: GuestCost, spot: Spot) -> Option:
        cpus = self.site.cpu_shares(guest, spot.cpu_nodes).items()
        memory = self.site.footprint(guest, spot.memory).items()
        uses = [(self._cpu[node], share * guest.load) for node, share in cpus if node in self._cpu]
        uses += [(self._pool[pool], mib) for pool, mib in memory if pool in self._pool]
        return Option(cost.of(spot), tuple(uses), spot)

    def _room(self, guest: Guest, used: dict[PoolKey, int], homes: list[int]) -> dict[int, int]:
        return {node: self.site.room(guest, node, used) for node in homes}

    def _on_one_node(self, guest: Guest, cost: GuestCost, homes: list[int]) -> dict[int, Option]:
        """Every node that would hold the guest if the guests that can move made room."""
        mib, load, pages = candidates.needed_mib(guest), guest.load, guest.definition.page_shares
        need, room = mib + self.site.overhead_mib(guest), self._room(guest, self._immovable, homes)
        capacity = self.site.capacity_for(guest)
        fitting = [node for node in homes if room[node] >= need and capacity.get(node, -1) >= load]
        usable, least = self.site.cpus_for(guest), self.site.least_cpus(guest)
        fitting = [node for node in fitting if len(usable[node]) >= least]
        return {
            node: Option(
                price, ((self._cpu[node], load), *[(self._pool[node, p], need * pages[p]) for p in pages]), node
            )
            for node, price in zip(fitting, cost.of_nodes(fitting, mib), strict=True)
        }

    def _running(self, guest: Guest) -> tuple[Option, list[Option]]:
        site, cost = self.site, GuestCost(self.site, guest)
        gathered = candidates.with_its_memory(site, guest)
        stays = site.is_quiet(guest) and gathered.cpu_nodes != site.cpu_nodes_now(guest)
        if cells.has_cells(guest) and not site.is_quiet(guest) and (found := self._with_cells(guest, cost, gathered)):
            return found
        stays |= site.is_quiet(guest) and cells.has_cells(guest)
        first = self.option(guest, cost, site.present(guest) if stays else gathered)
        if site.why_memory_stays(guest):
            return first, [first]
        homes = site.homes(guest)
        single = self._on_one_node(guest, cost, homes)
        home = next(iter(gathered.memory)) if len(gathered.memory) == 1 else None
        options = [first, *(option for node, option in single.items() if stays or node != home)]
        if home in single:
            return first, options
        room = {node: mib + gathered.memory.get(node, 0) for node, mib in self._room(guest, self._used, homes).items()}
        if all(room[node] < candidates.needed_mib(guest) for node in single):
            wider = [
                spot for spot in candidates.spanning(site, guest, room) if spot.memory.keys() != gathered.memory.keys()
            ]
            options += [self.option(guest, cost, spot) for spot in wider]
            # Its vCPUs span nodes already, so no crowding shows that its load has outgrown its memory's.
            near = site.cpu_nodes_near(guest, gathered.memory)
            outgrown = guest.load > sum(site.capacity_for(guest)[node] for node in near)
            if wider and outgrown and len(near) < len(gathered.cpu_nodes):
                first = options[0] = _last_resort(first, options[1:])
        return first, options

    def _with_cells(self, guest: Guest, cost: GuestCost, gathered: Spot) -> tuple[Option, list[Option]] | None:
        """None if the guest's cells neither are whole nor can be made so."""
        site, lying = self.site, cells.as_it_lies(self.site, guest)
        room = self._room(guest, self._immovable, site.homes(guest))
        spread = [] if site.why_memory_stays(guest) else list(cells.cell_per_node(site, guest, room))
        if not spread and not lying:
            return None
        first = self.option(guest, cost, lying or gathered)
        others = [self.option(guest, cost, spot) for spot in spread if not lying or spot.cell_nodes != lying.cell_nodes]
        if spread and (lying is None or len(lying.cpu_nodes) < len(spread[0].cpu_nodes)):
            # It was given cells so as to use several nodes: staying is only for want of room.
            first = _last_resort(first, others)
        return first, [first, *others]

    def _new(self, guest: Guest) -> tuple[Option, list[Option]]:
        site, cost = self.site, GuestCost(self.site, guest)
        homes = site.homes(guest)
        room = self._room(guest, self._used, homes)
        by_cell = list(cells.cell_per_node(site, guest, room)) if cells.has_cells(guest) else []
        single = {} if by_cell else self._on_one_node(guest, cost, homes)
        need = candidates.needed_mib(guest) + site.overhead_mib(guest)
        fitting = [option for node, option in single.items() if room[node] >= need]
        wide = [] if fitting else by_cell or candidates.for_new_guest(site, guest, room)
        wider = [self.option(guest, cost, spot) for spot in wide]
        penalties = self._penalties(self._load)

        def rank(option: Option) -> tuple[float, float]:
            after = [(penalties[r], self._load[r], self._load[r] + amount) for r, amount in option.uses]
            crowding = sum(penalty(new) - penalty(old) for penalty, old, new in after)
            # Between equally good nodes, the emptier one.
            return round(option.cost + crowding, 6), sum(new / max(penalty.free, 1e-9) for penalty, _, new in after)

        first = min(fitting or wider, key=rank)
        for pool, resource in self._pool.items():
            self._used[pool] += int(sum(amount for used, amount in first.uses if used == resource))
        return first, [*single.values(), *wider]

    def _penalties(self, use: list[float]) -> list[Penalty]:
        site = self.site
        overload, tolerance = site.settings.overload, site.history.tolerance

        def mark(size: float, now: float) -> float:
            """A node that has crept just past the mark takes no more, but loses no guest for it."""
            return now if overload * size < now <= (overload + tolerance) * size else overload * size

        penalties = [cpu_penalty(cpus, mark(cpus, use[self._cpu[node]])) for node, cpus in site.capacity.items()]
        memory = sum(mib for (node, page), mib in site.total.items() if page == ORDINARY and node in site.capacity)
        cpus_per_mib = sum(site.capacity.values()) / max(memory, 1)
        for pool, resource in self._pool.items():
            crowded = mark(site.total[pool], use[resource]) if pool[1] == ORDINARY else None
            penalties.append(memory_penalty(max(self._limit[pool], use[resource]), crowded, cpus_per_mib))
        return penalties
