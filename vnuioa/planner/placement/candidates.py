"""The places that a guest may be given."""

from collections.abc import Iterator, Mapping

from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement.view import Site, Spot, is_new, own_memory

MAJOR_SHARE = 0.05  # a node with less of a guest's memory than this need not have its vCPUs


def needed_mib(guest: Guest) -> int:
    return guest.definition.memory_mib if is_new(guest) else sum(own_memory(guest).values())


def with_its_memory(site: Site, guest: Guest) -> Spot:
    """The best that a running guest can do without moving a page."""
    now = site.present(guest)
    total = sum(now.memory.values())
    major = site.cpu_nodes_near(guest, (node for node, mib in now.memory.items() if mib >= MAJOR_SHARE * total))
    every = site.with_enough_cpus(guest, site.cpu_nodes_near(guest, now.memory))
    stays = {*major} <= {*now.cpu_nodes} <= {*every}
    return Spot(site.with_enough_cpus(guest, now.cpu_nodes) if stays else every, now.memory)


def spanning(site: Site, guest: Guest, room: Mapping[int, int]) -> list[Spot]:
    """The spots on the fewest nodes that hold the guest's memory, load and vCPUs, given each node's room."""
    need = needed_mib(guest) + site.overhead_mib(guest)
    capacity = site.capacity_for(guest)
    homes = [node for node in room if room[node] > 0]
    load = min(guest.load, sum(capacity.get(node, 0) for node in homes))
    widths = {node: len(site.cpus_for(guest).get(node, ())) for node in homes}
    least_width = min(site.least_cpus(guest), sum(widths.values()))

    def fewest(order: list[int]) -> tuple[int, ...] | None:
        mib, cpus, width = 0, 0.0, 0
        for count, node in enumerate(order, 1):
            mib, cpus, width = mib + room[node], cpus + capacity.get(node, 0), width + widths[node]
            if mib >= need and cpus >= load - 1e-9 and width >= least_width:
                return tuple(sorted(order[:count]))
        return None

    found = {nodes for nodes in map(fewest, _orders(site, homes, room)) if nodes}
    least = min(map(len, found), default=0)
    return [spread(site, guest, {node: room[node] for node in nodes}) for nodes in sorted(found) if len(nodes) == least]


def _orders(site: Site, homes: list[int], room: Mapping[int, int]) -> Iterator[list[int]]:
    """From each node outwards, and from each node on to the roomiest."""
    roomiest = sorted(homes, key=lambda node: -room[node])
    for first in homes:
        others = [node for node in roomiest if node != first]
        yield [first, *sorted(others, key=lambda node: site.topology.distance(first, node))]
        yield [first, *others]


def spread(site: Site, guest: Guest, room: Mapping[int, int]) -> Spot:
    """Divides the guest's memory among these nodes in proportion to their room."""
    left, room_left = needed_mib(guest), sum(room.values())
    memory = {}
    for node, mib in room.items():
        memory[node] = left * mib // room_left
        left, room_left = left - memory[node], room_left - mib
    nodes = site.with_enough_cpus(guest, site.cpu_nodes_near(guest, room))
    return Spot(nodes, {node: mib for node, mib in memory.items() if mib})


def for_new_guest(site: Site, guest: Guest, room: Mapping[int, int]) -> list[Spot]:
    """Never empty: a guest will start whether or not there is room, so the reserve is given up first."""
    with_reserve = {node: mib + site.reserve((node, guest.page_kib)) for node, mib in room.items()}
    return (
        spanning(site, guest, room)
        or spanning(site, guest, with_reserve)
        or [spread(site, guest, {node: max(mib, 1) for node, mib in with_reserve.items()})]
    )
