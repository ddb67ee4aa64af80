"""The running guests, as the plan for a starting one sees them."""

from typing import NamedTuple

from vnuioa.model.plan import Plan
from vnuioa.model.snapshot import Guest

Yielding = dict[str, bool]  # the guests that the daemon is free to move, by UUID, and whether each is I/O-intensive


class Neighbours(NamedTuple):
    guests: list[Guest]
    host_cpu: dict[int, float]
    yielding: Yielding
    watches_homes: bool = False  # the daemon lets a placed guest spill, so its mask may be narrow


def yielding_in(plan: Plan) -> Yielding:
    free = (target for target in plan.vms if target.managed and not any(rule.binds for rule in target.rules))
    return {target.uuid: target.io_intensive for target in free}
