"""The default policy: the least estimated cost for the whole host."""

from msgspec.structs import replace

from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement.caches import keep_in_l3
from vnuioa.planner.placement.problem import Problem
from vnuioa.planner.placement.search import MIN_GAIN, Search
from vnuioa.planner.placement.tally import Tally
from vnuioa.planner.placement.targets import placement_of
from vnuioa.planner.placement.view import Site, Spot
from vnuioa.planner.projection import project

ROUNDS = 6
WORTH_REPACKING = 0.25
WORTH_REACHING = 0.25  # CPUs


def place(site: Site) -> dict[str, Spot]:
    spots = _reach_further(site, least_cost(site))
    return keep_in_l3(site, spots) if site.settings.manage_l3 else spots


def least_cost(site: Site) -> dict[str, Spot]:
    """Plans again from each result until nothing changes, so that a plan, once carried out, is the last."""
    spots: dict[str, Spot] = {}
    now = site
    for _ in range(ROUNDS):
        problem = Problem(now)
        choice = _solve(problem)
        found = {guest.uuid: problem.spot(index, choice[index]) for index, guest in enumerate(problem.guests)}
        changed = {
            guest.uuid: placement_of(now, guest, spot)
            for guest, spot in zip(problem.guests, found.values(), strict=True)
            if spot.moves(guest) or spot.cpu_nodes != now.cpu_nodes_now(guest)
        }
        spots = found | spots | {uuid: found[uuid] for uuid in changed}
        if not changed:
            break
        now = Site(project(now.snapshot, changed), site.settings, site.history)
    return spots


def _solve(problem: Problem) -> list[int]:
    plain = Search(problem, problem.start).run()
    if len(problem.guests) < 2:  # as in the hook, which is spared the import
        return plain
    from vnuioa.planner.placement.annealing import anneal

    annealed = anneal(problem, plain)
    if annealed is plain:
        return plain
    annealed = Search(problem, annealed).run()
    # Replanning all day, a daemon would now and then stumble on a slightly better packing.
    worthwhile = WORTH_REPACKING if problem.site.history.tolerance else MIN_GAIN
    return annealed if problem.total(annealed) < problem.total(plain) - worthwhile else plain


def _reach_further(site: Site, spots: dict[str, Spot]) -> dict[str, Spot]:
    """Lends a neighbouring node's CPUs to guests whose own are past capacity and whose memory cannot follow."""
    tally = Tally(site, spots)
    lenders = [node for node, cpus in site.capacity.items() if tally.load[node] < cpus * site.settings.overload]
    for guest in sorted(site.managed, key=lambda guest: -guest.load) if lenders else ():
        spot = spots[guest.uuid]
        if spot.untouched:
            continue
        # A guest that already reaches out keeps doing so until its nodes have clearly room again.
        slack = 2 * site.history.tolerance if {*spot.cpu_nodes} < {*site.cpu_nodes_now(guest)} else 0
        excess = sum(tally.load[node] - site.capacity[node] * (1 - slack) for node in spot.cpu_nodes)
        excess, nodes = min(excess, guest.load), [*spot.cpu_nodes]
        for node in _by_nearness(site, guest, spot) if excess > WORTH_REACHING else ():
            lent = min(excess, site.capacity[node] * site.settings.overload - tally.load[node])
            could_follow = not site.why_memory_stays(guest) and tally.room(node, guest) >= sum(spot.memory.values())
            if lent > WORTH_REACHING and not could_follow:
                nodes.append(node)
                excess -= lent
                tally.load[node] += lent
                for own in spot.cpu_nodes:
                    tally.load[own] -= lent / len(spot.cpu_nodes)
        if len(nodes) > len(spot.cpu_nodes):
            spots[guest.uuid] = replace(spot, cpu_nodes=tuple(sorted(nodes)))
    return spots


def _by_nearness(site: Site, guest: Guest, spot: Spot) -> list[int]:
    others = (node for node in site.cpus_for(guest) if node not in spot.cpu_nodes)
    return sorted(others, key=lambda node: min(site.topology.distance(own, node) for own in spot.cpu_nodes))
