"""Which process goes on which CPUs. Nothing here has a clock or does I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from vnuioa.model.cpusets import NO_CPUS, CpuSet, union

ACTIVE_RATE = 20.0  # segments a second
IDLE_S, MAX_IDLE_S = 3.0, 24.0
HIGH_SHARE, MIDDLE_SHARE = 1 / 4, 1 / 32  # of the rate of the interface's busiest process
BUSY_QUEUE_SHARE = 1 / 4  # of the interrupts on the interface's busiest core
KEEP = 0.5  # what has passed a threshold must fall to this much of it to lose its place
ADMIT_LOAD, OVERLOAD = 0.8, 0.95
PIN_AFTER_S, MOVE_AFTER_S = 2.0, 4.0
BAR_S, MAX_BAR_S = 30.0, 480.0
_HALF_LIFE_S, _BOUNDARY_HALF_LIFE_S = 1.0, 30.0


class Level(IntEnum):
    """The affinity that the low, middle and high class each deserve."""

    OTHER = 0
    CACHE = 1
    CORE = 2


class Place(NamedTuple):
    level: Level
    cpus: CpuSet
    reason: str


class NetworkProcess(NamedTuple):
    pid: int
    rates: Mapping[str, float]  # segments a second on each interface
    used: float  # in cores
    demand: float  # in cores, with the time that its threads waited for one
    threads: int
    last_cpu: int
    held: Place | None


class Machine(NamedTuple):
    loads: Mapping[int, float]  # of the CPUs that may be used, from 0 to 1
    caches: Mapping[int, CpuSet]  # the CPUs that share each CPU's last cache
    interrupts: Mapping[str, Mapping[int, float]]  # for each interface, how many each CPU took


@dataclass
class _Recent:
    active: float
    rates: dict[str, float] = field(default_factory=dict)
    interface: str = ""
    misplaced: float | None = None
    ceiling: Level = Level.CORE
    barred_until: float = 0.0
    bar_s: float = BAR_S
    idle_s: float = IDLE_S

    @property
    def rate(self) -> float:
        return self.rates.get(self.interface, 0.0)

    def observe(self, now: float, rates: Mapping[str, float], weight: float) -> None:
        old = self.rates or rates
        self.rates = {name: weight * rates.get(name, 0) + (1 - weight) * old.get(name, 0) for name in {*old, *rates}}
        busiest = max(sorted(self.rates), key=self.rates.__getitem__, default="")
        if self.rate <= KEEP * self.rates.get(busiest, 0):
            self.interface = busiest
        if max(rates.values(), default=0) >= KEEP * ACTIVE_RATE:
            self.active = now
        if now >= self.barred_until:
            self.ceiling = Level.CORE

    def bar(self, now: float, ceiling: Level) -> None:
        """A core looks free once the process has left it, which must not lure the process straight back."""
        self.ceiling, self.barred_until = ceiling, now + self.bar_s
        self.bar_s = min(2 * self.bar_s, MAX_BAR_S)


class Policy:
    def __init__(self) -> None:
        self._histories: dict[int, _Recent] = {}
        self._raised: dict[str, float] = {}  # the high class's share, where overload has raised it
        self._then: float | None = None

    def changes(self, now: float, processes: Sequence[NetworkProcess], machine: Machine) -> dict[int, Place]:
        """The new place of each process that is to move now."""
        self._observe(now, processes)
        loads, changes = _background(processes, machine), {}
        tops: dict[str, float] = {}
        for recent in self._histories.values():
            tops[recent.interface] = max(tops.get(recent.interface, 0.0), recent.rate)
        for process in sorted(processes, key=self._precedence):
            recent = self._histories[process.pid]
            deserved = self._class_of(process, tops[recent.interface])
            if idle := now - recent.active >= recent.idle_s:
                place, urgent = Place(Level.OTHER, NO_CPUS, "it is idle"), True
            else:
                place = _best_place(process, recent, min(deserved, recent.ceiling), machine, loads)
                urgent = process.held is not None and not _can_hold(process, process.held.cpus, machine, OVERLOAD)
            for cpu in place.cpus:
                loads[cpu] += process.used / len(place.cpus)
            if _is_due(now, process, recent, place, urgent):
                changes[process.pid] = place
                if idle:  # if it is soon back, it works in bursts, and the next pause is waited out
                    recent.idle_s, recent.rates = min(2 * recent.idle_s, MAX_IDLE_S), {}
                    recent.active = float("-inf")
                elif process.held and place.level < process.held.level <= deserved:
                    recent.bar(now, place.level)
                    if process.held.level == Level.CORE and not urgent:
                        self._raised[recent.interface] = min(1.0, 2 * self._high_share(recent.interface))
        return changes

    def _observe(self, now: float, processes: Sequence[NetworkProcess]) -> None:
        elapsed, self._then = 0.0 if self._then is None else now - self._then, now
        self._histories = {process.pid: self._histories.get(process.pid) or _Recent(now) for process in processes}
        for process in processes:
            self._histories[process.pid].observe(now, process.rates, 1 - 0.5 ** (elapsed / _HALF_LIFE_S))
        decay = 0.5 ** (elapsed / _BOUNDARY_HALF_LIFE_S)
        self._raised = {name: share * decay for name, share in self._raised.items() if share * decay > HIGH_SHARE}

    def _high_share(self, interface: str) -> float:
        return self._raised.get(interface, HIGH_SHARE)

    def _precedence(self, process: NetworkProcess) -> tuple[float, int]:
        """Near equals do not take turns on a core."""
        level = process.held.level if process.held else Level.OTHER
        return -self._histories[process.pid].rate / KEEP ** (level / Level.CORE), process.pid

    def _class_of(self, process: NetworkProcess, top: float) -> Level:
        recent = self._histories[process.pid]
        for level, share in ((Level.CORE, self._high_share(recent.interface)), (Level.CACHE, MIDDLE_SHARE)):
            # A pinned process that falls silent is the idle rule's to release.
            floor = 0.0 if process.held else ACTIVE_RATE
            if recent.rate >= max(floor, share * top * (KEEP if process.held and process.held.level >= level else 1)):
                return level
        return Level.OTHER


def _background(processes: Sequence[NetworkProcess], machine: Machine) -> dict[int, float]:
    """Each CPU's load without the processes that are being placed."""
    loads = dict(machine.loads)
    for process in sorted(processes, key=lambda process: len(process.held.cpus) if process.held else len(loads)):
        left = process.used
        allowed = loads.keys() & process.held.cpus if process.held else loads.keys()
        for _, _, cpu in sorted((cpu != process.last_cpu, -loads[cpu], cpu) for cpu in allowed):
            share = min(left, loads[cpu])
            loads[cpu] -= share
            left -= share
    return loads


