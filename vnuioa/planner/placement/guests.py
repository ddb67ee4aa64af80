"""Runs a policy, and turns its spots into targets, reasons and ordered actions."""

from collections.abc import Callable

from msgspec.structs import replace

from vnuioa.model.affinity import affinities
from vnuioa.model.plan import Action, ActionKind, GuestPlan, History, Plan
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot
from vnuioa.model.squeezing import vcpu_masks, why_squeezed
from vnuioa.planner.placement import default_policy, paper_policy, reasons
from vnuioa.planner.placement.tally import Tally
from vnuioa.planner.placement.targets import actions_for, placement_of
from vnuioa.planner.placement.view import Site, Spot, is_new

Policy = Callable[[Site], dict[str, Spot]]
POLICIES: dict[str, Policy] = {"default": default_policy.place, "paper": paper_policy.place}


def _unsqueezed(site: Site, guest: Guest, spot: Spot) -> Spot:
    """Whatever a policy proposes, the guest gets enough CPUs. The site has left out those that cannot."""
    target = placement_of(site, guest, spot).cpus
    if spot.untouched or not why_squeezed(guest.definition.vcpus, target, site.floating(guest)):
        return spot
    return replace(spot, cpu_nodes=site.with_enough_cpus(guest, spot.cpu_nodes), cpus=None)


def _is_squeezed(site: Site, guest: Guest) -> bool:
    """As after CPUs went offline, or vCPUs were added."""
    masks = vcpu_masks(guest.threads)
    if not masks.default or is_new(guest) or guest.definition.operator_pinned:
        return False
    floating = site.floating(guest)
    herded = guest.uuid in site.shortages and not masks.default >= floating
    return herded or why_squeezed(guest.definition.vcpus, masks, floating) is not None


def make_plan(
    snapshot: Snapshot, settings: Settings, history: History | None = None, policy: Policy | None = None
) -> Plan:
    site = Site(snapshot, settings, history or History())
    proposed = (policy or POLICIES[settings.policy])(site)
    spots = {g.uuid: _unsqueezed(site, g, proposed[g.uuid]) for g in site.managed if g.uuid in proposed}
    tally = Tally(site, spots)
    targets = []
    kinds: dict[str, list[ActionKind]] = {}
    for guest in site.guests:
        spot = spots.get(guest.uuid) or site.present(guest)
        placement = placement_of(site, guest, spot)
        managed = guest.uuid in spots
        kinds[guest.uuid] = actions_for(guest, spot, placement.cpus) if managed else []
        targets.append(
            GuestPlan(
                name=guest.name,
                uuid=guest.uuid,
                io_intensive=site.is_intensive(guest),
                now=affinities(guest, snapshot.devices),
                cpu_nodes=spot.cpu_nodes,
                memory_mib=placement.memory_mib,
                reason=reasons.placed(site, tally, guest, spot) if managed else reasons.left_alone(site, guest),
                cpus=placement.cpus,
                cell_nodes=placement.cell_nodes,
                managed=managed,
                cpu_shortage=site.shortages.get(guest.uuid, ""),
                squeezed=_is_squeezed(site, guest),
            )
        )

    def urgency(guest: Guest) -> tuple[bool, bool, bool, float]:
        """Pins are instant, so they come first. Then guests that make room, then those that take it."""
        moves = "migrate_memory" in kinds[guest.uuid]
        return is_new(guest), moves, site.is_intensive(guest), -(guest.events_per_s or 0)

    ordered = sorted((guest for guest in site.guests if kinds[guest.uuid]), key=urgency)
    actions = (Action(kind, guest.name, guest.uuid) for guest in ordered for kind in kinds[guest.uuid])
    return Plan(settings.policy, tuple(targets), tuple(actions))
