"""The snapshot as it will be once some guests have reached their targets."""

from collections.abc import Iterable

from msgspec.structs import replace

from vnuioa.model.plan import GuestPlan
from vnuioa.model.snapshot import Snapshot


def project(snapshot: Snapshot, targets: Iterable[GuestPlan]) -> Snapshot:
    by_uuid = {target.uuid: target for target in targets}
    pools = {node: dict(load.pools) for node, load in snapshot.nodes.items()}
    guests = []
    for guest in snapshot.guests:
        if target := by_uuid.get(guest.uuid):
            for node in {*guest.resident_mib, *target.memory_mib}:
                if pool := pools.get(node, {}).get(guest.page_kib):
                    arriving = target.memory_mib.get(node, 0) - guest.resident_mib.get(node, 0)
                    pools[node][guest.page_kib] = replace(pool, free_mib=pool.free_mib - arriving)
            threads = tuple(replace(thread, cpus=target.cpus.of(thread.group)) for thread in guest.threads)
            guest = replace(guest, threads=threads, resident_mib=target.memory_mib)
        guests.append(guest)
    nodes = {node: replace(load, pools=pools[node]) for node, load in snapshot.nodes.items()}
    return replace(snapshot, nodes=nodes, guests=tuple(guests))
