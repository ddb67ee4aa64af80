"""The default policy: the least estimated cost for the whole host."""

from vnuioa.model.snapshot import Guest
from vnuioa.planner.problem import Problem
from vnuioa.planner.search import Search
from vnuioa.planner.site import Site, Spot
from vnuioa.planner.tally import Tally

WORTH_REACHING = 0.25  # CPUs


def place(site: Site) -> dict[str, Spot]:
    problem = Problem(site)
    choice = Search(problem).run()
    spots = {guest.uuid: problem.spot(index, choice[index]) for index, guest in enumerate(problem.guests)}
    return _reach_further(site, spots)


def _reach_further(site: Site, spots: dict[str, Spot]) -> dict[str, Spot]:
    """Lends a neighbouring node's CPUs to guests whose own are past capacity and whose memory cannot follow."""
    tally = Tally(site, spots)
    for guest in sorted(site.managed, key=lambda guest: -guest.load):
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
            spots[guest.uuid] = Spot(tuple(sorted(nodes)), spot.memory)
    return spots


def _by_nearness(site: Site, guest: Guest, spot: Spot) -> list[int]:
    others = (node for node in site.cpus_for(guest) if node not in spot.cpu_nodes)
    return sorted(others, key=lambda node: min(site.topology.distance(own, node) for own in spot.cpu_nodes))
