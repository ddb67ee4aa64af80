"""The thread manager: pins a guest's threads, and gives them their old CPUs back."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from vnuioa.errors import Failure
from vnuioa.host import processes
from vnuioa.host.topology import read_online
from vnuioa.managers.journal import Entry, Journal
from vnuioa.managers.pauses import PauseFile
from vnuioa.model.cpusets import NO_CPUS, CpuSet, format_list, parse_list
from vnuioa.model.definition import EMULATOR, Definition
from vnuioa.model.plan import CpuTarget
from vnuioa.model.reading import Process, Thread
from vnuioa.model.settings import Settings
from vnuioa.model.topology import Topology

PASSES = 3  # a thread that starts during one pass inherits the old mask, and is caught by the next


class Withdrawn(Failure):
    """The guest stopped being ours to touch."""


class LivePins(Protocol):
    def mark_pins(self, uuid: str, pins: dict[str, set[CpuSet]]) -> None: ...
    def pin(self, uuid: str, group: str, cpus: CpuSet) -> None: ...


class ThreadManager:
    def __init__(self, settings: Settings, libvirt: LivePins | None) -> None:
        """Without `libvirt`, as in the hook, only affinity is used."""
        self._settings, self._libvirt = settings, libvirt
        self._journal, self._pauses = Journal(settings), PauseFile(settings)

    def pin(
        self,
        uuid: str,
        definition: Definition,
        process: Process,
        target: CpuTarget,
        topology: Topology,
        *,
        just_started: bool = False,
    ) -> str:
        """Returns what was done. Raises Failure unless every thread ends on its target."""
        threads = _threads(process)
        via_libvirt = self._wants_libvirt(definition, target)
        wanted = {format_list(cpus) for cpus in (target.default, *target.groups.values())}
        with self._journal.lock():
            if why := self._pauses.read().why(uuid, process):
                raise Withdrawn(why)
            entry = self._journal.entry_for(uuid, definition.name, process)
            if not entry.before:
                # What we find may be our own doing: by the hook, on the guest's last host, or under a lost entry.
                ours = just_started or entry.damaged or bool(definition.our_pins)
                widest = _widest(definition, topology)
                floating = widest & topology.cpus
                entry.before = {t.tid: format_list(widest if ours or t.cpus == floating else t.cpus) for t in threads}
            entry.ours = sorted({*entry.ours, *wanted})
            entry.via_libvirt |= via_libvirt
            entry.damaged = False
            self._journal.write(entry)
        try:
            if via_libvirt:
                groups = {thread.group for thread in threads}
                self._pin_groups(uuid, definition, {group: target.of(group) for group in sorted(groups)})
            threads = _set_masks(process, lambda thread: target.of(thread.group))
        finally:
            with self._journal.lock():
                undone = self._journal.read(uuid) is None and processes.is_alive("", process)
            if undone:  # `undo` ran between our journalling and our pinning, and so missed these pins
                pinned = {thread.group: target.of(thread.group) for thread in threads} if via_libvirt else {}
                self._restore(entry, definition, pinned, topology)
        if undone:
            raise Withdrawn("its placement was undone meanwhile")
        self._forget_earlier_masks(uuid, wanted)
        cpus = format_list(NO_CPUS.union(*(thread.cpus for thread in threads)))
        return f"pinned {len(threads)} threads to CPUs {cpus} through {'libvirt' if via_libvirt else 'affinity'}"

    def release(self, entry: Entry, definition: Definition | None, topology: Topology) -> str:
        """Restores what is still ours. The entry goes only once that has worked."""
        detail = self._restore(entry, definition, definition.our_pins if definition else {}, topology)
        with self._journal.lock():
            self._journal.remove(entry.uuid)
        return detail

    def _forget_earlier_masks(self, uuid: str, current: set[str]) -> None:
        # If this fails the entry merely claims too much.
        with suppress(Failure), self._journal.lock():
            if entry := self._journal.read(uuid):
                entry.ours = sorted(current)
                self._journal.write(entry)

    def _wants_libvirt(self, definition: Definition, target: CpuTarget) -> bool:
        choice = self._settings.pin_via
        # An earlier pin of ours is a cgroup limit, which affinity alone cannot pass.
        confined = any(not target.of(group) <= cpus for group, cpus in definition.our_pins.items())
        wanted = choice == "libvirt" or (choice == "auto" and not definition.can_migrate)
        return self._libvirt is not None and (wanted or confined)

    def _pin_groups(self, uuid: str, definition: Definition, pins: dict[str, CpuSet]) -> None:
        if self._libvirt is None:
            raise Failure("its pins were made through libvirt, which cannot be reached")
        # Old and new are both marked meanwhile, so that after a crash no pin of ours looks like the operator's.
        marks = {group: {cpus} for group, cpus in definition.our_pins.items()}
        self._libvirt.mark_pins(uuid, marks | {group: {cpus, *marks.get(group, ())} for group, cpus in pins.items()})
        for group, cpus in pins.items():
            self._libvirt.pin(uuid, group, cpus)
        self._libvirt.mark_pins(uuid, marks | {group: {cpus} for group, cpus in pins.items()})

    def _restore(
        self, entry: Entry, definition: Definition | None, our_pins: dict[str, CpuSet], topology: Topology
    ) -> str:
        online = read_online("") or topology.cpus
        ours = {parse_list(mask) & online for mask in entry.ours}
        theirs = definition.operator_pins if definition else {}
        widest = _widest(definition, topology)
        main = entry.before.get(entry.process.pid)
        masks: dict[int, CpuSet] = {}
        for thread in _threads(entry.process):
            if pin := theirs.get(thread.group):
                # libvirt sets only the main thread's mask, so ours would go on narrowing the others.
                if thread.group == EMULATOR and thread.cpus in {pin & online, *(mask & pin for mask in ours)}:
                    masks[thread.tid] = pin
            elif thread.cpus in ours or entry.damaged:
                before = entry.before.get(thread.tid, main)
                masks[thread.tid] = parse_list(before) if before else widest
        narrow = {group: widest & online for group, cpus in our_pins.items() if cpus != widest & online}
        if narrow and definition:
            self._pin_groups(entry.uuid, definition, narrow)
        for tid, cpus in masks.items():
            _set_mask(tid, cpus if cpus & online else widest)
        after = _threads(entry.process)
        stuck = [t.tid for t in after if t.cpus in ours and t.tid in masks and t.cpus < masks[t.tid] & online]
        if stuck:
            raise Failure(f"{len(stuck)} threads are still confined; a cgroup's cpuset may be holding them")
        widened = "; libvirt's pins cannot be removed, so they were widened" if narrow else ""
        lost = "; its journal entry was damaged, so they may use every CPU" if entry.damaged else ""
        return f"gave {len(masks)} threads their CPUs back{widened}{lost}"


def _widest(definition: Definition | None, topology: Topology) -> CpuSet:
    """What libvirt gives a guest without pins."""
    return (definition and definition.fence) or (topology.cpus | topology.offline) - topology.isolated


def _threads(process: Process) -> list[Thread]:
    threads = list(processes.read_threads("", process.pid))
    if all(thread.role != "vhost" for thread in threads):
        threads = list(processes.read_threads("", process.pid, processes.vhost_kernel_threads("").get(process.pid)))
    # Checked last, so that none of these threads can belong to a new owner of the pid.
    if not processes.is_alive("", process):
        raise Withdrawn("the guest has stopped")
    return threads


def _set_mask(tid: int, cpus: CpuSet) -> None:
    try:
        os.sched_setaffinity(tid, cpus)
    except ProcessLookupError:
        pass
    except OSError as error:
        raise Failure(f"cannot give thread {tid} CPUs {format_list(cpus)}: {error.strerror}") from error


def _set_masks(process: Process, target: Callable[[Thread], CpuSet]) -> list[Thread]:
    threads = wrong = _threads(process)
    for _ in range(PASSES):
        for thread in wrong:
            _set_mask(thread.tid, target(thread))
        threads = _threads(process)
        wrong = [thread for thread in threads if thread.cpus != target(thread)]
        if not wrong:
            return threads
    raise Failure(f"thread {wrong[0].tid} has CPUs {format_list(wrong[0].cpus)}, not {format_list(target(wrong[0]))}")
