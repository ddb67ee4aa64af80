"""Runs a policy, and turns its spots into targets, reasons and ordered actions."""

from collections.abc import Callable

from vnuioa.model.affinity import affinities
from vnuioa.model.cpusets import NO_CPUS
from vnuioa.model.plan import Action, ActionKind, CpuTarget, GuestPlan, History, Plan
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot
from vnuioa.planner import default_policy, paper_policy, reasons
from vnuioa.planner.site import Site, Spot, is_new, own_memory
from vnuioa.planner.tally import Tally

Policy = Callable[[Site], dict[str, Spot]]
POLICIES: dict[str, Policy] = {"default": default_policy.place, "paper": paper_policy.place}


def make_plan(
    snapshot: Snapshot, settings: Settings, history: History | None = None, policy: Policy | None = None
) -> Plan:
    site = Site(snapshot, settings, history or History())
    spots = (policy or POLICIES[settings.policy])(site)
    tally = Tally(site, spots)
    targets = []
    kinds: dict[str, list[ActionKind]] = {}
    for guest in site.guests:
        spot = spots.get(guest.uuid) or site.present(guest)
        cpus = _cpu_target(site, guest, spot)
        managed = guest.uuid in spots
        kinds[guest.uuid] = _needs(guest, spot, cpus) if managed else []
        targets.append(
            GuestPlan(
                name=guest.name,
                uuid=guest.uuid,
                io_intensive=site.is_intensive(guest),
                now=affinities(guest, snapshot.devices),
                cpu_nodes=spot.cpu_nodes,
                memory_mib=_memory_target(site, guest, spot),
                reason=reasons.placed(site, tally, guest, spot) if managed else reasons.left_alone(site, guest),
                cpus=cpus,
                managed=managed,
            )
        )

    def urgency(guest: Guest) -> tuple[bool, bool, bool, float]:
        """Pins are instant, so they come first. Then guests that make room, then those that take it."""
        moves = "migrate_memory" in kinds[guest.uuid]
        return is_new(guest), moves, site.is_intensive(guest), -(guest.events_per_s or 0)

    ordered = sorted((guest for guest in site.guests if kinds[guest.uuid]), key=urgency)
    actions = (Action(kind, guest.name, guest.uuid) for guest in ordered for kind in kinds[guest.uuid])
    return Plan(settings.policy, tuple(targets), tuple(actions))


def _cpu_target(site: Site, guest: Guest, spot: Spot) -> CpuTarget:
    if spot.untouched:
        return CpuTarget(guest.vcpu_cpus)
    usable = site.cpus_for(guest)
    return CpuTarget(NO_CPUS.union(*(usable[node] for node in spot.cpu_nodes)))


def _memory_target(site: Site, guest: Guest, spot: Spot) -> dict[int, int]:
    if is_new(guest) and not spot.memory:
        # Left to its operator's pins, a new guest will allocate where it runs.
        shares = site.cpu_shares(guest, spot.cpu_nodes).items()
        return {node: round(share * guest.definition.memory_mib) for node, share in shares}
    return spot.memory if spot.memory != own_memory(guest) else guest.resident_mib


def _needs(guest: Guest, spot: Spot, cpus: CpuTarget) -> list[ActionKind]:
    if is_new(guest):
        return ["place"]
    kinds: list[ActionKind] = []
    if not spot.untouched and any(thread.cpus != cpus.of(thread.group) for thread in guest.threads):
        kinds.append("pin")
    if spot.memory != own_memory(guest):
        kinds.append("migrate_memory")
    return kinds
