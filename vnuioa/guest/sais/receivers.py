"""The interfaces on which replies may arrive."""

from vnuioa.guest.interfaces import NET, has_device, interface_names, lowers
from vnuioa.host.kernel_files import numbered, read_int


def receivers(chosen: tuple[str, ...] | None) -> dict[int, str]:
    """By index, which tells a new interface from an old one of its name.

    By default the NICs themselves, since the packets of a bond, a bridge or a VLAN pass through those first.
    """
    names = interface_names(chosen)
    if chosen is None:
        names = [name for name in names if has_device(name) and not lowers(name)]
    return {index: name for name in names if (index := read_int(f"{NET}/{name}/ifindex"))}


def receive_queues(name: str) -> list[str]:
    return [f"{NET}/{name}/queues/rx-{queue}" for queue in numbered(f"{NET}/{name}/queues", "rx-")]
