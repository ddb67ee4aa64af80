"""The guests that rules want on one node, or on different ones."""

from collections.abc import Iterator

from vnuioa.model.plan import Placement
from vnuioa.model.rules import Asks
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement.candidates import MAJOR_SHARE
from vnuioa.planner.placement.view import HostView


def nodes_taken(spot: Placement) -> frozenset[int]:
    """A guest that floats counts as being where its memory is."""
    total = sum(spot.memory_mib.values())
    major = frozenset(node for node, mib in spot.memory_mib.items() if mib >= MAJOR_SHARE * total)
    return major if major and spot.untouched and len(spot.cpu_nodes) > 1 else major.union(spot.cpu_nodes)


def _groups(view: HostView, asks: Asks) -> list[frozenset[str]]:
    members = (wish.members for wishes in view.wishes.values() for wish in wishes if wish.asks == asks)
    return [frozenset(group) for group in dict.fromkeys(members) if len(group) > 1]


def kept_apart(view: HostView) -> Iterator[list[Guest]]:
    return ([guest for guest in view.guests if guest.uuid in group] for group in _groups(view, "apart"))


def kept_together(view: HostView) -> Iterator[list[Guest]]:
    """Two rules that share a guest make one group."""
    merged: list[frozenset[str]] = []
    for group in _groups(view, "together"):
        linked = [other for other in merged if not other.isdisjoint(group)]
        merged = [*(other for other in merged if other not in linked), group.union(*linked)]
    return ([guest for guest in view.guests if guest.uuid in group] for group in merged)
