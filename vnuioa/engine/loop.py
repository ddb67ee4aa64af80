"""The engine's loop. Each *tick* reads the host, plans, acts, and checks what earlier actions did.

The daemon hosts an engine for as long as it runs, and in mode `active` that engine carries out its plans unasked. With
no daemon, a command hosts one, which does only what the command requests.

A guest's *home* is the CPUs that the plan gives it. It *spills* to more of them when it is short there.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from msgspec.structs import replace

from vnuioa.analyzer.snapshot import analyze
from vnuioa.engine.admission import Admission
from vnuioa.engine.disk_holds import DiskControl
from vnuioa.engine.exclusive import ExclusiveControl
from vnuioa.engine.homes import HomeControl
from vnuioa.engine.host import Host
from vnuioa.engine.irqs import IrqControl
from vnuioa.engine.jobs import Jobs, Requester
from vnuioa.engine.past import Past
from vnuioa.engine.planning import Planning
from vnuioa.engine.requests import EngineRequest, Finished, FollowPlan, PlaceGuest, SetTargets
from vnuioa.engine.resting import Rest
from vnuioa.engine.survey import as_if_at_home, still_within_reach
from vnuioa.log import log
from vnuioa.model.disks import Regulation
from vnuioa.model.outcome import Outcome
from vnuioa.model.plan import Constraints, Plan
from vnuioa.model.reading import SETTLED_STATES, Process
from vnuioa.model.reasons import Reason, ReasonCode
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot
from vnuioa.planner.placement.hot_memory import worth_sampling
from vnuioa.planner.projection import project
from vnuioa.planner.request import PlanRequest, Policy
from vnuioa.store.checkpoint import Checkpoint
from vnuioa.store.state import State

RECENT_OUTCOMES = 50


class Listener(Protocol):
    """Is told what the loop plans and does, at the moment that it does so."""

    def on_plan(self, snapshot: Snapshot, plan: Plan, *, acts: bool) -> None: ...

    def on_outcome(self, outcome: Outcome) -> None: ...


class Engine:
    """The loop, with all that it keeps from one tick to the next. Its host calls `beat` or `tick` once an interval."""

    def __init__(
        self,
        host: Host,
        settings: Settings,
        *,
        dry_run: bool = False,
        only_on_request: bool = False,
        policy: Policy | None = None,
        checkpoint: Checkpoint | None = None,
        store: Callable[[Checkpoint], None] = lambda _: None,
        listener: Listener | None = None,
    ) -> None:
        """A command's engine acts `only_on_request`. `store` is handed the checkpoint before each step."""
        now = host.now()
        self._host = host
        self._settings = settings
        self._dry_run = dry_run
        self._only_on_request = only_on_request
        self._policy = policy
        self._listener = listener

        self.past = Past(settings, checkpoint or Checkpoint(now), now)
        self._jobs = Jobs()
        self._planning = Planning()
        self._homes = HomeControl(host, settings)
        self._admission = Admission(
            host,
            settings,
            past=self.past,
            homes=self._homes,
            jobs=self._jobs,
            save=lambda: store(self.past.checkpoint()),
        )
        self._disks = DiskControl(host)
        self._irqs = IrqControl(host)
        self._exclusive = ExclusiveControl(host)
        self._rest = Rest(now)

        self._reading = host.read()
        self._began = host.now()
        self._remark = ""
        self._awaits_heat = False  # some guest's first sample of its hot memory is under way
        self._cpu_clocks: Mapping[Process, float] = {}  # each guest's CPU seconds, as last read during a rest
        self._cpu_clocks_at = 0.0
        self.has_ticked = False
        self.snapshot = analyze(self._reading, self._reading, settings)
        self.plan = Plan(settings.policy, (), ())
        self.recent: deque[Outcome] = deque(maxlen=RECENT_OUTCOMES)
        self.outcomes: list[Outcome] = []  # of the latest tick

    # What the engine's host may read.

    @property
    def idle(self) -> bool:
        """Says whether no step is under way or waiting."""
        return self._admission.idle

    @property
    def moving(self) -> str | None:
        """Returns the UUID of the guest whose memory is on its way."""
        return self._admission.moving.guest.uuid if self._admission.moving else None

    @property
    def has_requesters(self) -> bool:
        return bool(self._jobs)

    @property
    def smoothed(self) -> Snapshot:
        """Returns the snapshot that the plan was made from, which has usual loads in place of the last tick's."""
        return self._planning.smoothed or self.snapshot

    @property
    def regulation(self) -> Regulation:
        """Returns the disk holds that are in force."""
        return self._disks.in_force

    @property
    def ticks_by_cause(self) -> Mapping[str, int]:
        return self._rest.ticks

    def next_due(self, last: float) -> float:
        """Returns when the next beat is due. After a slow one it still waits, since rates over no time are noise."""
        return max(last + self._settings.interval_s, self._host.now() + self._settings.interval_s / 2)

    # What it may do.

    @property
    def _is_active(self) -> bool:
        """Says whether this is a daemon that carries out its plans unasked, at least once it has settled."""
        return self._settings.mode == "active" and not (self._dry_run or self._only_on_request)

    @property
    def _is_settling(self) -> bool:
        return self._host.now() < self._began + self._settings.settle_s

    @property
    def _watches_all_homes(self) -> bool:
        """Says whether this is a daemon that lets every placed guest spill."""
        return self._settings.places_guests and not (self._dry_run or self._only_on_request)

    def _may_place(self, guest: Guest) -> bool:
        """Says whether the mode or a request lets the engine change the guest, and the configuration agrees."""
        if self._jobs.is_own(guest.uuid):
            return True
        is_wanted = self._is_active or self._jobs.request_for(guest.uuid) is not None
        return is_wanted and self._settings.is_ours(guest.definition)

    def _may_revert(self, guest: Guest) -> bool:
        """Says whether a step that did harm can be taken back now. That may be a step of an earlier command's."""
        is_free = guest.state in SETTLED_STATES and not self.snapshot.why_off_limits(guest.uuid)
        may_act_on_all = self._settings.mode == "active" and not self._dry_run
        return is_free and (self._may_place(guest) or (may_act_on_all and self._settings.is_ours(guest.definition)))

    # Requests.

    def submit(self, requester: Requester, request: EngineRequest) -> None:
        """Accepts a request in place of that requester's last, or refuses it. The replies come in later ticks."""
        log.debug("Requested: %s", request)
        if refusal := self._why_refuse(request):
            requester.send(Finished(error=refusal))
            return
        if isinstance(request, SetTargets):
            self._drop_earlier_steps(request.targets)
        self._jobs.add(requester, request)
        self._planning.invalidate()

    def withdraw(self, requester: Requester) -> None:
        """Forgets a requester that has gone. A move that only it wanted is stopped."""
        moving = self._admission.moving
        was_chosen = bool(moving and isinstance(self._jobs.request_for(moving.guest.uuid), PlaceGuest | SetTargets))
        if not self._jobs.remove(requester):
            return
        self._planning.invalidate()
        self._rest.stay_awake(self._host.now(), "command")
        if moving and not self._jobs.request_for(moving.guest.uuid) and (was_chosen or not self._is_active):
            self._report_placing(self._admission.stop("the command that asked for it has ended"))

    def _why_refuse(self, request: EngineRequest) -> str | None:
        """Returns why the engine's settings forbid a request."""
        mode = self._settings.mode
        subject = "the mode is" if self._only_on_request else "the daemon runs in mode"
        if isinstance(request, FollowPlan) and mode != "active":
            return f"{subject} {mode}, which changes no running guest"
        if isinstance(request, FollowPlan) and request.policy not in (None, self._settings.policy):
            return f"the daemon follows policy {self._settings.policy}, and would move the guests back"
        if isinstance(request, SetTargets) and mode == "off" and not request.restores:
            return f"{subject} off, in which no guest is changed"
        return None

    def _drop_earlier_steps(self, uuids: Iterable[str]) -> None:
        """Ends these guests' moves, harm checks and reverts, since each is getting a new target."""
        for uuid in uuids:
            if uuid == self.moving:
                self._report_placing(self._admission.stop("it has a new target"))
            if guest := self.snapshot.guest(uuid):
                self.past.checks.abandon(guest)
                self.past.reverts.pop(guest.process, None)

    # The loop.

    def beat(self) -> bool:
        """Makes the next tick, unless nothing has happened that calls for one. Returns whether it made it."""
        now = self._host.now()
        activity = self._host.read_activity()
        is_under_way = self.moving or self.past.checks.open or self.past.reverts or self._awaits_heat
        if self._is_settling or not self.has_ticked:
            self._rest.stay_awake(now, "start")
        elif self._jobs.any_unfinished:
            self._rest.stay_awake(now, "command")
        elif is_under_way or activity:
            self._rest.stay_awake(now, activity or "action")
        cause = self._rest.why_tick(now, self._settings, any_spilled=self._homes.any_spilled)
        if cause is None and not self._homes.has_news:
            self._sample_peaks(now)
            return False
        self._rest.record_tick(now, cause or "spill")
        self.tick()
        return True

    def tick(self) -> None:
        """Reads the host, judges earlier steps, plans, and takes the steps that are wanted and allowed."""
        self.outcomes = []
        self.has_ticked = True
        self.past.observed_at = self._host.now()
        # Collected before the reading, so that the plan sees where the pages ended.
        self._report_placing(self._admission.collect_move(self.snapshot))
        acts_unasked = self._is_active and not self._is_settling
        seconds = self._observe()
        self._report(self._admission.check_for_harm(self.snapshot, seconds, self._may_revert))
        self._plan(acts_unasked)
        self._report(self._disks.carry_out(self.plan, self.snapshot, self._settings, act=acts_unasked))
        if not self._dry_run:
            self._act(acts_unasked)

    def stop(self, why: str) -> None:
        """Ends all that needs the engine to go on: the holds, the move under way, and masks that need watching."""
        self.outcomes = []
        self.has_ticked = False
        self._report(self._disks.release_all())
        self._report_placing(self._admission.stop(why))
        self._report(self._homes.stop())
        self._report(self._exclusive.release_all())
        self._jobs.fail_all(why)
        self.past.checks.restart_windows()

    def reconfigure(self, settings: Settings) -> None:
        """Takes new settings, between ticks or after `stop`. All that the engine remembers stays."""
        old_settings = self._settings
        self._settings = settings
        self.outcomes = []
        self.past.reconfigure(settings)
        self._admission.reconfigure(settings)
        self._homes.settings = settings
        for requester, request in self._jobs.requests():
            if refusal := self._why_refuse(request):
                self._jobs.remove(requester)
                requester.send(Finished(error=refusal))
        if not settings.places_guests:
            self._report(self._homes.stop())
        self._report(self._disks.release_all())  # the next tick takes again those that the new settings want
        if moving := self._admission.moving:
            may_be_unwanted_rehome = moving.guest.memory_pinned and settings.rehome != old_settings.rehome
            if may_be_unwanted_rehome or not self._may_place(moving.guest):
                self._report(self._admission.stop("the configuration has changed"))
        self._planning.invalidate()
        self._rest.stay_awake(self._host.now(), "command")
        self._reading = self._host.read()  # counters that were opened anew cannot be compared with the old
        if not self.has_ticked:
            self._began = self._host.now()
            self.snapshot = analyze(self._reading, self._reading, settings)

    def remark(self, note: str) -> None:
        """Has every snapshot carry this note from now on, in place of the last such. An empty one is none."""
        notes = [other for other in self.snapshot.notes if other != self._remark]
        if note:
            notes.append(note)
        self.snapshot = replace(self.snapshot, notes=tuple(notes))
        self._remark = note

    def _sample_peaks(self, now: float) -> None:
        """Notes each guest's demand during a rest, since one long mean would make a bursty one look steady."""
        needs_peaks = self.snapshot.topology.has_unlike_cpus or any(
            rule.wants_own_cores for rule in self._settings.rule
        )
        if not needs_peaks:
            return
        before = self._cpu_clocks
        seconds = now - self._cpu_clocks_at
        self._cpu_clocks = after = self._host.read_cpu_clocks()
        self._cpu_clocks_at = now
        demand = {process: (after[process] - before[process]) / seconds for process in after.keys() & before.keys()}
        self.past.smoother.observe_demand(demand.items(), seconds)

    def _observe(self) -> float:
        """Reads the host into a new snapshot, with every guest shown at home. Returns the seconds that it covers."""
        before = self._reading
        self._reading = self._host.read()
        snapshot = self._homes.as_if_at_home(analyze(before, self._reading, self._settings))
        if self._only_on_request:  # it watches only what it pins, and the other guests were left wide on purpose
            homes = still_within_reach(self._host.spills.homes_left_for_safety(snapshot), self.plan)
            watched = self._jobs.guests_to_watch()
            snapshot = as_if_at_home(snapshot, {uuid: home for uuid, home in homes.items() if uuid not in watched})
        snapshot = self._jobs.with_own_guests_free(snapshot)

        self.past.forgive_on_operators_word(self.snapshot, snapshot)
        self.snapshot = replace(snapshot, notes=(*snapshot.notes, *self._notes()))
        seconds = max(self._reading.time - before.time, 1e-3)
        self._planning.note_changes(*self.past.smoother.observe(snapshot, seconds))
        return seconds

    def _notes(self) -> list[str]:
        """Returns what the views should say about the engine itself."""
        settings = self._settings
        notes = [self._remark] if self._remark else []
        if self._is_active and self._is_settling:
            notes.append(f"Nothing is changed in the daemon's first {settings.settle_s:g} s (settle_s)")
        if self._admission.over_budget:
            notes.append(f"A move waits, as it would pass move_gib_per_hour ({settings.move_gib_per_hour:g})")
        return notes

    def _plan(self, acts_unasked: bool) -> None:
        """Makes this tick's plan, and queues its steps if it is a new one."""
        snapshot = self.snapshot
        request = PlanRequest(snapshot, self._settings, self._constraints(acts_unasked), policy=self._policy)
        if self._jobs or self._only_on_request:
            plans_all = not self._only_on_request
            request = self._jobs.shape(request, self.moving, plans_all=plans_all, acts_on_all=acts_unasked)
        self.plan, is_new = self._planning.plan(request, self._smooth)
        if is_new:
            self._jobs.on_plan(request, self.plan, self.moving)
            self._report_placing(self._admission.queue_steps(self.plan, snapshot, takes_all=acts_unasked))
        if self._listener:
            self._listener.on_plan(snapshot, self.plan, acts=self._is_active)

    def _smooth(self) -> Snapshot:
        """Returns the snapshot to plan from: with usual loads, and with the move under way as good as done."""
        smoothed = self.past.backoff.discount_shared(self.past.smoother.smoothed(self.snapshot))
        moving = self._admission.moving
        return project(smoothed, {moving.guest.uuid: moving.target}) if moving else smoothed

    def _constraints(self, acts_unasked: bool) -> Constraints:
        """Returns what the past asks of this tick's plan, and has the host sample the heat that the plan needs."""
        snapshot = self.snapshot
        self._irqs.expire(snapshot)
        if self._settings.manage_irqs:
            self._irqs.observe_loads(snapshot)
        self.past.backoff.forget_stopped(snapshot)
        self.past.drop_reverts_unless(snapshot, self._may_revert)
        constraints = self.past.constraints(snapshot, self._admission.moving)
        constraints = self._disks.constrain(constraints, self._settings, snapshot.time, act=acts_unasked)

        samples_heat = self._settings.damon and not self._dry_run
        awaited = self._host.sample_heat(worth_sampling(snapshot, self._settings) if samples_heat else ())
        self._awaits_heat = bool(awaited)
        unsampled = (guest.uuid for guest in snapshot.guests if guest.process in awaited)
        hands_off = dict.fromkeys(unsampled, Reason(ReasonCode.BEING_MEASURED)) | constraints.hands_off
        is_outside_window = not self._settings.is_in_move_window(self._host.minute_of_day())
        return replace(
            constraints, irqs=self._irqs.limits(snapshot), hands_off=hands_off, outside_move_window=is_outside_window
        )

    def _act(self, acts_unasked: bool) -> None:
        """Carries out the plan as far as it is wanted, and tells the requesters how far they have come."""
        snapshot = self.snapshot
        follows_plan = self._jobs.follows_plan
        self._report_placing(
            self._homes.adopt(
                snapshot,
                self.plan,
                watching=self._watches_all_homes,
                also=self._jobs.guests_to_watch(),
                acting=acts_unasked,
            )
        )
        if follows_plan or not self._only_on_request:
            self._report(self._host.recover(snapshot))
        if follows_plan or self._watches_all_homes:
            self._report(self._admission.release(self.plan, snapshot))
        has_acted = self._report_placing(self._admission.advance(snapshot))
        self._report(self._homes.tend(snapshot, self.plan))
        # Before the interrupts, so that it has let go of any whose present mask their manager is about to journal.
        if not self._only_on_request:
            self._report(self._exclusive.carry_out(self.plan, snapshot, act=acts_unasked))
        if follows_plan or acts_unasked:
            self._report(self._irqs.carry_out(self.plan, snapshot))

        # After an action, the next tick reads back where the guests ended, and their interrupts follow.
        if self._jobs.any_unfinished and not has_acted:
            if not self.moving:
                self._jobs.give_up(self._admission.blocked_steps(snapshot))
            # A daemon that watches every guest brings a spilled one home by itself, after the command has gone.
            returning = () if self._watches_all_homes else self._homes.likely_to_return()
            self._jobs.finish_those_that_are_done(self.past.unjudged(snapshot), returning, self._host.now())

    def _report_placing(self, outcomes: Iterable[Outcome]) -> bool:
        """Reports outcomes that change where guests are, and so call for a new plan. Returns whether there were any."""
        any_reported = False
        for outcome in outcomes:
            any_reported = True
            self._planning.invalidate()
            self._report([outcome])
        return any_reported

    def _report(self, outcomes: Iterable[Outcome]) -> None:
        """Hands each outcome to all who want it."""
        for outcome in outcomes:
            self.recent.append(outcome)
            self.outcomes.append(outcome)
            self._rest.stay_awake(self._host.now(), "action")
            self._jobs.on_outcome(outcome)
            if self._listener:
                self._listener.on_outcome(outcome)


def state_of(engine: Engine, settings: Settings, now: float) -> State:
    """Returns what the views need of the engine's last tick. `now` is in seconds since the epoch."""
    return State(
        pid=os.getpid(),
        written=now,
        interval_s=settings.interval_s,
        mode=settings.mode,
        snapshot=engine.snapshot,
        plan=engine.plan,
        recent=tuple(engine.recent),
        moving=engine.moving,
        regulation=engine.regulation,
    )
