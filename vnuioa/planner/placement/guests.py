"""Runs a policy, and turns its spots into targets, reasons and ordered actions."""

from collections.abc import Callable, Collection

from msgspec.structs import replace

from vnuioa.model.affinity import affinities
from vnuioa.model.cpusets import format_list
from vnuioa.model.homes import Home, on_whole_nodes
from vnuioa.model.plan import Action, ActionKind, Constraints, CpuTarget, GuestPlan, Placement, Plan
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot
from vnuioa.model.squeezing import vcpu_masks, why_squeezed
from vnuioa.planner.placement import default_policy, paper_policy, reasons
from vnuioa.planner.placement.compliance import Compliance
from vnuioa.planner.placement.dedicating import choose_cores
from vnuioa.planner.placement.tally import Tally
from vnuioa.planner.placement.targets import actions_for, completed
from vnuioa.planner.placement.view import HostView
from vnuioa.planner.placement.wrong_pins import wrong_pins
from vnuioa.planner.projection import project

Policy = Callable[[HostView], dict[str, Placement]]
POLICIES: dict[str, Policy] = {"default": default_policy.place, "paper": paper_policy.place}


def _unsqueezed(view: HostView, guest: Guest, spot: Placement) -> Placement:
    """Whatever a policy proposes, the guest gets enough CPUs. The view has left out those that cannot."""
    target = completed(view, guest, spot).cpus
    if spot.untouched or not why_squeezed(guest.definition, target, view.floating(guest)):
        return spot
    return replace(spot, cpu_nodes=view.with_enough_cpus(guest, spot.cpu_nodes), cpus=CpuTarget())


def _is_squeezed(view: HostView, guest: Guest) -> bool:
    """As after CPUs went offline, or vCPUs were added."""
    masks = vcpu_masks(guest.threads)
    if not masks.default or guest.is_new or view.settings.defers_to_pins(guest.definition):
        return False
    floating = view.floating(guest)
    herded = guest.uuid in view.shortages and not masks.default >= floating
    return herded or why_squeezed(guest.definition, masks, floating) is not None


def _way_back(view: HostView, guest: Guest, back: Placement) -> Placement:
    """A guest rests for long after a revert, so it returns to its whole nodes rather than to an L3 domain."""
    if guest.uuid in view.own_cpus:
        return back
    home = Home(back.cpus, view.reach(guest))
    return replace(back, cpus=on_whole_nodes(view.topology, home, guest.definition.operator_pins))


def _ruled_first(view: HostView, policy: Policy) -> dict[str, Placement]:
    """The paper's policy knows neither rules nor pins, so the default one places the guests that have any."""
    ruled = [guest for guest in view.managed if guest.uuid in view.wishes or guest.uuid in view.pin_fences]
    if not ruled or policy is not paper_policy.place:
        return policy(view)
    others = {guest.uuid: "it stays put" for guest in view.managed if guest not in ruled}
    spots = default_policy.place(view.after(view.snapshot, others))
    placed = project(view.snapshot, {guest.uuid: completed(view, guest, spots[guest.uuid]) for guest in ruled})
    return spots | policy(view.after(placed, dict.fromkeys(spots, "it is placed")))


def _decide(view: HostView, policy: Policy) -> tuple[HostView, dict[str, Placement]]:
    """With the view that the spots were found in, which lacks the cores that rules dedicate."""
    spots = _ruled_first(view, policy)
    if view.wishes and any(view.wants(guest, "dedicated") for guest in view.managed if guest.uuid in spots):
        view = HostView(view.snapshot, view.settings, view.constraints, choose_cores(view, spots))
        spots = _ruled_first(view, policy)
    return view, {g.uuid: _unsqueezed(view, g, spots[g.uuid]) for g in view.managed if g.uuid in spots}


def place_guests(
    snapshot: Snapshot,
    settings: Settings,
    constraints: Constraints | None = None,
    policy: Policy | None = None,
    only: Collection[str] | None = None,
) -> Plan:
    """With `only`, the plan lists just the guests with those UUIDs."""
    view = HostView(snapshot, settings, constraints or Constraints())
    view, spots = _decide(view, policy or POLICIES[settings.policy])
    tally = Tally(view, spots)
    placements = {g.uuid: completed(view, g, spots.get(g.uuid) or view.present(g)) for g in view.guests}
    compliance = Compliance(view, placements)
    targets = []
    kinds: dict[str, list[ActionKind]] = {}
    wanted = [guest for guest in view.guests if only is None or guest.uuid in only]
    for guest in wanted:
        spot = spots.get(guest.uuid) or view.present(guest)
        placement, managed, rules = placements[guest.uuid], guest.uuid in spots, compliance.of(guest)
        reason = reasons.placed(view, tally, guest, spot, rules) if managed else reasons.left_alone(view, guest, rules)
        if pins := wrong_pins(view, guest, replace(placement, memory_mib=spot.memory_mib or placement.memory_mib)):
            reason += f" {pins.sentence}"
        kinds[guest.uuid] = actions_for(guest, spot, placement.cpus) if managed else []
        if revert := view.constraints.reverts.get(guest.uuid):
            placement, managed, reason = (
                _way_back(view, guest, revert.back),
                True,
                "Its last move did harm, so it goes back.",
            )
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
                hot_only=placement.hot_only,
                managed=managed,
                cpu_shortage=view.shortages.get(guest.uuid, ""),
                squeezed=_is_squeezed(view, guest),
                rules=tuple(rules.values()),
                wrong_pins=pins,
                cpu_load=guest.cpu_load,
                cpu_peak=guest.cpu_peak,
                reach=format_list(view.reach(guest)),
                dedicated=guest.uuid in view.own_cpus,
            )
        )

    def urgency(guest: Guest) -> tuple[bool, bool, bool, float]:
        """Pins are instant, so they come first. Then guests that make room, then those that take it."""
        moves = "migrate_memory" in kinds[guest.uuid]
        return guest.is_new, moves, view.is_intensive(guest), -(guest.events_per_s or 0)

    ordered = sorted((guest for guest in wanted if kinds[guest.uuid]), key=urgency)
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
    plan = place_guests(snapshot.with_guest(guest), settings, constraints, policy, only={guest.uuid})
    return next(target for target in plan.vms if target.uuid == guest.uuid)
