"""vNUIOA's policies and the baselines that they are compared with. The baselines are models, not the real tools."""

import random
from collections.abc import Callable
from typing import NamedTuple

from vnuioa.model.affinity import main_device
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement import candidates
from vnuioa.planner.placement.guests import POLICIES, Policy
from vnuioa.planner.placement.tally import Tally
from vnuioa.planner.placement.view import Site, Spot, is_new, own_memory

BALANCER_FILL = 0.85  # numad's target
FIRST_TOUCH_SHARE = 0.7  # of a floating guest's memory lands on the node where it happened to begin


class Strategy(NamedTuple):
    summary: str
    start: Policy
    running: Policy | None = None  # None: a guest stays as it started


def _starting(choose: Callable[[Site, Tally, Guest], Spot]) -> Policy:
    return lambda site: {guest.uuid: choose(site, Tally(site, {}), guest) for guest in site.managed}


def _spilling(site: Site, tally: Tally, guest: Guest, first: int, mib: int) -> dict[int, int]:
    """First touch: fills a node, then the nearest."""
    memory = {}
    for node in sorted(site.homes(guest), key=lambda node: site.topology.distance(first, node)):
        if taken := max(min(mib, tally.room(node, guest)), 0):
            memory[node], mib = taken, mib - taken
    return memory | ({first: memory.get(first, 0) + mib} if mib else {})


def _anywhere(site: Site, tally: Tally, guest: Guest) -> Spot:
    rng, everywhere = random.Random(guest.name + str(guest.load)), tuple(site.cpus_for(guest))
    mib = guest.definition.memory_mib
    # A VF has all the RAM touched at once. Other guests touch the rest later, wherever they then run.
    early = mib if guest.definition.memory_pinned else round(FIRST_TOUCH_SHARE * mib)
    memory = _spilling(site, tally, guest, rng.choice(site.homes(guest)), early)
    tally.add(guest, Spot(everywhere, memory))
    for node, late in _spilling(site, tally, guest, rng.choice(site.homes(guest)), mib - early).items():
        memory[node] = memory.get(node, 0) + late
    return Spot(everywhere, memory)


def _device_node(site: Site, guest: Guest) -> int | None:
    device = main_device(guest, site.snapshot.devices)
    return device.node if device and device.node in site.homes(guest) else None


def _on_nic_node(site: Site, tally: Tally, guest: Guest) -> Spot:
    node = _device_node(site, guest)
    if node is None:
        return _anywhere(site, tally, guest)
    return Spot((node,), _spilling(site, tally, guest, node, guest.definition.memory_mib))


def _like_nova(site: Site, tally: Tally, guest: Guest) -> Spot:
    """A VF guest goes beside its VF if its memory fits; any other to the node with the fewest vCPUs."""
    wanted = _device_node(site, guest) if guest.definition.memory_pinned else None

    def rank(spot: Spot) -> tuple[bool, int]:
        there = (other for other in site.guests if site.cpu_nodes_now(other) == spot.cpu_nodes)
        return wanted not in spot.cpu_nodes, sum(other.definition.vcpus for other in there)

    room = {node: tally.room(node, guest) for node in site.homes(guest)}
    return min(candidates.for_new_guest(site, guest, room), key=rank)


def _balance(site: Site) -> dict[str, Spot]:
    """Blind to NICs: keeps each guest where most of its memory is, unless that node is full."""
    spots: dict[str, Spot] = {}
    tally = Tally(site, spots)
    running = [guest for guest in site.managed if not is_new(guest)]
    for guest in running:
        tally.add(guest, Spot((), own_memory(guest)))
    for guest in sorted(running, key=lambda guest: (len(site.cpu_nodes_now(guest)) > 1, -guest.load)):
        memory = own_memory(guest)
        mib, home = sum(memory.values()), max(memory, key=memory.__getitem__)
        tally.remove(guest, Spot((), memory))
        if site.why_memory_stays(guest):
            spot = candidates.with_its_memory(site, guest)
        else:
            fitting = [node for node in site.homes(guest) if tally.room(node, guest) >= mib]
            node = min(fitting, key=lambda node: (tally.cpu_share(node, guest.load), node != home), default=None)
            full = tally.cpu_share(home, guest.load) > max(BALANCER_FILL, tally.cpu_share(node or 0, guest.load) + 0.2)
            node = home if home in fitting and not full else node
            spot = site.present(guest) if node is None else Spot((node,), {node: mib})
        spots[guest.uuid] = spot
        tally.add(guest, spot)
    return spots


STRATEGIES = {
    "none": Strategy("no placement", _starting(_anywhere)),
    "balancer": Strategy("NIC-blind balancer, like numad", _starting(_anywhere), _balance),
    "nic-node": Strategy("everything pinned to its NIC's node", _starting(_on_nic_node)),
    "at-start": Strategy("placed at start only, like Nova", _starting(_like_nova)),
    "paper": Strategy("vNUIOA, policy paper", POLICIES["paper"], POLICIES["paper"]),
    "default": Strategy("vNUIOA, default policy", POLICIES["default"], POLICIES["default"]),
}
