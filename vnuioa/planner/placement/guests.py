"""Runs a policy, and turns its spots into targets, reasons and ordered actions."""

from collections.abc import Callable

from msgspec.structs import replace

from vnuioa.model.affinity import affinities
from vnuioa.model.plan import Action, ActionKind, Constraints, CpuTarget, GuestPlan, Placement, Plan
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot
from vnuioa.model.squeezing import vcpu_masks, why_squeezed
from vnuioa.planner.placement import default_policy, paper_policy, reasons
from vnuioa.planner.placement.tally import Tally
from vnuioa.planner.placement.targets import actions_for, completed
from vnuioa.planner.placement.view import HostView

Policy = Callable[[HostView], dict[str, Placement]]
POLICIES: dict[str, Policy] = {"default": default_policy.place, "paper": paper_policy.place}


def _unsqueezed(view: HostView, guest: Guest, spot: Placement) -> Placement:
    """Whatever a policy proposes, the guest gets enough CPUs. The view has left out those that cannot."""
    target = completed(view, guest, spot).cpus
    if spot.untouched or not why_squeezed(guest.definition.vcpus, target, view.floating(guest)):
        return spot
    return replace(spot, cpu_nodes=view.with_enough_cpus(guest, spot.cpu_nodes), cpus=CpuTarget())


def _is_squeezed(view: HostView, guest: Guest) -> bool:
    """As after CPUs went offline, or vCPUs were added."""
    masks = vcpu_masks(guest.threads)
    if not masks.default or guest.is_new or guest.definition.operator_pinned:
        return False
    floating = view.floating(guest)
    herded = guest.uuid in view.shortages and not masks.default >= floating
    return herded or why_squeezed(guest.definition.vcpus, masks, floating) is not None


def place_guests(
    snapshot: Snapshot, settings: Settings, constraints: Constraints | None = None, policy: Policy | None = None
) -> Plan:
    view = HostView(snapshot, settings, constraints or Constraints())
    proposed = (policy or POLICIES[settings.policy])(view)
    spots = {g.uuid: _unsqueezed(view, g, proposed[g.uuid]) for g in view.managed if g.uuid in proposed}
    tally = Tally(view, spots)
    targets = []
    kinds: dict[str, list[ActionKind]] = {}
    for guest in view.guests:
        spot = spots.get(guest.uuid) or view.present(guest)
        placement = completed(view, guest, spot)
        managed = guest.uuid in spots
        reason = reasons.placed(view, tally, guest, spot) if managed else reasons.left_alone(view, guest)
        kinds[guest.uuid] = actions_for(guest, spot, placement.cpus) if managed else []
        if revert := view.constraints.reverts.get(guest.uuid):
            placement, managed, reason = revert.back, True, "Its last move did harm, so it goes back."
        targets.append(
            GuestPlan(
                name=guest.name,
                uuid=guest.uuid,
                io_intensive=view.is_intensive(guest),
                now=affinities(guest, snapshot.devices),
                cpu_nodes=placement.cpu_nodes,
                memory_mib=placement.memory_mib,
                reason=reason,
                cpus=placement.cpus,
                cell_nodes=placement.cell_nodes,
                managed=managed,
                cpu_shortage=view.shortages.get(guest.uuid, ""),
                squeezed=_is_squeezed(view, guest),
            )
        )

    def urgency(guest: Guest) -> tuple[bool, bool, bool, float]:
        """Pins are instant, so they come first. Then guests that make room, then those that take it."""
        moves = "migrate_memory" in kinds[guest.uuid]
        return guest.is_new, moves, view.is_intensive(guest), -(guest.events_per_s or 0)

    ordered = sorted((guest for guest in view.guests if kinds[guest.uuid]), key=urgency)
    going_back = ((guest, revert) for guest in view.guests if (revert := view.constraints.reverts.get(guest.uuid)))
    actions = [Action(kind, g.name, g.uuid, revert=True) for g, revert in going_back for kind in revert.kinds]
    actions += (Action(kind, guest.name, guest.uuid) for guest in ordered for kind in kinds[guest.uuid])
    return Plan(settings.policy, tuple(targets), tuple(actions))


def plan_guest(
    snapshot: Snapshot,
    settings: Settings,
    guest: Guest,
    constraints: Constraints | None = None,
    policy: Policy | None = None,
) -> GuestPlan:
    """For one guest, which the caller may describe otherwise than the snapshot does, with all others staying put."""
    constraints = constraints or Constraints()
    others = {other.uuid: "it stays put" for other in snapshot.guests if other.uuid != guest.uuid}
    constraints = replace(constraints, hands_off=others | constraints.hands_off)
    plan = place_guests(snapshot.with_guest(guest), settings, constraints, policy)
    return next(target for target in plan.vms if target.uuid == guest.uuid)
