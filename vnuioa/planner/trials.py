"""Checks each move by what it did to the run-queue wait and the packet drops of the guest and its neighbours."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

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


class Health(NamedTuple):
    run: float  # CPUs
    wait: float
    events: float  # a second
    drops: float


class Verdict(NamedTuple):
    guest: Guest
    harmed: bool
    detail: str
    back: Placement


@dataclass
class Trial:
    guest: Guest
    back: Placement
    before: dict[Process | None, Health]
    quiet_ticks: int = 0


class Trials:
    def __init__(self) -> None:
        self._recent: dict[Process | None, deque[Health]] = {}
        self._open: dict[Process | None, Trial] = {}

    def begin(self, snapshot: Snapshot, guest: Guest, target: Placement) -> None:
        """Call before acting. The neighbours are the guests on the nodes that it leaves and on those that it joins."""
        if guest.process in self._open or not guest.threads:
            return
        topology = snapshot.topology
        cpus = topology.cpus_of(topology.nodes_of(guest.vcpu_cpus | target.cpus.default))
        group = (other.process for other in snapshot.guests if not cpus.isdisjoint(other.vcpu_cpus))
        before = {process: self._mean(process) for process in group if self._recent.get(process)}
        masks = CpuTarget(guest.threads[0].cpus, {thread.group: thread.cpus for thread in guest.threads})
        self._open[guest.process] = Trial(guest, Placement(masks, guest.resident_mib), before)

    def cancel(self, guest: Guest) -> None:
        self._open.pop(guest.process, None)

    def abandon(self) -> None:
        """After a gap in the readings, before and after cannot be compared."""
        self._recent, self._open = {}, {}

    def observe(self, snapshot: Snapshot, *, acting: bool) -> list[Verdict]:
        """Moves are judged only once all have ended, since a plan may crowd a node on the way."""
        recent, self._recent = self._recent, {}
        for guest in snapshot.guests:
            ticks = self._recent[guest.process] = recent.get(guest.process) or deque(maxlen=WINDOW_TICKS)
            if guest.cpu_load is not None:
                wait = guest.cpu_wait or 0
                ticks.append(Health(guest.cpu_load - wait, wait, guest.events_per_s or 0, guest.drops_per_s or 0))
        verdicts = []
        for process, trial in list(self._open.items()):
            trial.quiet_ticks = 0 if acting else trial.quiet_ticks + 1
            if process not in self._recent:
                del self._open[process]
            elif trial.quiet_ticks >= GRACE_TICKS + WINDOW_TICKS:
                verdicts.append(self._judge(self._open.pop(process)))
        return verdicts

    def _mean(self, process: Process | None) -> Health:
        ticks = list(self._recent[process])
        return Health(*(total / len(ticks) for total in _total(ticks)))

    def _judge(self, trial: Trial) -> Verdict:
        pairs = [(old, self._mean(process)) for process, old in trial.before.items() if self._recent.get(process)]
        before, after = _total([old for old, _ in pairs]), _total([new for _, new in pairs])
        # A guest that works more waits more, so the earlier wait is scaled to what each guest does now.
        expected_wait = sum(old.wait * max(new.run / max(old.run, 0.05), 1) for old, new in pairs)
        expected_drops = before.drops * max(after.events / max(before.events, 1), 1)
        comparable = after.run <= BUSIER * before.run + trial.guest.load
        waits = after.wait - expected_wait > max(WAIT_CPUS, WAIT_SHARE * trial.guest.load, expected_wait)
        drops = after.drops > max(DROPS_PER_S, DROP_SHARE * after.events, 3 * expected_drops)
        detail = (
            f"with its {max(len(pairs) - 1, 0)} neighbours, run-queue wait went from {before.wait:.2f} to "
            f"{after.wait:.2f} CPUs and drops from {before.drops:.0f} to {after.drops:.0f} a second"
        )
        return Verdict(trial.guest, comparable and (waits or drops), detail, trial.back)


def _total(healths: list[Health]) -> Health:
    return Health(*(sum(health[field] for health in healths) for field in range(len(Health._fields))))
