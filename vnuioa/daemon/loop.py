"""The daemon's tick: read the host, plan if anything has changed, act, and check what that did."""

import logging
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from vnuioa.analyzer.snapshot import analyze
from vnuioa.daemon import harm_check
from vnuioa.daemon.budget import MoveBudget
from vnuioa.daemon.executor import Done, Executor, Step, squeezed_uuids, steps_of, why_no_moves
from vnuioa.daemon.lessons import Checkpoint
from vnuioa.daemon.ports import Host
from vnuioa.model.disks import Regulation
from vnuioa.model.plan import Constraints, Outcome, Plan
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot
from vnuioa.planner.irqs import with_irqs
from vnuioa.planner.placement.guests import Policy, make_plan
from vnuioa.planner.placement.rehoming import next_to_rehome
from vnuioa.planner.projection import project
from vnuioa.planner.restraint import BackOff
from vnuioa.planner.steadying import Smoother
from vnuioa.planner.trials import HarmChecks, HarmResult
from vnuioa.text import node_names

log = logging.getLogger("vnuioa")
log.addHandler(logging.NullHandler())  # a simulation logs nothing
REPLAN_S = 60.0  # free memory drifts without any event
DRIFT_REPLAN_S = 15.0  # on a large host some mean is always creeping
MEANS_FRESH_S = 900.0  # by then a running daemon too would have forgotten them
RECENT_OUTCOMES = 50
REMIND_S = 3600.0


