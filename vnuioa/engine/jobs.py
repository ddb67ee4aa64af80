"""Follows each command's request through the engine's ticks: which guests it waits for, and when it is done.

A *job* is one request that the engine has accepted. Jobs do nothing to guests. They shape the tick's one plan, say
which of its steps are wanted, and pass the outcomes on to whoever asked.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from vnuioa.engine.executor import Step, steps_of
from vnuioa.engine.homes import CALM_S
from vnuioa.engine.requests import (
    DEFAULT_UNPLUG_S,
    Acted,
    EngineRequest,
    Finished,
    FollowPlan,
    PlaceGuest,
    Planned,
    ProgressLine,
    Reply,
    SetTargets,
)
from vnuioa.model.outcome import Outcome, Status
from vnuioa.model.plan import ActionKind, Plan
from vnuioa.model.reasons import Reason, ReasonCode, Reasons
from vnuioa.model.snapshot import Snapshot
from vnuioa.planner.request import ExplicitTarget, PlanRequest

_STEP_KINDS = ("pin", "migrate_memory", "rehome")
RETURN_WAIT_S = 3 * CALM_S  # for how long a command that is otherwise done waits for its spilled guests


class Requester(Protocol):
    """Whoever waits for a request's replies."""

    def send(self, reply: Reply) -> None: ...


@dataclass
class _Job:
    """One request, and how far it has come. Guests are named by UUID."""

    requester: Requester
    request: EngineRequest
    guests: set[str] | None  # those that it is about. None is every guest, until its first plan says which
    has_begun: bool = False  # its guests have been measured, and its first plan is made
    is_finished: bool = False
    owed: dict[str, set[ActionKind]] = field(default_factory=dict)  # the actions that each guest still waits for
    pinned: set[str] = field(default_factory=set)  # the guests that it has pinned
    left_alone: dict[str, Reasons] = field(default_factory=dict)
    awaits_return_since: float | None = None  # when it began to wait for a spilled guest

    def concerns(self, uuid: str) -> bool:
        return self.guests is None or uuid in self.guests

    def guests_to_plan(self) -> Collection[str] | None:
        """Returns the guests that a policy is still to place for it, or None for all."""
        if isinstance(self.request, SetTargets):
            return ()
        return self.owed.keys() if self.has_begun else self.guests


def _named_guests(request: EngineRequest) -> set[str] | None:
    if isinstance(request, PlaceGuest):
        return {request.guest}
    if isinstance(request, SetTargets):
        return set(request.targets)
    return None if request.guests is None else set(request.guests)


def _why_backed_off(uuid: str, target: ExplicitTarget, request: PlanRequest) -> Reason | None:
    """Returns why the back-off bars an explicit target, which the planner lets pass. It never bars a way back."""
    why = request.constraints.hands_off.get(uuid)
    return None if why is None or target.is_way_back or why.code is ReasonCode.BEING_MEASURED else why


