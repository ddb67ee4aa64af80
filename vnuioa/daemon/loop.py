"""The daemon's tick: read the host, plan if anything has changed, act, and remember how it went."""

import logging
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from vnuioa.analyzer.snapshot import analyze
from vnuioa.daemon.executor import Done, Executor, steps_of, why_no_moves
from vnuioa.daemon.ports import Host
from vnuioa.model.plan import History, Outcome, Plan
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Snapshot
from vnuioa.planner.planning import Policy, make_plan
from vnuioa.planner.projection import project
from vnuioa.planner.rehoming import next_to_rehome
from vnuioa.planner.restraint import Restraint
from vnuioa.planner.site import own_memory
from vnuioa.planner.steadying import Steadier
from vnuioa.text import node_names

log = logging.getLogger("vnuioa")
REPLAN_S = 30.0  # free memory drifts without any event
RECENT_OUTCOMES = 50


class Daemon:
    def __init__(self, host: Host, settings: Settings, *, dry_run: bool = False, policy: Policy | None = None) -> None:
        self._host, self._settings, self._policy = host, settings, policy
        self._acts = settings.mode == "active" and not dry_run
        self._tidies = settings.mode in ("active", "start-only") and not dry_run
        self._executor = Executor(host, settings)
        self._steadier = Steadier(settings.io_threshold)
        self._restraint = Restraint()
        self._reading = host.read()
        self._planned_for: object = None
        self._planned_at = 0.0
        self._paused: dict[str, str] = {}
        self._said: set[object] = set()
        self.snapshot = analyze(self._reading, self._reading, settings)
        self.plan = Plan(settings.policy, (), ())
        self.recent: deque[Outcome] = deque(maxlen=RECENT_OUTCOMES)

    @property
    def idle(self) -> bool:
        return not (self._executor.moving or self._executor.steps)

    def run(self, keep_going: Callable[["Daemon"], bool]) -> None:
        """Ticks until `keep_going`, which is called after each tick, returns False."""
        due = self._host.now()
        try:
            while True:
                # After a slow tick the next still waits a little, since rates over no time are noise.
                due = max(due + self._settings.interval_s, self._host.now() + self._settings.interval_s / 2)
                self._host.sleep(due - self._host.now())
                self.tick()
                if not keep_going(self):
                    return
        finally:
            self._record(self._executor.stop("the daemon is stopping"))

    def tick(self) -> None:
        # Collected before the reading, so that the next plan sees where the pages ended.
        self._record(self._executor.check_move(self.snapshot, self._paused))
        before, self._reading = self._reading, self._host.read()
        self.snapshot = snapshot = analyze(before, self._reading, self._settings)
        paused = self._host.paused(snapshot)
        for guest in snapshot.guests if self._paused else ():
            if guest.uuid in self._paused and guest.uuid not in paused:
                self._restraint.forgive(guest)
        self._paused = paused
        for outcome in self._host.tidy(snapshot) if self._tidies else ():
            self._report(outcome)
        self._replan(snapshot)
        for done in self._executor.advance(snapshot):
            self._record(done)

    def _history(self, snapshot: Snapshot) -> History:
        history = self._restraint.history(snapshot, self._host.now())
        fresh = {g.uuid: "it is still being measured" for g in snapshot.guests if not self._steadier.knows(g)}
        hands_off = fresh | history.hands_off | self._paused
        if moving := self._executor.moving:
            hands_off[moving.guest.uuid] = f"its memory is moving to {node_names(moving.target.memory_mib)}"
        return replace(history, hands_off=hands_off)

    def _replan(self, snapshot: Snapshot) -> None:
        changed = self._steadier.observe(snapshot)
        history = self._history(snapshot)
        guests = [(g.definition, g.state, g.threads, g.fence, [*own_memory(g)]) for g in snapshot.guests]
        facts = (history, snapshot.topology, snapshot.devices, guests)
        now = self._host.now()
        if not changed and facts == self._planned_for and now - self._planned_at < REPLAN_S:
            return
        self._planned_for, self._planned_at = facts, now
        steadied = self._restraint.discount_shared(self._steadier.steadied(snapshot))
        if moving := self._executor.moving:
            steadied = project(steadied, [moving.target])
        self.plan = make_plan(steadied, self._settings, history, self._policy)
        self._executor.steps = steps_of(self.plan) if self._acts else []
        self._announce(snapshot)
        if self._acts and self.idle and not why_no_moves(snapshot):
            astray = next_to_rehome(steadied, self._settings, history)
            self._record(astray and self._executor.rehome(*astray))

    def _announce(self, snapshot: Snapshot) -> None:
        """Logs each note, and each action that the mode forbids, once."""
        lines: dict[object, str] = {note: note for note in snapshot.notes}
        for target, pin, move in () if self._acts else steps_of(self.plan):
            verb = "pin and move" if pin and move else "pin" if pin else "move"
            lines[target.uuid, target.cpu_nodes] = f"{target.name}: would {verb}. {target.reason}"
        for key, line in lines.items():
            if key not in self._said:
                log.info("%s", line)
        self._said = set(lines)

    def _record(self, done: Done | None) -> None:
        if done:
            guest, outcome = done
            self._restraint.note(guest, outcome, self._host.now())
            self._planned_for = None
            reasons = (target.reason for target in self.plan.vms if target.uuid == guest.uuid)
            self._report(outcome, next(reasons, "") if outcome.kind == "pin" and outcome.ok else "")

    def _report(self, outcome: Outcome, reason: str = "") -> None:
        self.recent.append(outcome)
        if outcome.ok:
            log.info("%s: %s", outcome.vm, f"{outcome.detail}. {reason}".strip())
        else:
            log.warning("%s: %s not completed: %s", outcome.vm, outcome.kind, outcome.detail)
