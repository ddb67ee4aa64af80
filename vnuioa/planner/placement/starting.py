"""Plans for one starting guest, with every other guest staying where it is."""

from msgspec.structs import replace

from vnuioa.model.plan import Constraints, GuestPlan, Plan
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Snapshot
from vnuioa.planner.placement.guests import Policy, plan_guest


def plan_start(
    snapshot: Snapshot,
    settings: Settings,
    *,
    daemons_plan: Plan | None = None,
    why_not: str | None = None,
    policy: Policy | None = None,
) -> GuestPlan:
    """The starting guest is the snapshot's first. `daemons_plan` is that of a daemon that is acting, if any."""
    new, *others = snapshot.guests
    # A VF guest gets one chance at its node, so the load that the daemon will move away for it does not count.
    irreversible = daemons_plan.vms if daemons_plan and new.definition.memory_pinned else ()
    yielding = {target.uuid for target in irreversible if target.managed and not target.io_intensive}
    others = [
        replace(
            other,
            links=(),
            vna=None,
            cpu_load=0 if other.uuid in yielding and not other.memory_pinned else other.cpu_load,
        )
        for other in others
    ]
    # An L3 domain is for the daemon to choose, which can also choose again when the load turns out higher.
    snapshot = replace(snapshot, topology=replace(snapshot.topology, l3_domains=()), guests=tuple(others))
    return plan_guest(snapshot, settings, new, Constraints({new.uuid: why_not} if why_not else {}), policy)
