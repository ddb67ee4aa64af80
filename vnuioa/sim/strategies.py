"""vNUIOA's policies and the baselines that they are compared with. The baselines are models, not the real tools."""

import random
from collections.abc import Callable
from typing import NamedTuple

from vnuioa.model.affinity import main_device
from vnuioa.model.plan import Placement
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement import candidates
from vnuioa.planner.placement.guests import POLICIES, Policy
from vnuioa.planner.placement.tally import Tally
from vnuioa.planner.placement.view import HostView

BALANCER_FILL = 0.85  # numad's target
FIRST_TOUCH_SHARE = 0.7  # of a floating guest's memory lands on the node where it happened to begin


class Strategy(NamedTuple):
    summary: str
    start: Policy
    running: Policy | None = None  # None: a guest stays as it started


def _starting(choose: Callable[[HostView, Tally, Guest], Placement]) -> Policy:
    return lambda view: {guest.uuid: choose(view, Tally(view, {}), guest) for guest in view.managed}


def _spilling(view: HostView, tally: Tally, guest: Guest, first: int, mib: int) -> dict[int, int]:
    """First touch: fills a node, then the nearest."""
    memory = {}
    for node in sorted(view.homes(guest), key=lambda node: view.topology.distance(first, node)):
        if taken := max(min(mib, tally.room(node, guest)), 0):
            memory[node], mib = taken, mib - taken
    return memory | ({first: memory.get(first, 0) + mib} if mib else {})


def _anywhere(view: HostView, tally: Tally, guest: Guest) -> Placement:
    rng, everywhere = random.Random(guest.name + str(guest.load)), tuple(view.cpus_for(guest))
    mib = guest.definition.memory_mib
    # A VF has all the RAM touched at once. Other guests touch the rest later, wherever they then run.
    early = mib if guest.definition.memory_pinned else round(FIRST_TOUCH_SHARE * mib)
    memory = _spilling(view, tally, guest, rng.choice(view.homes(guest)), early)
    tally.add(guest, Placement(everywhere, memory))
    for node, late in _spilling(view, tally, guest, rng.choice(view.homes(guest)), mib - early).items():
        memory[node] = memory.get(node, 0) + late
    return Placement(everywhere, memory)


def _device_node(view: HostView, guest: Guest) -> int | None:
    device = main_device(guest, view.snapshot.devices)
    return device.node if device and device.node in view.homes(guest) else None


def _on_nic_node(view: HostView, tally: Tally, guest: Guest) -> Placement:
    node = _device_node(view, guest)
    if node is None:
        return _anywhere(view, tally, guest)
    return Placement((node,), _spilling(view, tally, guest, node, guest.definition.memory_mib))


def _like_nova(view: HostView, tally: Tally, guest: Guest) -> Placement:
    """A VF guest goes beside its VF if its memory fits; any other to the node with the fewest vCPUs."""
    wanted = _device_node(view, guest) if guest.definition.memory_pinned else None

    def rank(spot: Placement) -> tuple[bool, int]:
        there = (other for other in view.guests if view.cpu_nodes_now(other) == spot.cpu_nodes)
        return wanted not in spot.cpu_nodes, sum(other.definition.vcpus for other in there)

    room = {node: tally.room(node, guest) for node in view.homes(guest)}
    return min(candidates.for_new_guest(view, guest, room), key=rank)


def _balance(view: HostView) -> dict[str, Placement]:
    """Blind to NICs: keeps each guest where most of its memory is, unless that node is full."""
    spots: dict[str, Placement] = {}
    tally = Tally(view, spots)
    running = [guest for guest in view.managed if not guest.is_new]
    for guest in running:
        tally.add(guest, Placement((), guest.own_memory))
    for guest in sorted(running, key=lambda guest: (len(view.cpu_nodes_now(guest)) > 1, -guest.load)):
        memory = guest.own_memory
        mib, home = sum(memory.values()), max(memory, key=memory.__getitem__)
        tally.remove(guest, Placement((), memory))
        if view.why_memory_stays(guest):
            spot = candidates.with_its_memory(view, guest)
        else:
            fitting = [node for node in view.homes(guest) if tally.room(node, guest) >= mib]
            node = min(fitting, key=lambda node: (tally.cpu_share(node, guest.load), node != home), default=None)
            full = tally.cpu_share(home, guest.load) > max(BALANCER_FILL, tally.cpu_share(node or 0, guest.load) + 0.2)
            node = home if home in fitting and not full else node
            spot = view.present(guest) if node is None else Placement((node,), {node: mib})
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
