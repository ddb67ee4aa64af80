"""Runs a policy, and turns its spots into targets, reasons and ordered actions."""

from collections.abc import Callable

from vnuioa.model.affinity import affinities
from vnuioa.model.plan import Action, ActionKind, GuestPlan, History, Plan
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot
from vnuioa.planner import default_policy, paper_policy, reasons
from vnuioa.planner.site import Site, Spot, is_new
from vnuioa.planner.tally import Tally
from vnuioa.planner.targets import actions_for, placement_of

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
            )
        )

    def urgency(guest: Guest) -> tuple[bool, bool, bool, float]:
        """Pins are instant, so they come first. Then guests that make room, then those that take it."""
        moves = "migrate_memory" in kinds[guest.uuid]
        return is_new(guest), moves, site.is_intensive(guest), -(guest.events_per_s or 0)

    ordered = sorted((guest for guest in site.guests if kinds[guest.uuid]), key=urgency)
    actions = (Action(kind, guest.name, guest.uuid) for guest in ordered for kind in kinds[guest.uuid])
    return Plan(settings.policy, tuple(targets), tuple(actions))
