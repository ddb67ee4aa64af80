"""Keeps track of which guests are at home and which have spilled, and brings the spilled ones back, slowly.

A guest's *home* is the CPUs that the plan gives it. When it is short of CPU there it *spills* to a wider *level* of
masks: its nodes, and then its whole *reach*. Level 0 is its home. Another thread, the watcher, makes the spills.

The planner never sees a spill: `as_if_at_home` shows it every guest on its home CPUs. So a spill causes no new plan,
and memory does not follow it.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from vnuioa.engine.host import Host
from vnuioa.engine.shortage import (
    LEAST_EXCESS_CPUS,
    NOTICEABLE_WAIT,
    Confinement,
    CpuPressure,
    confinement_of,
    levels_to_climb,
)
from vnuioa.engine.spill_watcher import SpillWatcher
from vnuioa.log import log
from vnuioa.managers.faults import attempt, describe_error
from vnuioa.model.cpusets import CpuSet, format_list, parse_list
from vnuioa.model.durations import lasted
from vnuioa.model.homes import (
    Home,
    back_home,
    format_home,
    home_of,
    level_of,
    masks_of,
    on_whole_nodes,
    same_masks,
    spill_levels,
)
from vnuioa.model.outcome import Outcome, Status
from vnuioa.model.plan import CpuTarget, GuestPlan, Plan
from vnuioa.model.reading import SETTLED_STATES
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot, Spills
from vnuioa.model.topology import Topology
from vnuioa.text import counted

CALM_S = 15.0  # for how long a home must have had room before its guest returns
LONGEST_CALM_S = 960.0  # which that can double to
SHORT_STAY_S = 15.0  # a spill this soon after a return doubles the calm that the next return needs,
FORGIVEN_SHORT_STAYS = 1  # but for so many in a row, since the move itself or the host's own work can cause one
LONG_STAY_S = 300.0  # a spill this late halves the calm
RETURN_FILL = 0.9  # of its home's cores, with the guest on them
# A guest needs a larger home if it spills so often within that time, or once for that long.
FREQUENT_SPILLS = 6
FREQUENT_WITHIN_S = 900.0
LONG_SPILL_S = 120.0
LARGER_HOME_S = 4 * 3600.0  # for how long a guest that spilled often is not confined to L3 domains again
REPORT_S = 3600.0  # a guest's spills are logged at most this often


@dataclass
class _Stay:
    """One guest's home, and its comings and goings."""

    guest: Guest  # as last seen
    counted_until: float
    home: Home | None = None  # None while it is not watched
    levels: Sequence[CpuTarget] = ()
    level: int = 0  # the index of the one that it is on
    since: float = -math.inf  # when it last left home, or returned
    calm_s: float = CALM_S
    short_stays: int = 0  # in a row
    had_room: bool = False  # at its home, at the last tick of a spill
    room_changed_at: float = 0.0
    crowded_out_since: float | None = None  # since when only work that is no placed guest's has taken that room
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=FREQUENT_SPILLS))  # the times of its spills
    frequent_until: float = -math.inf
    count: int = 0
    home_s: float = 0.0
    spilled_s: float = 0.0
    reported_at: float = -math.inf
    reported_count: int = 0

    def count_time(self, now: float) -> None:
        """Adds the time up to now to its total at home, or to its total away."""
        seconds = max(now - self.counted_until, 0)
        self.counted_until = max(now, self.counted_until)
        if self.home and self.level:
            self.spilled_s += seconds
        elif self.home:
            self.home_s += seconds

    def note_spill(self, at: float, steps: int) -> None:
        """Records that the guest went up so many levels at that time.

        If that took it from home, the calm that its return needs grows after short stays and shrinks after a long one.
        """
        self.count_time(at)
        if self.level == 0:
            stayed_s = at - self.since
            self.short_stays = self.short_stays + 1 if stayed_s < SHORT_STAY_S else 0
            if self.short_stays > FORGIVEN_SHORT_STAYS:
                self.calm_s = min(2 * self.calm_s, LONGEST_CALM_S)
            elif stayed_s > LONG_STAY_S:
                self.calm_s = max(self.calm_s / 2, CALM_S)
            self.since = at
            self.had_room = False
            self.room_changed_at = at
            self.crowded_out_since = None
            self.count += 1
            self.recent.append(at)
            if len(self.recent) == FREQUENT_SPILLS and at - self.recent[0] < FREQUENT_WITHIN_S:
                self.frequent_until = at + LARGER_HOME_S
        self.level = min(self.level + steps, len(self.levels) - 1)

    def note_room(self, now: float, tick_began: float, *, has_room: bool, is_crowded_out: bool) -> None:
        """Records whether a spilled guest's home had room in this tick, or was full of work that is no guest's."""
        if not is_crowded_out:
            self.crowded_out_since = None
        elif not self.crowded_out_since:
            self.crowded_out_since = now
        if has_room != self.had_room:
            self.had_room = has_room
            self.room_changed_at = max(tick_began, self.since)
        if not has_room and now - self.since > LONG_SPILL_S:
            self.frequent_until = now + LARGER_HOME_S

    def summary(self, now: float) -> Spills:
        """Returns what the planner and the views need of this record."""
        return Spills(
            to_cpus=format_list(self.levels[self.level].every) if self.level else "",
            count=self.count,
            home_s=round(self.home_s, 1),
            spilled_s=round(self.spilled_s, 1),
            frequent=now < self.frequent_until,
            crowded_out_s=round(now - self.crowded_out_since, 1) if self.level and self.crowded_out_since else 0.0,
        )


