"""Memory and CPUs promised to guests that are starting, and not yet in use."""

from collections.abc import Container, Iterable, Mapping

from msgspec.structs import replace

from vnuioa.model.affinity import shares
from vnuioa.model.reading import Promise
from vnuioa.model.snapshot import NodeLoad

RESIDENT_SHARE = 0.95
# A guest may never touch all its RAM. On an overcommitted host, waiting for that would make every node look full.
PROMISE_S = 1800.0


def outstanding_mib(promise: Promise, resident: Mapping[int, int]) -> dict[int, int]:
    promised, present = sum(promise.memory_mib.values()), sum(resident.values())
    if promise.age_s > PROMISE_S or present >= RESIDENT_SHARE * promised:
        return {}
    # If the guest has been moved since, its untouched memory will follow.
    moved = present and not any(resident.get(node) for node in promise.memory_mib)
    where = shares(resident if moved else promise.memory_mib)
    return {node: round(share * (promised - present)) for node, share in where.items()}


def promised_uuids(promises: Iterable[Promise]) -> set[str]:
    return {promise.uuid for promise in promises if promise.age_s <= PROMISE_S}


def with_promises(
    nodes: Mapping[int, NodeLoad],
    promises: Iterable[Promise],
    resident: Mapping[str, Mapping[int, int]],
    counted: Container[str],
) -> dict[int, NodeLoad]:
    """`counted` holds the UUIDs of the guests whose load the snapshot has already."""
    result = dict(nodes)
    for promise in promises:
        for node, mib in outstanding_mib(promise, resident.get(promise.uuid, {})).items():
            for page, share in (promise.page_shares or {promise.page_kib: 1}).items():
                if node in result and (pool := result[node].pools.get(page)):
                    pool = replace(pool, promised_mib=pool.promised_mib + round(share * mib))
                    result[node] = replace(result[node], pools=result[node].pools | {page: pool})
        if promise.uuid not in counted:
            for node, load in promise.cpu_load.items():
                if node in result:
                    result[node] = replace(result[node], promised_cpu=result[node].promised_cpu + load)
    return result
