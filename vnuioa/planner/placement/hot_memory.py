"""The places that open up once a guest's heat is known: its cold memory need not follow its vCPUs."""

from collections.abc import Iterator

from vnuioa.model.affinity import main_device, node_to_migrate_from
from vnuioa.model.definition import ORDINARY
from vnuioa.model.plan import Placement
from vnuioa.model.reading import SETTLED_STATES
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot
from vnuioa.planner.placement.view import QUIET_LOAD, HostView

QUICK_MOVE_S = 4.0  # a guest that moves whole in this time is done before a sample would be


def has_hugepages(guest: Guest) -> bool:
    """Says whether any of a guest's RAM is hugepages, whose heat cannot be trusted.

    DAMON clears a page's accessed bit without flushing the TLB. The hottest hugepages may never leave the TLB, so the
    processor does not set the bit again, and they look cold.
    """
    return any(page_kib != ORDINARY for page_kib in guest.definition.page_shares)


def worth_sampling(snapshot: Snapshot, settings: Settings) -> list[Guest]:
    """The guests whose heat could change what is done with them, the busiest first."""
    least_mib = QUICK_MOVE_S * settings.move_mib_per_s

    def matters(guest: Guest) -> bool:
        memory, busy = guest.own_memory, guest.io_intensive(settings.io_threshold)
        if sum(memory.values()) <= least_mib or len(guest.definition.cells) > 1 or has_hugepages(guest):
            return False
        if len(memory) > 1:  # once known, kept through a lull: it is what lets cold memory stay
            return busy or guest.heat is not None or guest.load >= QUIET_LOAD
        device = main_device(guest, snapshot.devices) if busy and not guest.memory_pinned else None
        return device is not None and device.node not in memory

    ours = (g for g in snapshot.guests if matters(g) and g.state in SETTLED_STATES and settings.is_ours(g.definition))
    return sorted((g for g in ours if not snapshot.pause_of(g.uuid)), key=lambda guest: -(guest.events_per_s or 0))


def by_heat(view: HostView, guest: Guest) -> Iterator[Placement]:
    """Its vCPUs on one node: with its memory as it lies, if eq. 9 allows that, or with its hot memory brought."""
    if guest.heat is None or guest.vna is None or has_hugepages(guest):
        return
    memory, usable = guest.own_memory, view.cpus_for(guest)
    hot = {node: min(guest.heat.hot_mib.get(node, 0), mib) for node, mib in memory.items()}
    for node in view.homes(guest):
        if len(usable.get(node, ())) < view.least_cpus(guest) or view.capacity_for(guest)[node] < guest.load:
            continue
        if node in memory and node_to_migrate_from(guest.vna, [node]) is None:
            yield Placement((node,), memory)
        after = {other: mib - hot[other] for other, mib in memory.items() if other != node and mib > hot[other]}
        after[node] = sum(memory.values()) - sum(after.values())
        # Much less would pass for QEMU's own memory once it is there.
        arrives = after[node] > max(memory.get(node, 0), 2 * guest.stray_mib)
        if arrives and len(after) > 1 and not view.why_memory_stays(guest):
            yield Placement((node,), dict(sorted(after.items())), hot_only=True)
