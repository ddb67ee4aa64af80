"""Checks each move by what it did to the run-queue wait and the packet drops of the guest and its neighbours."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from vnuioa.model.plan import CpuTarget, Placement
from vnuioa.model.reading import Process
from vnuioa.model.snapshot import Guest, Snapshot

WINDOW_TICKS = 10
GRACE_TICKS = 2  # a move disturbs a guest while it lasts, and a moment longer
WAIT_CPUS = 0.4  # the least extra waiting that is harm; more for a larger guest
WAIT_SHARE = 0.3
DROP_SHARE = 0.01
DROPS_PER_S = 10
BUSIER = 1.3  # if this much more work is being done, the guests changed, and the move cannot be judged
LONGEST_GAP_S = 900.0  # after so long unwatched, what came before says nothing


class Health(NamedTuple):
    run: float  # CPUs
    wait: float
    events: float  # a second
    drops: float


class HarmCheck(Struct):
    """It is stored, so that a restart does not let a harmful move stand."""

    process: Process | None
    load: float
    memory_nodes: tuple[int, ...]
    back: Placement
    before: list[tuple[Process | None, Health]]
    seen_at: float
    quiet_ticks: int = 0


class HarmResult(NamedTuple):
    guest: Guest  # as it is now
    harmed: bool
    detail: str
    back: Placement
    memory_moved: bool


def narrows(guest: Guest, target: CpuTarget) -> bool:
    """Whether a vCPU would lose a CPU, be it only within its node."""
    return any(not thread.cpus <= target.of(thread.group) for thread in guest.threads if thread.role == "vcpu")


class HarmChecks:
    def __init__(self, inherited: Iterable[HarmCheck] = ()) -> None:
        self._recent: dict[Process | None, deque[Health]] = {}
        self._open = {trial.process: trial for trial in inherited}
        self.interrupt()

    @property
    def open(self) -> list[HarmCheck]:
        return list(self._open.values())

    def begin(self, snapshot: Snapshot, guest: Guest, target: Placement) -> None:
        """Call before acting. The neighbours are the guests on the nodes that it leaves and on those that it joins."""
        if guest.process in self._open or not guest.threads:
            return
        topology = snapshot.topology
        cpus = topology.cpus_of(topology.nodes_of(guest.vcpu_cpus | target.cpus.default))
        group = (other.process for other in snapshot.guests if not cpus.isdisjoint(other.vcpu_cpus))
        before = [(process, self._mean(process)) for process in group if self._recent.get(process)]
        every = guest.vcpu_cpus or guest.threads[0].cpus
        masks = CpuTarget(every, {thread.group: thread.cpus for thread in guest.threads if thread.cpus != every})
        back = Placement(topology.nodes_of(every), guest.resident_mib, cpus=masks, cell_nodes=guest.cell_homes or ())
        self._open[guest.process] = HarmCheck(
            guest.process, guest.load, (*guest.own_memory,), back, before, snapshot.time
        )

    def cancel(self, guest: Guest) -> None:
        self._open.pop(guest.process, None)

    def interrupt(self) -> None:
        """After a gap in the readings, each open trial is watched for its whole time again."""
        self._recent = {}
        for trial in self._open.values():
            trial.quiet_ticks = 0

    def vouch(self, now: float) -> None:
        """The time since the last reading went on the moves themselves, and is no gap."""
        for trial in self._open.values():
            trial.seen_at = now

    def observe(self, snapshot: Snapshot, *, acting: bool) -> list[HarmResult]:
        """Moves are judged only once all have ended, since a plan may crowd a node on the way."""
        recent, self._recent = self._recent, {}
        for guest in snapshot.guests:
            ticks = self._recent[guest.process] = recent.get(guest.process) or deque(maxlen=WINDOW_TICKS)
            if guest.cpu_load is not None:
                wait = guest.cpu_wait or 0
                ticks.append(Health(guest.cpu_load - wait, wait, guest.events_per_s or 0, guest.drops_per_s or 0))
        verdicts = []
        guests = {guest.process: guest for guest in snapshot.guests} if self._open else {}
        for process, trial in list(self._open.items()):
            gap, trial.seen_at = snapshot.time - trial.seen_at, snapshot.time
            trial.quiet_ticks = 0 if acting else trial.quiet_ticks + 1
            if process not in guests or gap > LONGEST_GAP_S:
                del self._open[process]
            elif trial.quiet_ticks >= GRACE_TICKS + WINDOW_TICKS:
                verdicts.append(self._judge(self._open.pop(process), guests[process]))
        return verdicts

    def _mean(self, process: Process | None) -> Health:
        ticks = list(self._recent[process])
        return Health(*(round(total / len(ticks), 4) for total in _total(ticks)))

    def _judge(self, trial: HarmCheck, guest: Guest) -> HarmResult:
        pairs = [(old, self._mean(process)) for process, old in trial.before if self._recent.get(process)]
        before, after = _total([old for old, _ in pairs]), _total([new for _, new in pairs])
        # A guest that works more waits more, so the earlier wait is scaled to what each guest does now.
        expected_wait = sum(old.wait * max(new.run / max(old.run, 0.05), 1) for old, new in pairs)
        expected_drops = before.drops * max(after.events / max(before.events, 1), 1)
        comparable = after.run <= BUSIER * before.run + trial.load
        waits = after.wait - expected_wait > max(WAIT_CPUS, WAIT_SHARE * trial.load, expected_wait)
        drops = after.drops > max(DROPS_PER_S, DROP_SHARE * after.events, 3 * expected_drops)
        detail = (
            f"with its {max(len(pairs) - 1, 0)} neighbours, run-queue wait went from {before.wait:.2f} to "
            f"{after.wait:.2f} CPUs and drops from {before.drops:.0f} to {after.drops:.0f} a second"
        )
        shuffled = bool(trial.back.cell_nodes) and guest.cell_homes != trial.back.cell_nodes
        moved = not guest.memory_pinned and (shuffled or guest.own_memory.keys() != {*trial.memory_nodes})
        return HarmResult(guest, comparable and (waits or drops), detail, trial.back, moved)


def _total(healths: list[Health]) -> Health:
    return Health(*(sum(health[field] for health in healths) for field in range(len(Health._fields))))
