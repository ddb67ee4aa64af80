"""The real host: /proc, /sys and libvirt behind the loop's interface."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from msgspec.structs import replace

from vnuioa.daemon.disk_keeper import DiskKeeper
from vnuioa.daemon.housekeeping import Housekeeper
from vnuioa.daemon.irq_keeper import IrqKeeper
from vnuioa.daemon.ports import REHOMING, Move
from vnuioa.daemon.rehome_job import RehomeJob
from vnuioa.errors import Failure
from vnuioa.host.sampler import Sampler
from vnuioa.install.paths import HOOK, WITHOUT_HOOK
from vnuioa.managers.cpu.masks import Withdrawn
from vnuioa.managers.cpu.starts import is_limited
from vnuioa.managers.cpu.threads import ThreadManager
from vnuioa.managers.memory.page_move import PageMove
from vnuioa.model.definition import Definition
from vnuioa.model.disks import Regulation
from vnuioa.model.plan import GuestPlan, IrqTarget, Outcome
from vnuioa.model.reading import SETTLED_STATES, Process, Reading
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot
from vnuioa.sources.protocol import Source
from vnuioa.store.calibrations import CalibrationFile
from vnuioa.store.ledger import Ledger, Start
from vnuioa.store.pauses import PauseFile
from vnuioa.store.unplugged import UnpluggedRecords

T = TypeVar("T")


class LiveHost:
    def __init__(self, settings: Settings, source: Source, config: str | None = None, root: str = "") -> None:
        self._settings, self._source, self._config = settings, source, config
        self._sampler = Sampler(
            root, source.files, perf=settings.perf, uplinks=settings.uplinks, block_stats=source.block_stats
        )
        self._threads = ThreadManager(settings, source.pins)
        self._pauses, self._ledger = PauseFile(settings), Ledger(settings)
        self._calibrations = CalibrationFile(settings)
        self._starts: list[Start] = []
        self._warm = False
        self._vfs = UnpluggedRecords(settings)
        self._housekeeper = Housekeeper(settings, source)
        self._irqs = IrqKeeper(settings, root)
        self._disks = DiskKeeper(settings, config, source.is_at_work_on, root)

    def reconfigure(self, settings: Settings) -> None:
        """The directories are the same, so what only keeps files stays as it is."""
        if (settings.perf, settings.uplinks) != (self._settings.perf, self._settings.uplinks):
            self._sampler.reconfigure(perf=settings.perf, uplinks=settings.uplinks)
        self._settings = settings
        self._threads = ThreadManager(settings, self._source.pins)
        for keeper in (self._housekeeper, self._irqs, self._disks):
            keeper.reconfigure(settings)

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(max(seconds, 0))

    def read(self) -> Reading:
        trouble = self._source.trouble
        notes = [f"No guest is touched until {self._source.name} is back: {trouble}"] if trouble else []
        if not os.path.exists(HOOK):
            notes.append(f"The libvirt hook is not installed (`vnuioa setup`), so {WITHOUT_HOOK}")
        calibrations, unusable = self._calibrations.read()
        if not self._warm:
            self._warm = True
            self._sampler.warm_up(self.now(), self._source.guests)
        reading = self._sampler.read(self.now(), self._source.guests, (*notes, *unusable))
        domains = self._source.guests
        self._starts = [start for start in self._ledger.recent() if start.uuid in domains or not start.started]
        return replace(
            reading,
            calibrations=calibrations,
            promises=tuple(start.promise() for start in self._starts),
            stopped=tuple(guest for uuid, guest in self._source.files.bound().items() if uuid not in domains),
            pauses=self._pauses.read().reasons({guest.uuid: guest.process for guest in reading.guests}),
        )

    def let_go(self) -> None:
        self._sampler.let_go()

    def paused(self, snapshot: Snapshot) -> dict[str, str]:
        held = {hold.uuid: REHOMING for hold in self._vfs.current()}
        # Until the hook has finished with a guest, its scope's limit would pass for a fence.
        held |= {start.uuid: "it is starting" for start in self._starts if is_limited(start)}
        return held | {guest.uuid: why for guest in snapshot.guests if (why := snapshot.pause_of(guest.uuid))}

    def pin(self, guest: Guest, target: GuestPlan) -> Outcome:
        def pin(definition: Definition, process: Process) -> Outcome:
            detail = self._threads.pin(guest.uuid, definition, process, target.cpus, self._sampler.topology)
            return Outcome("pin", guest.name, guest.uuid, True, detail)

        return self._act("pin", guest, pin)

    def move(self, guest: Guest, target: GuestPlan, *, partly: bool) -> Move | Outcome:
        def start(definition: Definition, _: Process) -> Move:
            if definition.memory_pinned:
                raise Withdrawn("a device has pinned its memory meanwhile")
            return PageMove(self._settings, guest, target, partly=partly)

        return self._act("migrate_memory", guest, start)

    def _act(self, kind: str, guest: Guest, action: Callable[[Definition, Process], T]) -> T | Outcome:
        """Asks libvirt once more, since the plan rests on a list that may be a moment old."""
        try:
            definition, process = self._confirm(guest)
            if definition.operator_pinned or self._settings.why_excluded(definition):
                raise Withdrawn("its operator has taken it over meanwhile")
            return action(definition, process)
        except (Failure, OSError) as error:
            return Outcome(kind, guest.name, guest.uuid, False, str(error), interrupted=isinstance(error, Withdrawn))
        finally:
            self._sampler.forget(guest.uuid)

    def _confirm(self, guest: Guest) -> tuple[Definition, Process]:
        domain = self._source.refresh(guest.uuid)
        if domain is None or guest.process is None:
            raise Withdrawn("the guest has stopped")
        definition, state = domain
        if state not in SETTLED_STATES:
            raise Withdrawn(f"the guest is {state}")
        return definition, guest.process

    def rehome(self, guest: Guest) -> Move | Outcome:
        return self._act("rehome", guest, lambda *_: RehomeJob(guest, self._config))

    def tend_irqs(
        self, snapshot: Snapshot, paused: Mapping[str, str], *, act: bool
    ) -> tuple[tuple[IrqTarget, ...], list[Outcome]]:
        targets, outcomes = self._irqs.tend(snapshot, paused, act=act)
        if outcomes:
            self._sampler.interrupts.forget()
        return targets, outcomes

    def regulate(self, snapshot: Snapshot, paused: Mapping[str, str], *, act: bool) -> tuple[Regulation, list[Outcome]]:
        return self._disks.tend(snapshot, paused, act=act)

    def release_holds(self) -> list[Outcome]:
        return self._disks.release_all()

    def tidy(self, snapshot: Snapshot, squeezed: Collection[str]) -> list[Outcome]:
        outcomes = self._housekeeper.tidy(snapshot, squeezed, self.now())
        for outcome in outcomes:
            self._sampler.forget(outcome.uuid)
        return outcomes
