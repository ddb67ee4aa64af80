"""Plans and holds interrupts whenever they have been read afresh, and backs off where that goes badly."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from vnuioa.errors import Failure
from vnuioa.host.irq.irqbalance import find_irqbalance, read_bans
from vnuioa.host.irq.reader import IRQ_TICKS
from vnuioa.managers.irq.masks import ALL, IMMOVABLE, NO_ROOM, IrqManager, Round, irq_outcome
from vnuioa.model.irqs import Irq
from vnuioa.model.plan import IrqTarget, Outcome
from vnuioa.model.reading import Process
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Snapshot
from vnuioa.planner.irqs import IrqLimits, plan_irqs
from vnuioa.store.irq_journal import IrqJournal, IrqOwner
from vnuioa.store.pauses import HOST, PauseFile
from vnuioa.text import counted, duration

TUG_REPAIRS, TUG_WINDOW_READINGS = 4, 30
BACK_OFF_S = 900.0
FULL_CPU_S = 3600.0
CONTESTED = "another program keeps resetting the mask"

Identity = tuple[int, str, str, str]


def _identity(irq: Irq) -> Identity:
    return irq.number, irq.pci, irq.name, irq.owner


class IrqKeeper:
    def __init__(self, settings: Settings, root: str = "") -> None:
        self._settings, self._root = settings, root
        self._journal, self._pauses, self._manager = (
            IrqJournal(settings),
            PauseFile(settings),
            IrqManager(settings, root),
        )
        self._irqs: tuple[Irq, ...] | None = None
        self._facts: object = None
        self._irqbalance: Process | None = None
        self._unbanned: set[int] = set()
        self._repairs: dict[Identity, list[float]] = {}
        self._resting: dict[Identity, tuple[float, str]] = {}  # until when, and why
        self._full_until: dict[int, float] = {}
        self._failures: set[Outcome] = set()
        self._targets: tuple[IrqTarget, ...] = ()

    def reconfigure(self, settings: Settings) -> None:
        self._settings, self._facts, self._targets = settings, None, ()

    def tend(
        self, snapshot: Snapshot, paused: Mapping[str, str], *, act: bool
    ) -> tuple[tuple[IrqTarget, ...], list[Outcome]]:
        managing = self._settings.manage_irqs
        # Looked for at every tick, to renew the bans before a restarted irqbalance first moves anything.
        irqbalance = find_irqbalance(self._root) if managing else None
        facts = (irqbalance, act, dict(paused))
        if snapshot.irqs is self._irqs and facts == self._facts:
            return self._targets, []
        self._irqs, self._facts = snapshot.irqs, facts
        if irqbalance != self._irqbalance:
            self._irqbalance, self._unbanned = irqbalance, set()
        outcomes: list[Outcome] = []
        try:
            if managing:
                self._targets = plan_irqs(snapshot, self._settings, self._limits(snapshot, paused))
            if act and (managing or (record := self._journal.read()).irqs or record.bans):
                outcomes = self._learn(self._manager.hold(snapshot, self._targets), snapshot.time)
        except Failure as error:
            if managing:
                self._targets = plan_irqs(snapshot, self._settings, IrqLimits(standstill=str(error)))
            outcomes = [irq_outcome("pin_irqs", ALL, False, str(error))] if act else []
        # A failure that lasts is reported once.
        said, self._failures = self._failures, {outcome for outcome in outcomes if not outcome.ok}
        return self._targets, [outcome for outcome in outcomes if outcome not in said]

    def _limits(self, snapshot: Snapshot, paused: Mapping[str, str]) -> IrqLimits:
        record, now = self._journal.read(), snapshot.time
        undone = "they were undone; `vnuioa resume` hands them back" if record.undone else None
        if standstill := self._pauses.read().why(HOST, None) or undone:
            self._resting.clear()
            return IrqLimits(standstill)
        self._resting = {key: rest for key, rest in self._resting.items() if rest[0] > now}
        stuck = {}
        for irq in snapshot.irqs:
            if (entry := record.irqs.get(irq.number)) and entry.immovable and entry.describes(irq):
                stuck[irq.number] = IMMOVABLE
            elif rest := self._resting.get(_identity(irq)):
                stuck[irq.number] = rest[1]
        full = frozenset(cpu for cpu, until in self._full_until.items() if until > now)
        limits = IrqLimits(hands_off=dict(paused), stuck=stuck, full_cpus=full)
        if self._irqbalance is None:
            return limits
        bans = read_bans(self._root, self._irqbalance)
        theirs = dict.fromkeys(bans.irqs - record.bans_in(self._irqbalance).keys(), "the operator's ban in irqbalance")
        return replace(limits, foreign=dict.fromkeys(self._unbanned, NO_ROOM) | theirs, banned_cpus=bans.cpus)

    def _learn(self, done: Round, now: float) -> list[Outcome]:
        self._unbanned |= done.unbanned
        self._full_until |= dict.fromkeys(done.full_cpus, now + FULL_CPU_S)
        self._resting |= {_identity(irq): (now + BACK_OFF_S, why) for irq, why in done.failed.items()}
        since = now - TUG_WINDOW_READINGS * IRQ_TICKS * self._settings.interval_s
        self._repairs = {key: recent for key, at in self._repairs.items() if (recent := [t for t in at if t > since])}
        owners = {target.uuid or target.name: IrqOwner(target.name, target.uuid) for target in self._targets}
        contested: Counter[IrqOwner] = Counter()
        for irq in done.repaired:
            repairs = self._repairs.setdefault(_identity(irq), [])
            repairs.append(now)
            if len(repairs) >= TUG_REPAIRS:
                self._resting[_identity(irq)] = now + BACK_OFF_S, CONTESTED
                contested[owners[irq.owner]] += 1
        for owner, count in contested.items():
            detail = f"{counted(count, 'interrupt')} left alone for {duration(BACK_OFF_S)} ({CONTESTED})"
            done.outcomes.append(irq_outcome("pin_irqs", owner, False, detail))
        return done.outcomes