class Daemon:
    def __init__(
        self,
        host: Host,
        settings: Settings,
        *,
        dry_run: bool = False,
        policy: Policy | None = None,
        lessons: Checkpoint | None = None,
        store: Callable[["Daemon"], None] = lambda _: None,
    ) -> None:
        """`store` keeps the lessons. It is called before each step, so that a crash loses no trial."""
        self._host, self._settings, self._policy, self._dry_run = host, settings, policy, dry_run
        self._executor = Executor(host, settings, self._permit, lambda: store(self))
        lessons = lessons or Checkpoint(host.now(), (), (), ())
        fresh = host.now() - lessons.at < MEANS_FRESH_S
        self._steadier = Smoother(settings.io_threshold, lessons.means if fresh else ())
        self._restraint, self._trials = BackOff(lessons.records), HarmChecks(lessons.trials)
        self._budget = MoveBudget(settings.move_gib_per_hour, lessons.spent)
        self._reading = host.read()
        self._began, self._observed_at = host.now(), lessons.at
        self.has_ticked = False
        self._remark = ""
        self._planned_for: object = None
        self._planned_at = 0.0
        self._drifted = self._over_budget = False
        self._paused: dict[str, str] = {}
        self._said: set[object] = set()
        self._would_hold: dict[str, float] = {}  # when that was last logged
        self._reasons: dict[str, str] = {}  # for the step that each guest is taking, which a later plan forgets
        self.snapshot = self.steadied = analyze(self._reading, self._reading, settings)
        self.plan = Plan(settings.policy, (), ())
        self.regulation = Regulation()
        self.recent: deque[Outcome] = deque(maxlen=RECENT_OUTCOMES)
        self.outcomes: list[Outcome] = []  # of the latest tick
        running = {guest.process for guest in self.snapshot.guests}
        self._executor.steps = [step for process, step in lessons.reverts if fresh and process in running]

    @property
    def _acts(self) -> bool:
        return self._settings.mode == "active" and not self._dry_run

    @property
    def _tidies(self) -> bool:
        return self._settings.mode in ("active", "start-only") and not self._dry_run

    @property
    def _settled_at(self) -> float:
        return self._began + self._settings.settle_s

    @property
    def idle(self) -> bool:
        return not (self._executor.moving or self._executor.steps)

    @property
    def moving(self) -> str | None:
        return self._executor.moving.guest.uuid if self._executor.moving else None

    def run(self, keep_going: Callable[["Daemon"], bool]) -> None:
        """Ticks until `keep_going`, which is called after each tick, returns False."""
        due = self._host.now()
        try:
            while True:
                due = self.next_due(due)
                self._host.sleep(due - self._host.now())
                self.tick()
                if not keep_going(self):
                    return
        finally:
            self.stop("the daemon is stopping")

    def next_due(self, last: float) -> float:
        """After a slow tick the next still waits a little, since rates over no time are noise."""
        return max(last + self._settings.interval_s, self._host.now() + self._settings.interval_s / 2)

    def stop(self, why: str) -> None:
        self.outcomes, self.has_ticked = [], False
        self._release_holds()
        self._record(self._executor.stop(why))
        self._trials.interrupt()

    def lessons(self) -> Checkpoint:
        processes = {guest.uuid: guest.process for guest in self.snapshot.guests}
        reverts = [(processes.get(step.target.uuid), step) for step in self._executor.reverts]
        records, means = self._restraint.records(), self._steadier.means()
        return Checkpoint(self._observed_at, records, means, self._budget.spent, self._trials.open, reverts)

    def reconfigure(self, settings: Settings) -> None:
        """Between ticks, or after `stop`. Back-offs, the budget, open trials and a revert under way all stay."""
        old, self._settings, self.outcomes = self._settings, settings, []
        self._executor.reconfigure(settings)
        self._steadier.threshold = settings.io_threshold
        self._budget = MoveBudget(settings.move_gib_per_hour, self._budget.spent)
        self._release_holds()  # the next tick takes again those that the new settings want
        if moving := self._executor.moving:
            unwanted = moving.guest.memory_pinned and settings.rehome != old.rehome
            if unwanted or not self._acts or settings.why_excluded(moving.guest.definition):
                self._record(self._executor.stop("the configuration has changed"))
        ours = {guest.uuid for guest in self.snapshot.guests if not settings.why_excluded(guest.definition)}
        self._executor.steps = [step for step in self._executor.steps if step.revert and step.target.uuid in ours]
        self._planned_for = None
        self._reading = self._host.read()  # counters that were opened anew cannot be compared with the old
        if not self.has_ticked:
            self._began = self._host.now()
            self.snapshot = analyze(self._reading, self._reading, settings)

    def remark(self, note: str) -> None:
        """A note that every snapshot carries from now on, in place of the last. The caller has logged it."""
        others = (each for each in self.snapshot.notes if each != self._remark)
        self.snapshot, self._remark = replace(self.snapshot, notes=tuple(filter(None, (*others, note)))), note
        self._said.add(note)

    def _release_holds(self) -> None:
        for outcome in self._host.release_holds():
            self._report(outcome)
        self.regulation = replace(self.regulation, holds=())

    def tick(self) -> None:
        self.outcomes, self.has_ticked, self._observed_at = [], True, self._host.now()
        # Collected before the reading, so that the next plan sees where the pages ended.
        self._record(self._executor.check_move(self.snapshot, self._paused))
        before, self._reading = self._reading, self._host.read()
        earlier, snapshot = self.snapshot, analyze(before, self._reading, self._settings)
        self.snapshot = snapshot = replace(snapshot, notes=(*snapshot.notes, *self._waiting_for()))
        self._paused = self._host.paused(snapshot)
        # Only the operator's `resume` forgives. The end of a hold of ours does not.
        for guest in snapshot.guests:
            if earlier.pause_of(guest.uuid) and not snapshot.pause_of(guest.uuid):
                self._restraint.forgive(guest)
        self._regulate(snapshot)  # first, since what follows may wait for libvirt
        for verdict in self._trials.observe(snapshot, acting=self._executor.moving is not None):
            self._conclude(verdict)
        self._replan(snapshot)
        if self._tidies:
            for outcome in self._host.tidy(snapshot, squeezed_uuids(self.plan, self._paused)):
                self._report(outcome)
        self._over_budget = False
        for done in self._executor.advance(snapshot):
            self._record(done)
        self._tend_irqs(snapshot)

    @property
    def _acting(self) -> bool:
        return self._acts and self._host.now() >= self._settled_at

    def _regulate(self, snapshot: Snapshot) -> None:
        self.regulation, outcomes = self._host.regulate(snapshot, self._paused, act=self._acting)
        for outcome in outcomes:
            self._report(outcome)
        for hold in self.regulation.holds if not self._acts else ():
            if snapshot.time - self._would_hold.get(hold.key, -REMIND_S) >= REMIND_S:
                self._would_hold = {key: at for key, at in self._would_hold.items() if snapshot.time - at < REMIND_S}
                self._would_hold[hold.key] = snapshot.time
                log.info("%s: would %s it. %s", hold.name, hold.means, hold.reason)

    def _tend_irqs(self, snapshot: Snapshot) -> None:
        targets, outcomes = self._host.tend_irqs(snapshot, self._paused, act=self._acting)
        for outcome in outcomes:
            self._report(outcome)
        if targets is not self.plan.irqs:
            self.plan = with_irqs(self.plan, targets)
            self._announce(snapshot)

    def _waiting_for(self) -> list[str]:
        notes = [self._remark] if self._remark else []
        if self._acts and self._host.now() < self._settled_at:
            notes.append(f"Nothing is changed in the daemon's first {self._settings.settle_s:g} s (settle_s)")
        if self._over_budget:
            notes.append(f"A move waits, as it would pass move_gib_per_hour ({self._settings.move_gib_per_hour:g})")
        return notes

    def _constraints(self, snapshot: Snapshot) -> Constraints:
        constraints = self._restraint.constraints(snapshot, self._host.now())
        fresh = {g.uuid: "it is still being measured" for g in snapshot.guests if not self._steadier.knows(g)}
        hands_off = fresh | constraints.hands_off | self._paused
        if moving := self._executor.moving:
            hands_off.setdefault(moving.guest.uuid, f"its memory is moving to {node_names(moving.target.memory_mib)}")
        return replace(constraints, hands_off=hands_off)

    def _replan(self, snapshot: Snapshot) -> None:
        stepped, drifted = self._steadier.observe(snapshot)
        self._drifted |= drifted
        constraints, now, acting = self._constraints(snapshot), self._host.now(), self._acting
        guests = [(g.definition, g.state, g.threads, g.fence, [*g.own_memory]) for g in snapshot.guests]
        facts = (acting, constraints, snapshot.topology, snapshot.devices, snapshot.notes, guests)
        due = now - self._planned_at >= (DRIFT_REPLAN_S if self._drifted else REPLAN_S)
        if not (stepped or due or facts != self._planned_for):
            return
        self._planned_for, self._planned_at, self._drifted = facts, now, False
        self.steadied = steadied = self._restraint.discount_shared(self._steadier.steadied(snapshot))
        if moving := self._executor.moving:
            steadied = project(steadied, {moving.guest.uuid: moving.target})
        self.plan = with_irqs(make_plan(steadied, self._settings, constraints, self._policy), self.plan.irqs)
        reverts = [step for step in self._executor.steps if step.revert and step.target.uuid not in self._paused]
        self._executor.steps = (reverts if self._acts else []) + (steps_of(self.plan) if acting else [])
        self._reasons = {
            guest.uuid: self._reasons[guest.uuid] for guest in snapshot.guests if guest.uuid in self._reasons
        }
        self._announce(snapshot)
        if acting and self.idle and not why_no_moves(snapshot):
            astray = next_to_rehome(steadied, self._settings, constraints)
            if astray and self._budget.allows(astray[0].definition.memory_mib, now):
                self._reasons[astray[0].uuid] = astray[1].reason
                self._record(self._executor.rehome(*astray))

    def _permit(self, guest: Guest, step: Step, mib: int) -> bool:
        self._reasons[guest.uuid] = step.target.reason
        if step.move and not step.revert and not self._budget.allows(mib, self._host.now()):
            self._over_budget = True
            return False
        harm_check.before_step(self._trials, self.snapshot, guest, step)
        return True

    def _conclude(self, verdict: HarmResult) -> None:
        outcome, steps = harm_check.conclude(verdict, self.snapshot, self._settings, self._paused, acts=self._acts)
        self._report(outcome)
        if steps:
            self._restraint.reverted(verdict.guest, verdict.detail, self._host.now())
            self._executor.steps[:0] = steps

    def _announce(self, snapshot: Snapshot) -> None:
        """Logs each note, and each action that the mode forbids, once."""
        lines: dict[object, str] = {note: note for note in snapshot.notes}
        for target, pin, move, _ in () if self._acts else steps_of(self.plan):
            verb = "pin and move" if pin and move else "pin" if pin else "move"
            lines[target.uuid, target.cpu_nodes] = f"{target.name}: would {verb}. {target.reason}"
        for irqs in self.plan.irqs:
            if irqs.moves and not self._acts:
                lines["irqs", irqs.uuid or irqs.name, irqs.allowed] = (
                    f"{irqs.name}: would put its interrupts on CPUs {irqs.allowed}. {irqs.reason}"
                )
            elif irqs.warn:
                lines["irqs", irqs.name, irqs.allowed] = f"{irqs.name}'s interrupts: {irqs.reason}"
        for key, line in lines.items():
            if key not in self._said:
                log.info("%s", line)
        self._said = set(lines)

    def _record(self, done: Done | None) -> None:
        if done:
            guest, outcome = done
            self._restraint.note(guest, outcome, self._host.now())
            self._budget.spend(outcome.moved_mib, self._host.now())
            harm_check.after_step(self._trials, guest, outcome)
            self._planned_for = None
            self._report(replace(outcome, reason=self._reasons.get(guest.uuid, "")))

    def _report(self, outcome: Outcome) -> None:
        self.recent.append(outcome)
        self.outcomes.append(outcome)
        if outcome.ok:
            level = logging.WARNING if outcome.reverted else logging.INFO
            log.log(level, "%s: %s", outcome.vm, f"{outcome.detail}. {outcome.reason}".strip())
        else:
            log.warning("%s: %s not completed: %s", outcome.vm, outcome.kind, outcome.detail)
