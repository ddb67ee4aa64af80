"""The paper's policy (its section 4.3), kept as a baseline."""

from vnuioa.model.affinity import main_device, node_to_migrate_from, thread_affinity
from vnuioa.model.plan import Placement
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement import candidates
from vnuioa.planner.placement.tally import Tally
from vnuioa.planner.placement.view import HostView


def place(view: HostView) -> dict[str, Placement]:
    spots = {guest.uuid: view.present(guest) for guest in view.managed if not guest.is_new}
    tally = Tally(view, spots)
    for guest in sorted(view.managed, key=lambda guest: (not view.is_intensive(guest), -(guest.events_per_s or 0))):
        if guest.is_new:
            spot = _start(view, tally, guest)
        else:
            tally.remove(guest, spots[guest.uuid])
            spot = _migrate(view, tally, guest, _remap(view, tally, guest, spots[guest.uuid]))
        spots[guest.uuid] = spot
        tally.add(guest, spot)
    return spots


def _latencies(view: HostView, guest: Guest) -> dict[int, float]:
    """ACL to the nodes that the guest may run on, if it is I/O-intensive and its device's node is known."""
    device = main_device(guest, view.snapshot.devices) if view.is_intensive(guest) else None
    return {node: device.acl[node] for node in view.cpus_for(guest)} if device else {}


def _remap(view: HostView, tally: Tally, guest: Guest, now: Placement) -> Placement:
    """The NIC's node; if that is overloaded, the node with the highest Aff_THR (eq. 6 and 7)."""
    acl = _latencies(view, guest)
    if not acl:
        return now
    affinity = thread_affinity(now.memory_mib, acl)
    nearest = min(acl, key=acl.__getitem__)
    ranked = sorted(acl, key=lambda node: (node != nearest, -affinity[node], acl[node]))
    calm = (node for node in ranked if not tally.overloaded(node, guest.load, now.memory_mib.get(node, 0)))
    return Placement((next(calm, max(ranked, key=affinity.__getitem__)),), now.memory_mib)


def _migrate(view: HostView, tally: Tally, guest: Guest, spot: Placement) -> Placement:
    """Eq. 9. All pages go, as with the paper's numa_migrate_pages."""
    if view.why_memory_stays(guest) or not guest.vna or node_to_migrate_from(guest.vna, spot.cpu_nodes) is None:
        return spot
    mib = candidates.needed_mib(guest)
    fitting = (node for node in spot.cpu_nodes if node in view.homes(guest) and tally.room(node, guest) >= mib)
    node = next(fitting, None)
    return spot if node is None else Placement(spot.cpu_nodes, {node: mib}, spot.untouched)


def _start(view: HostView, tally: Tally, guest: Guest) -> Placement:
    """The paper has no rule for a start, so the first one is applied to the nodes that have room."""
    acl = _latencies(view, guest)

    def rank(spot: Placement) -> tuple[bool, float, float]:
        nodes = spot.cpu_nodes
        crowded = any(tally.overloaded(node, guest.load / len(nodes), spot.memory_mib.get(node, 0)) for node in nodes)
        return crowded, sum(acl.get(node, 0) for node in nodes), sum(map(tally.cpu_share, nodes))

    room = {node: tally.room(node, guest) for node in view.homes(guest)}
    return min(candidates.for_new_guest(view, guest, room), key=rank)
