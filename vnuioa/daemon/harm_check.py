"""Opens a trial before each step that could hurt, and turns a verdict into an outcome and the steps back."""

from collections.abc import Mapping

import msgspec

from vnuioa.daemon.executor import Step
from vnuioa.model.affinity import Affinities
from vnuioa.model.plan import GuestPlan, Outcome
from vnuioa.model.reading import SETTLED_STATES
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot
from vnuioa.planner.trials import HarmChecks, HarmResult, narrows

REVERTING = "Its last move did harm, so it goes back."


def before_step(trials: HarmChecks, snapshot: Snapshot, guest: Guest, step: Step) -> None:
    to_other_nodes = step.target.cpu_nodes != snapshot.topology.nodes_of(guest.vcpu_cpus)
    if not step.revert and (step.move or to_other_nodes or narrows(guest, step.target.cpus)):
        trials.begin(snapshot, guest, step.target)


def after_step(trials: HarmChecks, guest: Guest, outcome: Outcome) -> None:
    """A move that was cut short leaves its pin, which has yet to be judged."""
    if not outcome.ok and (outcome.kind == "pin" or not outcome.interrupted):
        trials.cancel(guest)


def conclude(
    verdict: HarmResult, snapshot: Snapshot, settings: Settings, paused: Mapping[str, str], *, acts: bool
) -> tuple[Outcome, list[Step]]:
    guest, harmed, detail, back, memory_moved = verdict
    ours = guest.state in SETTLED_STATES and not guest.definition.operator_pinned and guest.uuid not in paused
    if not (harmed and ours and acts and not settings.why_excluded(guest.definition)):
        summary = "the move did harm, but the guest is not ours to touch now" if harmed else "the move is kept"
        return Outcome("check", guest.name, guest.uuid, True, f"{summary}: {detail}"), []
    target = GuestPlan(
        *msgspec.structs.astuple(back),
        name=guest.name,
        uuid=guest.uuid,
        io_intensive=False,
        now=Affinities(),
        reason=REVERTING,
    )
    # The pin does not wait for the memory: it is the CPUs that hurt.
    steps = [Step(target, pin=True, move=False, revert=True)]
    if memory_moved:
        steps.append(Step(target, pin=False, move=True, revert=True))
    summary = "the move did harm, and is reverted"
    return Outcome("check", guest.name, guest.uuid, True, f"{summary}: {detail}", reverted=True), steps
