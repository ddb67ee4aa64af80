"""The places that a guest may be given."""

from collections.abc import Iterator, Mapping

from vnuioa.model.plan import Placement
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement.view import HostView

MAJOR_SHARE = 0.05  # a node with less of a guest's memory than this need not have its vCPUs


def needed_mib(guest: Guest) -> int:
    return guest.definition.memory_mib if guest.is_new else sum(guest.own_memory.values())


def with_its_memory(view: HostView, guest: Guest) -> Placement:
    """The best that a running guest can do without moving a page."""
    now = view.present(guest)
    total = sum(now.memory_mib.values())
    major = view.cpu_nodes_near(guest, (node for node, mib in now.memory_mib.items() if mib >= MAJOR_SHARE * total))
    every = view.with_enough_cpus(guest, view.cpu_nodes_near(guest, now.memory_mib))
    stays = {*major} <= {*now.cpu_nodes} <= {*every}
    return Placement(view.with_enough_cpus(guest, now.cpu_nodes) if stays else every, now.memory_mib)


def spanning(view: HostView, guest: Guest, room: Mapping[int, int]) -> list[Placement]:
    """The spots on the fewest nodes that hold the guest's memory, load and vCPUs, given each node's room."""
    need = needed_mib(guest) + view.overhead_mib(guest)
    capacity = view.capacity_for(guest)
    homes = [node for node in room if room[node] > 0]
    load = min(guest.load, sum(capacity.get(node, 0) for node in homes))
    widths = {node: len(view.cpus_for(guest).get(node, ())) for node in homes}
    least_width = min(view.least_cpus(guest), sum(widths.values()))

    def fewest(order: list[int]) -> tuple[int, ...] | None:
        mib, cpus, width = 0, 0.0, 0
        for count, node in enumerate(order, 1):
            mib, cpus, width = mib + room[node], cpus + capacity.get(node, 0), width + widths[node]
            if mib >= need and cpus >= load - 1e-9 and width >= least_width:
                return tuple(sorted(order[:count]))
        return None

    found = {nodes for nodes in map(fewest, _orders(view, homes, room)) if nodes}
    least = min(map(len, found), default=0)
    return [spread(view, guest, {node: room[node] for node in nodes}) for nodes in sorted(found) if len(nodes) == least]


def _orders(view: HostView, homes: list[int], room: Mapping[int, int]) -> Iterator[list[int]]:
    """From each node outwards, and from each node on to the roomiest."""
    roomiest = sorted(homes, key=lambda node: -room[node])
    for first in homes:
        others = [node for node in roomiest if node != first]
        yield [first, *sorted(others, key=lambda node: view.topology.distance(first, node))]
        yield [first, *others]


def spread(view: HostView, guest: Guest, room: Mapping[int, int]) -> Placement:
    """Divides the guest's memory among these nodes in proportion to their room."""
    left, room_left = needed_mib(guest), sum(room.values())
    memory = {}
    for node, mib in room.items():
        memory[node] = left * mib // room_left
        left, room_left = left - memory[node], room_left - mib
    nodes = view.with_enough_cpus(guest, view.cpu_nodes_near(guest, room))
    return Placement(nodes, {node: mib for node, mib in memory.items() if mib})


def for_new_guest(view: HostView, guest: Guest, room: Mapping[int, int]) -> list[Placement]:
    """Never empty: a guest will start whether or not there is room, so the reserve is given up first."""
    with_reserve = {node: mib + view.reserve((node, guest.page_kib)) for node, mib in room.items()}
    return (
        spanning(view, guest, room)
        or spanning(view, guest, with_reserve)
        or [spread(view, guest, {node: max(mib, 1) for node, mib in with_reserve.items()})]
    )