def _can_hold(process: NetworkProcess, cpus: CpuSet, machine: Machine, limit: float) -> bool:
    wide_enough = process.threads <= len(cpus) or process.demand <= limit * len(cpus)
    return wide_enough and cpus <= machine.loads.keys()


def _options(process: NetworkProcess, interface: str, machine: Machine) -> Iterator[tuple[Level, CpuSet]]:
    """Best first."""
    counts, held = machine.interrupts.get(interface, {}), process.held
    if not any(counts.values()):  # a NIC under heavy load is polled, and may raise none
        yield from [(held.level, held.cpus)] if held else []
        return
    mine = held.cpus if held and held.level == Level.CORE else NO_CPUS
    least = BUSY_QUEUE_SHARE * max(counts.values())
    busy = [cpu for cpu, count in counts.items() if count >= least * (KEEP if cpu in mine else 1)]
    busy.sort(key=lambda cpu: (cpu not in mine, cpu != process.last_cpu, -counts[cpu], cpu))
    yield from ((Level.CORE, frozenset({cpu})) for cpu in busy)
    near = union(machine.caches.get(cpu, NO_CPUS) for cpu in busy).intersection(machine.loads)
    if held and held.level == Level.CACHE and held.cpus <= near and max(busy, key=counts.__getitem__) not in held.cpus:
        yield Level.CACHE, held.cpus
    if neighbours := near.difference(busy):
        yield Level.CACHE, neighbours


def _best_place(
    process: NetworkProcess, recent: _Recent, deserved: Level, machine: Machine, loads: Mapping[int, float]
) -> Place:
    reason = f"it is no longer among the busiest on {recent.interface}"
    if deserved > Level.OTHER:
        reason = f"no CPU near the interrupts of {recent.interface} has room for it"
    for level, cpus in _options(process, recent.interface, machine):
        limit = OVERLOAD if process.held and process.held.cpus == cpus else ADMIT_LOAD
        if level > deserved or not _can_hold(process, cpus, machine, limit):
            continue
        if process.used < sum(max(0.0, limit - loads[cpu]) for cpu in cpus):
            where = "on the core of" if level == Level.CORE else "sharing a cache with"
            return Place(level, cpus, f"{where} the interrupts of {recent.interface}, {recent.rate:,.0f} segments/s")
    return Place(Level.OTHER, NO_CPUS, reason)


def _is_due(now: float, process: NetworkProcess, recent: _Recent, place: Place, urgent: bool) -> bool:
    if place.cpus == (process.held.cpus if process.held else NO_CPUS):
        recent.misplaced = None
        return False
    if recent.misplaced is None:
        recent.misplaced = now
    if urgent or now - recent.misplaced >= (MOVE_AFTER_S if process.held else PIN_AFTER_S):
        recent.misplaced = None
        return True
    return False