class HomeControl:
    """The engine's side of home and spill. Guests are named by UUID."""

    def __init__(self, host: Host, settings: Settings) -> None:
        self._host = host
        self._spills = host.spills
        self.settings = settings
        self._watcher = SpillWatcher(host.spills)
        self._stays: dict[str, _Stay] = {}
        self._made_safe: set[str] = set()  # the placed guests that are not watched, and were widened for that
        self._topology = Topology(())
        self._idle: Sequence[float] = ()
        self._idle_at = -math.inf

    @property
    def has_news(self) -> bool:
        """Says whether a guest has spilled since the last tick."""
        return self._watcher.has_news

    @property
    def any_spilled(self) -> bool:
        return any(stay.level for stay in self._stays.values())

    def likely_to_return(self) -> set[str]:
        """Returns the spilled guests whose home has room, or has not been full for long."""
        self._take_news()
        now = self._host.now()
        spilled = {uuid: stay for uuid, stay in self._stays.items() if stay.level}
        return {uuid for uuid, stay in spilled.items() if stay.had_room or now - stay.room_changed_at < CALM_S}

    def is_home_of(self, uuid: str, masks: CpuTarget) -> bool:
        """Says whether these are the home masks that the guest was last given."""
        stay = self._stays.get(uuid)
        return bool(stay and stay.levels and same_masks(stay.levels[0], masks))

    def as_if_at_home(self, snapshot: Snapshot) -> Snapshot:
        """Returns the snapshot with each watched guest's record of spills, and the spilled ones at home."""
        self._topology = snapshot.topology
        self._take_news()
        guests = []
        for guest in snapshot.guests:
            stay = self._stays.get(guest.uuid)
            if stay and stay.home and stay.guest.process == guest.process:
                stay.count_time(snapshot.time)
                guest = replace(back_home(guest, stay.levels[: stay.level + 1]), spills=stay.summary(snapshot.time))
            guests.append(guest)
        return replace(snapshot, guests=tuple(guests))

    def adopt(
        self, snapshot: Snapshot, plan: Plan, *, watching: bool, also: Collection[str] = (), acting: bool = False
    ) -> list[Outcome]:
        """Watches the placed guests that are ours to touch, and gives the others masks that need no watching.

        Unless it is `watching` all of them, it watches only those whose UUIDs are in `also`. While `acting`, it also
        takes on the guests that needed no pin because they were on their home CPUs already.
        """
        running = {guest.uuid: guest.process for guest in snapshot.guests}
        for uuid in [uuid for uuid, stay in self._stays.items() if running.get(uuid) != stay.guest.process]:
            self._watcher.let_go(uuid)
            del self._stays[uuid]
        targets = {target.uuid: target for target in plan.vms}
        unwatched = set()
        for guest in snapshot.guests:
            target = targets.get(guest.uuid)
            is_placed = guest.uuid in snapshot.placed and guest.uuid not in snapshot.busy
            is_wanted = watching or guest.uuid in also
            is_ours = is_wanted and self.settings.is_ours(guest.definition) and not snapshot.pause_of(guest.uuid)
            is_free = acting and guest.state in SETTLED_STATES and not snapshot.why_off_limits(guest.uuid)
            has_home = is_placed or (is_free and self._is_home_already(guest, target))
            if not (has_home and is_ours and self._keep_watching(guest, target, is_placed=is_placed)):
                self._let_go(guest.uuid)
                if is_placed and guest.state in SETTLED_STATES:
                    unwatched.add(guest.uuid)
        self._keep_looking(watching=watching or bool(also))
        newly = unwatched - self._made_safe
        self._made_safe = unwatched
        return self._spills.widen_unwatched(newly) if newly else []

    def _is_home_already(self, guest: Guest, target: GuestPlan | None) -> bool:
        """Says whether something else, such as numad, has confined the guest just as the plan would."""
        if not (target and target.managed and guest.threads) or parse_list(target.reach) <= guest.vcpu_cpus:
            return False
        home = home_of(target)
        pins = guest.definition.operator_pins
        # Of a guest that the plan merely leaves as it is, any narrower mask is somebody's own choice.
        wanted = on_whole_nodes(self._topology, home, pins) if target.untouched else home.masks
        is_there = all(thread.cpus == wanted.of(thread.mask_key) for thread in guest.threads)
        return is_there and len(spill_levels(self._topology, home, pins)) > 1

    def pin(self, guest: Guest, target: GuestPlan) -> Outcome:
        """Puts the guest on its home CPUs, and watches it there from that moment."""
        self._let_go(guest.uuid)
        self._keep_looking(watching=True)  # or the host would widen it at once
        outcome = self._host.pin(guest, target)
        if outcome.ok:
            stay = self._stay_of(guest)
            stay.since = self._host.now()
            self._watch(stay, home_of(target), level=0)
            self._keep_looking(watching=True)
        return outcome

    def tend(self, snapshot: Snapshot, plan: Plan) -> list[Outcome]:
        """Brings back the guests whose home has room again, and reports spills. `snapshot` is as if at home."""
        idle_before = self._idle
        then = self._idle_at
        self._idle = self._spills.read_idle()
        self._idle_at = self._host.now()
        outcomes = self._spills.take_failures()
        for failure in outcomes:  # the next tick adopts it anew, from the masks that it really has
            self._let_go(failure.uuid)
        if idle_before and self._idle_at > then:
            pressure = CpuPressure(snapshot.topology, idle_before, self._idle, self._idle_at - then)
            self._spill_those_that_wait(snapshot, pressure, then)
            outcomes += self._bring_back(snapshot, plan, pressure, then)
        return [*outcomes, *self._reports(snapshot.time)]

    def stop(self) -> list[Outcome]:
        """Ends the watch, and widens every mask that was safe only under it."""
        watched = [uuid for uuid, stay in self._stays.items() if stay.home]
        for uuid in watched:
            self._let_go(uuid)
        self._keep_looking(watching=False)
        self._made_safe.update(watched)
        return self._spills.widen_unwatched(watched)

    def _stay_of(self, guest: Guest) -> _Stay:
        """Returns the guest's record, which is made if need be and updated to this reading of it."""
        stay = self._stays.setdefault(guest.uuid, _Stay(guest, self._host.now()))
        stay.guest = guest
        return stay

    def _take_news(self) -> None:
        """Enters the watcher's spills since the last call in the guests' records."""
        for spilled in self._watcher.take_news():
            if (stay := self._stays.get(spilled.uuid)) and stay.home:
                stay.note_spill(spilled.at, spilled.steps)

    def _let_go(self, uuid: str) -> None:
        """Stops watching a guest. Its masks are the caller's to change from then on."""
        if (stay := self._stays.get(uuid)) and stay.home:
            self._watcher.let_go(uuid)
            self._take_news()
            stay.count_time(self._host.now())
            stay.home = None
            stay.level = 0

    def _keep_looking(self, *, watching: bool) -> None:
        """Tells the host which guests could be short of CPU, or unless `watching`, to end the watch."""
        at_risk = {each.guest.process: each.masks for each in self._watcher.at_risk() if each.guest.process}
        self._spills.keep_looking(self._watcher.look, at_risk if watching else None)

    def _watch(self, stay: _Stay, home: Home, level: int) -> None:
        """Has the watcher watch a guest that has this home, and is on this level now."""
        stay.count_time(self._host.now())
        stay.home = home
        stay.level = level
        stay.levels = spill_levels(self._topology, home, stay.guest.definition.operator_pins)
        self._watcher.watch(self._topology, self._confinement(stay))

    def _confinement(self, stay: _Stay) -> Confinement:
        """Returns what the watcher needs to know of a guest: its remaining levels, and how readily it goes."""
        guest = stay.guest
        stays_for_its_io = guest.memory_pinned or guest.io_intensive(self.settings.io_threshold)
        return confinement_of(guest, stay.levels[stay.level :], yields=not stays_for_its_io)

    def _keep_watching(self, guest: Guest, target: GuestPlan | None, *, is_placed: bool) -> bool:
        """Begins or goes on to watch a placed guest. Returns False if it cannot be watched."""
        known = self._stays.get(guest.uuid)
        earlier = known.guest if known else guest
        stay = self._stay_of(guest)
        if stay.home is None or not is_placed:
            return self._begin_watching(stay, target, is_placed=is_placed)
        wanted = Home(stay.home.masks, parse_list(target.reach), target.dedicated) if target else stay.home
        if wanted != stay.home and not stay.level:  # a spilled guest keeps its levels until it is brought back
            self._let_go(guest.uuid)
            return self._begin_watching(stay, target)
        if (earlier.threads, earlier.definition) != (guest.threads, guest.definition):
            self._watcher.watch(self._topology, self._confinement(stay))
        return True

    def _begin_watching(self, stay: _Stay, target: GuestPlan | None, *, is_placed: bool = True) -> bool:
        """Takes on a guest that the hook, a command or an earlier daemon placed. If it is wide, it has spilled."""
        guest = stay.guest
        if target is None or not guest.threads:
            return False
        recorded = self._spills.homes().get(guest.uuid)
        masks = recorded.masks if recorded else masks_of(guest.threads)
        home = Home(masks, parse_list(target.reach), target.dedicated)
        levels = spill_levels(self._topology, home, guest.definition.operator_pins)
        level = level_of(guest, levels)
        if level is None:  # its reach or its CPUs have changed since, so it is watched where it is
            home = home._replace(masks=masks_of(guest.threads))
            level = 0
        try:
            self._spills.adopt(guest, home, is_placed=is_placed)
        except Exception as error:  # a guest that cannot be watched is widened instead
            log.debug("%s: not watched: %s", guest.name, describe_error("spill", guest.name, error))
            return False
        if level:
            stay.since = stay.room_changed_at = self._host.now()
        self._watch(stay, home, level)
        return True

    def _spill_those_that_wait(self, snapshot: Snapshot, pressure: CpuPressure, tick_began: float) -> None:
        """Spills the guests that waited over the last tick while other CPUs idled.

        This is for bursts so brief that the watcher never finds a home full, but that add up.
        """
        steps = {}
        for guest in snapshot.guests:
            stay = self._stays.get(guest.uuid)
            waiting = guest.cpu_wait or 0
            if stay and stay.home and waiting >= max(LEAST_EXCESS_CPUS, NOTICEABLE_WAIT * guest.load):
                confinement = self._confinement(stay)
                elsewhere = stay.levels[-1].every.difference(*confinement.masks)
                if confinement.masks and stay.since < tick_began and pressure.idle_cpus(elsewhere) > waiting:
                    steps[guest.uuid] = levels_to_climb(pressure, confinement)
        self._watcher.spill(steps)

    def _bring_back(
        self, snapshot: Snapshot, plan: Plan, pressure: CpuPressure, tick_began: float
    ) -> Iterator[Outcome]:
        """Pins each spilled guest to its home once that has had room for long enough. Yields the pins that fail."""
        now = snapshot.time
        watched = [stay for stay in self._stays.values() if stay.home]
        spilled = sorted((stay for stay in watched if stay.level), key=lambda stay: self._confinement(stay).yields)
        if not spilled:
            return
        at_home: dict[CpuSet, float] = {}
        if_all_were_home: dict[CpuSet, float] = {}
        for stay in watched:
            _add_demand(if_all_were_home, stay)
            if not stay.level:
                _add_demand(at_home, stay)
        for stay in spilled:
            is_vacant = self._is_vacant(stay, pressure)
            has_room = is_vacant and self._holds(stay, at_home, stay.guest.load, pressure)
            is_crowded_out = not is_vacant and self._holds(stay, if_all_were_home, 0, pressure)
            stay.note_room(now, tick_began, has_room=has_room, is_crowded_out=is_crowded_out)
            if has_room:
                _add_demand(at_home, stay)  # so that two do not count on the same room
            target = plan.target(stay.guest.uuid)
            if target and (failure := self._return_if_due(stay, target, now)):
                yield failure

    def _return_if_due(self, stay: _Stay, target: GuestPlan, now: float) -> Outcome | None:
        """Pins a spilled guest to its home if its time has come. Returns the outcome only if that fails."""
        if stay.home is None or stay.guest.state not in SETTLED_STATES:
            return None
        # A drain or a new dedicated core has taken CPUs from its reach, and it must leave those at once.
        trespasses = not stay.home.reach <= parse_list(target.reach) | stay.home.masks.every
        has_been_calm = stay.had_room and lasted(now - stay.room_changed_at, stay.calm_s)
        if not (trespasses or has_been_calm):
            return None
        go_home = partial(self.pin, stay.guest, replace(target, cpus=stay.home.masks))
        outcome = attempt("pin", stay.guest.name, stay.guest.uuid, go_home)
        if outcome.ok or outcome.was_cut_short:
            return None
        stay.calm_s = min(2 * stay.calm_s, LONGEST_CALM_S)
        return outcome

    def _cores_at_home(self, stay: _Stay, pressure: CpuPressure) -> Iterator[tuple[CpuSet, float, float]]:
        """Yields each of its home's masks, the share of its threads there, and how many threads it can take."""
        fill = max(RETURN_FILL, pressure.per_core(stay.levels[-1].every))
        for cpus, share in confinement_of(stay.guest, stay.levels, yields=False).masks.items():
            yield cpus, share, fill * self._topology.core_count(cpus)

    def _is_vacant(self, stay: _Stay, pressure: CpuPressure) -> bool:
        """Says whether its home's CPUs are less than full now, whoever runs there."""
        for cpus, _, room in self._cores_at_home(stay, pressure):
            # Idle times never show more than a thread for each CPU, so on a small home the whole allowance for noise
            # would let CPUs that never idle pass for vacant.
            noise = min(LEAST_EXCESS_CPUS, (1 - RETURN_FILL) / 2 * len(cpus))
            if pressure.threads_on(cpus) > room + noise:
                return False
        return True

    def _holds(self, stay: _Stay, demand_on: dict[CpuSet, float], added: float, pressure: CpuPressure) -> bool:
        """Says whether its home has the cores for the demand that is confined there, and `added` CPUs more."""
        for cpus, share, room in self._cores_at_home(stay, pressure):
            confined = sum(demand * len(cpus & mask) / len(mask) for mask, demand in demand_on.items())
            if confined + share * added > room:
                return False
        return True

    def _reports(self, now: float) -> Iterator[Outcome]:
        """Yields an outcome for each guest that has spilled, but no more than one an hour."""
        for stay in self._stays.values():
            unreported = stay.count - stay.reported_count
            if unreported and now - stay.reported_at >= REPORT_S and stay.home:
                spills = stay.summary(now)
                home = format_home(stay.home.masks)
                where = f"to CPUs {spills.to_cpus}" if spills.to_cpus else "for a while"
                if stay.reported_count:
                    detail = f"spilled {counted(unreported, 'more time')} from its home on CPUs {home}"
                    detail += f", where it has been {spills.home_share:.0%} of the time"
                else:
                    detail = f"spilled {where}, as its home on CPUs {home} was short of CPU"
                stay.reported_at = now
                stay.reported_count = stay.count
                yield Outcome("spill", stay.guest.name, stay.guest.uuid, status=Status.DONE, detail=detail)


def _add_demand(demand_on: dict[CpuSet, float], stay: _Stay) -> None:
    """Adds a guest's load, in CPUs, to the demand on each of its home's masks."""
    vcpus = [thread for thread in stay.guest.threads if thread.role == "vcpu"]
    for thread in vcpus:
        cpus = stay.levels[0].of(thread.mask_key)
        demand_on[cpus] = demand_on.get(cpus, 0) + stay.guest.load / len(vcpus)
