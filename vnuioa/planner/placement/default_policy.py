"""The default policy: the least estimated cost for the whole host."""

from msgspec.structs import replace

from vnuioa.model.plan import Placement
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement.caches import keep_in_l3
from vnuioa.planner.placement.problem import Problem
from vnuioa.planner.placement.search import MIN_GAIN, Search
from vnuioa.planner.placement.tally import Tally
from vnuioa.planner.placement.targets import completed
from vnuioa.planner.placement.view import HostView
from vnuioa.planner.projection import project

ROUNDS = 6
WORTH_REPACKING = 0.25
WORTH_REACHING = 0.25  # CPUs


def place(view: HostView) -> dict[str, Placement]:
    spots = _reach_further(view, least_cost(view))
    return keep_in_l3(view, spots) if view.settings.manage_l3 else spots


def least_cost(view: HostView) -> dict[str, Placement]:
    """Plans again from each result until nothing changes, so that a plan, once carried out, is the last."""
    spots: dict[str, Placement] = {}
    now = view
    for _ in range(ROUNDS):
        problem = Problem(now)
        found = problem.spots(_solve(problem))
        changed = {
            guest.uuid: completed(now, guest, spot)
            for guest, spot in zip(problem.guests, found.values(), strict=True)
            if spot.moves(guest) or spot.cpu_nodes != now.cpu_nodes_now(guest)
        }
        spots = found | spots | {uuid: found[uuid] for uuid in changed}
        if not changed:
            break
        now = view.after(project(now.snapshot, changed))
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
    worthwhile = WORTH_REPACKING * problem.scale if problem.view.constraints.tolerance else MIN_GAIN
    return annealed if problem.total(annealed) < problem.total(plain) - worthwhile else plain


def _reach_further(view: HostView, spots: dict[str, Placement]) -> dict[str, Placement]:
    """Lends a neighbouring node's CPUs to guests whose own are past capacity and whose memory cannot follow."""
    tally = Tally(view, spots)
    lenders = [node for node, cpus in view.capacity.items() if tally.load[node] < cpus * view.settings.overload]
    if not lenders:
        return spots
    for guest in sorted(view.managed, key=lambda guest: -guest.load):
        spot = spots[guest.uuid]
        if spot.untouched or guest.uuid in view.own_cpus or view.wants(guest, "together", "apart", "dedicated"):
            continue
        # A guest that already reaches out keeps doing so until its nodes have clearly room again.
        slack = 2 * view.constraints.tolerance if {*spot.cpu_nodes} < {*view.cpu_nodes_now(guest)} else 0
        excess = sum(tally.load[node] - view.capacity[node] * (1 - slack) for node in spot.cpu_nodes)
        excess, nodes = min(excess, guest.load), [*spot.cpu_nodes]
        if excess <= WORTH_REACHING:
            continue
        for node in _by_nearness(view, guest, spot):
            lent = min(excess, view.capacity[node] * view.settings.overload - tally.load[node])
            could_follow = not view.why_memory_stays(guest) and tally.room(node, guest) >= sum(spot.memory_mib.values())
            if lent > WORTH_REACHING and not could_follow:
                nodes.append(node)
                excess -= lent
                tally.load[node] += lent
                for own in spot.cpu_nodes:
                    tally.load[own] -= lent / len(spot.cpu_nodes)
        if len(nodes) > len(spot.cpu_nodes):
            spots[guest.uuid] = replace(spot, cpu_nodes=tuple(sorted(nodes)))
    return spots


def _by_nearness(view: HostView, guest: Guest, spot: Placement) -> list[int]:
    others = (node for node in view.cpus_for(guest) if node not in spot.cpu_nodes)
    return sorted(others, key=lambda node: min(view.topology.distance(own, node) for own in spot.cpu_nodes))