class Jobs:
    """The requests of all the commands that are connected. Each command has at most one."""

    def __init__(self) -> None:
        self._jobs: dict[Requester, _Job] = {}

    def __bool__(self) -> bool:
        return bool(self._jobs)

    # Accepting and ending requests.

    def add(self, requester: Requester, request: EngineRequest) -> None:
        """Accepts a request, in place of that requester's last."""
        self._jobs[requester] = _Job(requester, request, _named_guests(request))

    def remove(self, requester: Requester) -> bool:
        """Forgets a requester's job. Returns whether it had one."""
        return self._jobs.pop(requester, None) is not None

    def fail_all(self, error: str) -> None:
        """Ends every unfinished request with this error, and forgets all."""
        for job in self._unfinished():
            job.requester.send(Finished(error=error))
        self._jobs.clear()

    def requests(self) -> list[tuple[Requester, EngineRequest]]:
        return [(requester, job.request) for requester, job in self._jobs.items()]

    @property
    def any_unfinished(self) -> bool:
        return bool(self._unfinished())

    @property
    def follows_plan(self) -> bool:
        """Says whether a command is carrying out the plan, whose releases and interrupts are then due too."""
        return any(job.has_begun and isinstance(job.request, FollowPlan) for job in self._unfinished())

    # What the requests mean for a guest.

    def request_for(self, uuid: str) -> EngineRequest | None:
        """Returns the request that names this guest. One that chose it comes before one that only follows the plan."""
        requests = [job.request for job in self._jobs.values() if job.guests and uuid in job.guests]
        chosen = (request for request in requests if not isinstance(request, FollowPlan))
        return next(chosen, requests[0] if requests else None)

    def is_own(self, uuid: str) -> bool:
        """Says whether the guest was made by the command that asks for its placement."""
        request = self.request_for(uuid)
        return isinstance(request, PlaceGuest) and request.is_own

    def unplug_s(self, uuid: str) -> float:
        request = self.request_for(uuid)
        return request.unplug_s if isinstance(request, PlaceGuest) else DEFAULT_UNPLUG_S

    def guests_to_watch(self) -> set[str]:
        """Returns the guests that were placed on request, and must be able to spill while their requester lives."""
        guests: set[str] = set()
        for job in self._jobs.values():
            guests |= job.request.targets.keys() if isinstance(job.request, SetTargets) else job.pinned
        return guests

    def wants(self, step: Step) -> bool:
        """Says whether some request is waiting for this step."""
        uuid = step.target.uuid
        return any(uuid in job.owed and (not step.rehome or "rehome" in job.owed[uuid]) for job in self._unfinished())

    # Shaping the plan.

    def with_own_guests_free(self, snapshot: Snapshot) -> Snapshot:
        """Returns the snapshot without the marks that keep everyone but these requests off their guests."""
        held = {uuid for job in self._jobs.values() if isinstance(job.request, SetTargets) for uuid in job.guests or ()}
        if not held:
            return snapshot
        busy = {
            uuid: why
            for uuid, why in snapshot.busy.items()
            if not (uuid in held and why.code is ReasonCode.IN_EXPERIMENT)
        }
        return replace(snapshot, busy=busy)

    def shape(self, request: PlanRequest, moving: str | None, *, plans_all: bool, acts_on_all: bool) -> PlanRequest:
        """Returns the tick's request to the planner, with what the commands ask added.

        The daemon `plans_all` guests for its views, even in a mode in which it changes none. A plan may move one guest
        into the room of another, so unless the engine `acts_on_all`, a command's plan covers only its own guests.
        """
        placing = [job for job in self._unfinished() if job.guests_to_plan() is None or job.guests_to_plan()]
        singled_out = {job.request.guest for job in placing if isinstance(job.request, PlaceGuest)} - {moving}
        scopes = [job.guests_to_plan() for job in placing]
        if singled_out:
            scope = frozenset(singled_out)
        elif acts_on_all or None in scopes or (plans_all and not placing):
            scope = None
        else:
            scope = frozenset(uuid for guests in scopes for uuid in guests or ())

        # The operator has asked for just this guest, so the cooldown after its last move does not stand in the way.
        keep_memory = {uuid: why for uuid, why in request.constraints.keep_memory.items() if uuid not in singled_out}
        guests = request.snapshot.guests
        return replace(
            request,
            constraints=replace(request.constraints, keep_memory=keep_memory),
            scope=scope,
            lists_all_guests=True,
            asked_for=frozenset(guest.uuid for guest in guests if any(job.concerns(guest.uuid) for job in placing)),
            targets=self._explicit_targets(request, moving),
            owned=frozenset(uuid for uuid in singled_out if self.is_own(uuid)),
            without_vf=frozenset(guest.uuid for guest in guests if guest.uuid in singled_out and guest.memory_pinned),
        )

    def _explicit_targets(self, request: PlanRequest, moving: str | None) -> dict[str, ExplicitTarget]:
        """Returns the targets that are held, each with only those actions that it still waits for."""
        targets = {}
        for job in self._jobs.values():
            if not isinstance(job.request, SetTargets):
                continue
            for uuid, target in job.request.targets.items():
                if uuid in request.constraints.reverts:  # it did harm there
                    continue
                if job.has_begun:
                    owed = () if uuid == moving else job.owed.get(uuid, ())
                    target = replace(target, owed=tuple(kind for kind in _STEP_KINDS if kind in owed))
                elif _why_backed_off(uuid, target, request):
                    target = replace(target, owed=())
                targets[uuid] = target
        return targets

    # Following the ticks.

    def on_plan(self, request: PlanRequest, plan: Plan, moving: str | None) -> None:
        """Begins the jobs whose guests are measured by now, and strikes off what the new plan no longer asks for."""
        if not self.any_unfinished:
            return
        planned: dict[str, set[ActionKind]] = {}
        for step in steps_of(plan):
            planned.setdefault(step.target.uuid, set()).update(step.actions)
        hands_off = request.constraints.hands_off
        unmeasured = {uuid for uuid, why in hands_off.items() if why.code is ReasonCode.BEING_MEASURED}
        for job in self._unfinished():
            if job.has_begun:
                for uuid in list(job.owed):
                    is_considered = request.scope is None or uuid in request.scope or uuid in request.targets
                    if uuid in planned and uuid != moving:
                        job.owed[uuid] = set(planned[uuid])
                    elif is_considered and uuid != moving and uuid not in unmeasured:
                        del job.owed[uuid]
            elif self._can_begin(job, request, unmeasured):
                self._begin(job, request, plan, planned, moving)

    @staticmethod
    def _can_begin(job: _Job, request: PlanRequest, unmeasured: set[str]) -> bool:
        """Says whether this plan has really considered the job's guests."""
        if isinstance(job.request, SetTargets):
            return True
        if job.guests is None:  # on a busy host some guest has always just started
            return request.scope is None and len(unmeasured) < max(len(request.snapshot.guests), 1)
        is_in_scope = request.scope is None or job.guests <= request.scope
        return is_in_scope and job.guests.isdisjoint(unmeasured)

    def _begin(
        self, job: _Job, request: PlanRequest, plan: Plan, planned: dict[str, set[ActionKind]], moving: str | None
    ) -> None:
        """Notes what the job's first plan asks for, and tells the requester."""
        job.has_begun = True
        job.owed = {uuid: set(kinds) for uuid, kinds in planned.items() if job.concerns(uuid)}
        if isinstance(job.request, FollowPlan):  # a VF is not unplugged in passing
            job.owed = {uuid: kinds for uuid, kinds in job.owed.items() if "rehome" not in kinds}
        if moving and job.concerns(moving):
            job.owed.setdefault(moving, {"migrate_memory"})
        if job.guests is None:
            job.guests = set(job.owed)
        if isinstance(job.request, SetTargets):
            for uuid, target in job.request.targets.items():
                if why := _why_backed_off(uuid, target, request):
                    job.left_alone[uuid] = (why,)
        else:
            job.left_alone = {uuid: plan.reasons_for(uuid) for uuid in job.guests - job.owed.keys()}
            job.requester.send(Planned(snapshot=request.snapshot, plan=plan))

    def on_outcome(self, outcome: Outcome) -> None:
        """Passes an outcome on to the requests that it concerns, and strikes its action off."""
        for job in self._jobs.values():
            is_listening = not job.is_finished or isinstance(job.request, SetTargets)
            # For `apply`, releases and interrupts are part of the plan too.
            is_whole_plan = isinstance(job.request, FollowPlan) and job.request.guests is None
            if not (is_listening and (is_whole_plan or job.concerns(outcome.uuid))):
                continue
            job.requester.send(Acted(outcome=outcome))
            if outcome.uuid in job.owed and outcome.kind in _STEP_KINDS:
                self._strike_off(job, outcome)

    @staticmethod
    def _strike_off(job: _Job, outcome: Outcome) -> None:
        """Each action is tried once, but for a move that goes in parts. After a failure the guest gets no more."""
        if outcome.status is Status.PARTIAL:
            return
        if outcome.ok and outcome.kind == "pin":
            job.pinned.add(outcome.uuid)
        owed = job.owed[outcome.uuid]
        owed.difference_update([outcome.kind])
        is_going_back = isinstance(job.request, SetTargets) and job.request.restores
        if not owed or not (outcome.ok or is_going_back):
            del job.owed[outcome.uuid]

    def on_progress(self, uuid: str, text: str) -> None:
        for job in self._unfinished():
            if uuid in job.owed:
                job.requester.send(ProgressLine(text=text))

    def give_up(self, blocked: Iterable[Outcome]) -> None:
        """Tells the requests that wait for these steps why they cannot be taken, so that none waits in vain."""
        for outcome in blocked:
            for job in self._unfinished():
                if job.owed.pop(outcome.uuid, None):
                    job.requester.send(Acted(outcome=outcome))

    def finish_those_that_are_done(self, unjudged: Collection[str], returning: Collection[str], now: float) -> None:
        """Ends the jobs that wait for nothing more.

        `unjudged` has the guests whose harm check or revert is still to come. `returning` has the spilled guests that
        only a request keeps watched, and that would stay wide for good if it ended now. A requester that holds targets
        waits for neither, since it measures meanwhile and hears of any harm later.
        """
        for job in self._unfinished():
            if not job.has_begun or job.owed:
                continue
            is_holding = isinstance(job.request, SetTargets)
            if is_holding or not (any(map(job.concerns, unjudged)) or self._await_return(job, returning, now)):
                job.is_finished = True
                job.requester.send(Finished(left_alone=job.left_alone))

    @staticmethod
    def _await_return(job: _Job, returning: Collection[str], now: float) -> bool:
        """Returns whether the job goes on waiting for a guest that it pinned to come home. It says when it begins."""
        if job.pinned.isdisjoint(returning):
            return False
        if job.awaits_return_since is None:
            job.awaits_return_since = now
            job.requester.send(
                ProgressLine(text=f"Waiting up to {RETURN_WAIT_S:g} s for spilled guests to return home")
            )
        return now - job.awaits_return_since < RETURN_WAIT_S

    def _unfinished(self) -> list[_Job]:
        return [job for job in self._jobs.values() if not job.is_finished]
