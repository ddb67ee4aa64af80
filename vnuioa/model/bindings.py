"""Where a guest's <numatune> puts its memory, and the room that must be kept for it there."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping

from msgspec.structs import replace

from vnuioa.model.definition import Binding, Definition
from vnuioa.model.snapshot import NodeLoad


def bound_mib(bindings: Iterable[Binding], nodes: Container[int]) -> dict[int, int]:
    """By node. A binding to several is divided evenly, and one to none of these nodes is left out."""
    memory: Counter[int] = Counter()
    for binding in bindings:
        there = sorted(node for node in binding.nodes if node in nodes)
        for index, node in enumerate(there):
            memory[node] += (binding.memory_mib + index) // len(there)
    return dict(+memory)


def with_bindings(
    nodes: Mapping[int, NodeLoad],
    running: Iterable[tuple[Definition, Mapping[int, int]]],
    stopped: Iterable[Definition],
) -> dict[int, NodeLoad]:
    """Keeps room for strictly bound guests, which fail or are killed where others would spill.

    `running` has each one's resident memory. A stopped guest that could not start anyway has nothing kept for it.
    """
    pools = {(node, page): pool for node, load in nodes.items() for page, pool in load.pools.items()}

    def due(guest: Definition) -> dict[tuple[int, int], int]:
        strict = (binding for binding in guest.bindings if binding.strict)
        bound = bound_mib(strict, [node for node in nodes if all((node, page) in pools for page in guest.page_shares)])
        return {(node, page): part for node, mib in bound.items() for page, part in guest.by_page(mib).items()}

    def keep(wanted: Mapping[tuple[int, int], int], share: float = 1) -> None:
        for key, mib in wanted.items():
            pools[key] = replace(pools[key], kept_mib=pools[key].kept_mib + round(share * mib))

    for guest, resident in running:
        if resident and guest.bindings and (wanted := due(guest)):
            touched = sum(resident.get(node, 0) for node in {node for node, _ in wanted})
            keep(wanted, max(1 - touched / sum(wanted.values()), 0))
    for wanted in map(due, sorted(stopped, key=lambda guest: guest.name)):
        if all(mib <= pools[key].room_mib for key, mib in wanted.items()):
            keep(wanted)
    return {node: replace(load, pools={page: pools[node, page] for page in load.pools}) for node, load in nodes.items()}
