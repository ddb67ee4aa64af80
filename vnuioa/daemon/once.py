"""One look at the host, and one plan carried out, for the commands that run without the daemon."""

from collections.abc import Iterator

from vnuioa.analyzer.snapshot import analyze
from vnuioa.daemon import harm_check
from vnuioa.daemon.executor import Executor, Step, squeezed_uuids, steps_of, why_no_moves
from vnuioa.daemon.ports import Host
from vnuioa.model.plan import Constraints, Outcome, Plan
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot
from vnuioa.planner.irqs import after_pins, with_irqs
from vnuioa.planner.placement.guests import make_plan
from vnuioa.planner.trials import HarmChecks

SAMPLE_S = 2.0  # some PFs refresh their per-VF counters only this often
POLL_S = 0.25


def sample(host: Host, settings: Settings) -> Snapshot:
    before = host.read()
    host.sleep(SAMPLE_S)
    return analyze(before, host.read(), settings)


def plan_once(host: Host, settings: Settings, snapshot: Snapshot) -> tuple[Constraints, Plan]:
    """With no past but the operator's pauses."""
    constraints = Constraints(hands_off=host.paused(snapshot))
    plan = make_plan(snapshot, settings, constraints)
    irqs, _ = host.tend_irqs(after_pins(snapshot, plan), constraints.hands_off, act=False)
    return constraints, with_irqs(plan, irqs)


def carry_out(host: Host, settings: Settings, snapshot: Snapshot, plan: Plan) -> Iterator[Outcome]:
    """`snapshot` is the sample that the plan was made from, which the harm check compares with."""
    yield from host.tidy(snapshot, squeezed_uuids(plan, host.paused(snapshot)))
    trials = HarmChecks()
    trials.observe(snapshot, acting=False)
    yield from _take_steps(host, settings, steps_of(plan), trials)
    reading, back = host.read(), []
    trials.vouch(reading.time)
    while trials.open:
        host.sleep(settings.interval_s)
        before, reading = reading, host.read()
        now = analyze(before, reading, settings)
        for verdict in trials.observe(now, acting=False):
            outcome, steps = harm_check.conclude(verdict, now, settings, host.paused(now), acts=True)
            back += steps
            yield outcome
    yield from _take_steps(host, settings, back, trials)
    # Looked at again, so that each VF's interrupts go where its guest's vCPUs really ended.
    snapshot = _look(host, settings)
    yield from host.tend_irqs(snapshot, host.paused(snapshot), act=True)[1]


def _look(host: Host, settings: Settings) -> Snapshot:
    reading = host.read()
    return analyze(reading, reading, settings)


def _take_steps(host: Host, settings: Settings, steps: list[Step], trials: HarmChecks) -> Iterator[Outcome]:
    def permit(guest: Guest, step: Step, _mib: int) -> bool:
        harm_check.before_step(trials, snapshot, guest, step)
        return True

    executor = Executor(host, settings, permit)
    executor.steps = list(steps)
    moves = {step.target.uuid: step for step in steps if step.move}
    try:
        while executor.steps or executor.moving:
            snapshot, waiting = _look(host, settings), len(executor.steps)
            if done := executor.check_move(snapshot, host.paused(snapshot)):
                guest, outcome = done
                harm_check.after_step(trials, guest, outcome)
                yield outcome
                if outcome.partial:
                    executor.steps.append(moves[guest.uuid]._replace(pin=False))
                continue
            for guest, outcome in executor.advance(snapshot):
                harm_check.after_step(trials, guest, outcome)
                yield outcome
            if executor.moving:
                host.sleep(POLL_S)
            elif len(executor.steps) == waiting:
                why = why_no_moves(snapshot) or "there is no room for it yet"
                yield from (Outcome("migrate_memory", t.name, t.uuid, False, why) for t, *_ in executor.steps)
                return
    finally:
        executor.stop("the command was interrupted")
