"""The rules and orders that bear on each guest."""

from collections.abc import Iterator
from typing import NamedTuple

from vnuioa.model.rules import Asks, Rule
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Snapshot
from vnuioa.text import listed, node_names

BINDING: tuple[Asks, ...] = ("nodes", "together", "apart", "dedicated")  # these hold for an idle guest too
DRAIN, PLACE = "`vnuioa drain`", "`vnuioa place`"


class Wish(NamedTuple):
    rule: str
    asks: Asks
    words: str  # what it asks for
    nodes: frozenset[int] = frozenset()
    members: tuple[str, ...] = ()  # the UUIDs of all the guests that the rule names


def wishes_of(snapshot: Snapshot, settings: Settings) -> dict[str, list[Wish]]:
    """By UUID. Where two contradict each other the earlier counts: a drain, an order, and then the rules in turn."""
    wishes: dict[str, list[Wish]] = {}
    orders = snapshot.orders
    if orders.drained:
        others = frozenset(snapshot.topology.node_by_id.keys() - orders.drained)
        drain = Wish(DRAIN, "nodes", f"a place off {node_names(orders.drained)}", others)
        wishes = {guest.uuid: [drain] for guest in snapshot.guests}
    for uuid, node in orders.nodes.items():
        wishes.setdefault(uuid, []).append(Wish(PLACE, "nodes", f"node {node}", frozenset({node})))
    for number, rule in enumerate(settings.rule, 1):
        members = tuple(guest.uuid for guest in snapshot.guests if rule.names(guest.name))
        asked = list(_asked_by(rule, f"rule {number} ({', '.join(rule.guests)})", members))
        for uuid in members:
            wishes.setdefault(uuid, []).extend(asked)
    return wishes


def _asked_by(rule: Rule, name: str, members: tuple[str, ...]) -> Iterator[Wish]:
    if rule.nodes:
        yield Wish(name, "nodes", f"node {listed(sorted({*rule.nodes}), 'or')}", frozenset(rule.nodes))
    if rule.priority:
        yield Wish(name, rule.priority, f"{rule.priority} priority")
    if rule.together:
        yield Wish(name, "together", "one node for its guests", members=members)
    if rule.apart:
        yield Wish(name, "apart", "different nodes for its guests", members=members)
    if rule.dedicated:
        yield Wish(name, "dedicated", "dedicated cores")
