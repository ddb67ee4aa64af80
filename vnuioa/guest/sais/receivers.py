"""The interfaces on which replies may arrive."""

from vnuioa.guest.feature import log
from vnuioa.guest.interfaces import NET, interface_names, lowers
from vnuioa.host.kernel_files import numbered, read_int
from vnuioa.text import listed, plain


class Receivers:
    """By default all that have none below them, since the packets of a bond, a bridge or a VLAN pass those first."""

    def __init__(self, chosen: tuple[str, ...] | None) -> None:
        self._chosen = chosen
        self._left_out: dict[str, str] = {}

    def present(self) -> dict[int, str]:
        """By index, which tells a new interface from an old one of its name. Each one left out is logged once."""
        names = interface_names(self._chosen)
        if self._chosen is None:
            below = {name: sorted(lowers(name)) for name in names}
            left_out = {name: f"its packets arrive through {listed(lower)}" for name, lower in below.items() if lower}
        else:
            left_out = {name: "there is no such interface" for name in self._chosen if name not in names}
        for name, why in sorted(left_out.items() - self._left_out.items()):
            log.info("Not steering on %s: %s", plain(name), plain(why))
        self._left_out = left_out
        return {index: name for name in names if name not in left_out and (index := read_int(f"{NET}/{name}/ifindex"))}


def receive_queues(name: str) -> list[str]:
    return [f"{NET}/{name}/queues/rx-{queue}" for queue in numbered(f"{NET}/{name}/queues", "rx-")]
