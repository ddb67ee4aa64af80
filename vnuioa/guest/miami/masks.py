"""Changes processes' CPU masks, and takes back only what is still ours."""

import os
from collections.abc import Collection
from contextlib import suppress

from vnuioa.guest.feature import log
from vnuioa.guest.miami import journal
from vnuioa.guest.miami.cpus import online_cpus
from vnuioa.guest.miami.journal import Pin
from vnuioa.guest.miami.tasks import Task, full_mask, mask_of, pids, read_task, thread_masks, ticks_since_boot
from vnuioa.model.cpusets import CpuSet
from vnuioa.text import plain

_PASSES = 8  # a thread or child can be born of one that a pass has not reached yet
_FORK_TICKS = 2  # a child has its start time a moment before /proc shows it


def label(task: Task) -> str:
    return f"{plain(task.name)} ({task.pid})"


class Masks:
    def __init__(self, state_dir: str) -> None:
        self._state_dir = state_dir
        self._pins: dict[int, Pin] = {}

    def pin(self, task: Task, cpus: CpuSet) -> bool:
        """False if the process has gone."""
        old = self._pins.get(task.pid)
        pin = old or Pin(task.pid, task.start, task.group, full_mask(task.pid), (), ticks_since_boot())
        if not pin.original or not _living(pin):
            return False
        moving = pin._replace(given=(*pin.given, cpus))
        journal.store(self._state_dir, {**self._pins, task.pid: moving}.values())
        self._pins[task.pid] = moving
        _replace(task.pid, _as_seen(pin.given or (pin.original,)), cpus)
        if old:
            _free_heirs([moving])
            self._pins[task.pid] = pin._replace(given=(cpus,))
            self._store()
        return True

    def is_intact(self, pid: int) -> bool:
        """Whether every thread has our mask, as new ones do by inheritance."""
        return set(thread_masks(pid).values()) <= _as_seen(self._pins[pid].given)

    def release(self, pid: int, reason: str) -> None:
        _restore([self._pins[pid]], reason)
        del self._pins[pid]
        self._store()

    def free_heirs(self) -> None:
        since = ticks_since_boot() - _FORK_TICKS
        freed = _free_heirs(self._pins.values())
        self._pins = {pid: pin._replace(since=max(pin.since, since)) for pid, pin in self._pins.items()}
        if freed:
            self._store()

    def close(self) -> None:
        _restore(self._pins.values(), "the agent is stopping")
        self._pins = {}
        self._store()

    def _store(self) -> None:
        journal.store(self._state_dir, self._pins.values())


def undo(state_dir: str) -> None:
    """Restores what an agent that was killed left behind."""
    _restore(journal.load(state_dir), "the agent that pinned it has gone")
    journal.store(state_dir, ())


def _living(pin: Pin) -> Task | None:
    task = read_task(pin.pid)
    return task if task and task.start == pin.start else None


def _as_seen(masks: Collection[CpuSet]) -> set[CpuSet]:
    online = online_cpus()
    return {mask & online for mask in masks}


def _replace(pid: int, old: Collection[CpuSet], new: CpuSet) -> bool:
    """In each thread that has one of the old masks. Says whether any had."""
    done: set[int] = set()
    for _ in range(_PASSES):
        threads = {tid for tid, mask in thread_masks(pid).items() if mask in old} - done
        if not threads:
            break
        for tid in threads:
            with suppress(OSError):  # it has ended, or its cpuset has changed
                os.sched_setaffinity(tid, new)
        done |= threads
    return bool(done)


def _restore(pins: Collection[Pin], reason: str) -> None:
    for pin in pins:
        if task := _living(pin):
            restored = _replace(pin.pid, _as_seen(pin.given), pin.original)
            log.info("%s %s: %s", "Released" if restored else "Left the mask of", label(task), reason)
    _free_heirs(pins)


def _free_heirs(pins: Collection[Pin]) -> bool:
    """Gives the children that inherited our mask the one that they would have had."""
    ours = [(pin, _as_seen(pin.given)) for pin in pins]
    masks = {mask for _, given in ours for mask in given}
    seen, freed = {pin.pid for pin in pins}, False
    for _ in range(_PASSES if pins else 0):
        suspects = {pid: mask for pid in pids() if pid not in seen and (mask := mask_of(pid)) in masks}
        seen.update(suspects)
        found = False
        for task in filter(None, map(read_task, suspects)):
            for pin, given in ours:
                if suspects[task.pid] in given and _descends(task, pin) and _replace(task.pid, given, pin.original):
                    log.info("Released %s: it inherited its mask from process %d", label(task), pin.pid)
                    found = freed = True
                    break
        if not found:
            break
    return freed


def _descends(task: Task, pin: Pin) -> bool:
    while task.start >= pin.since and not task.is_kernel:
        parent = read_task(task.parent)
        if parent and (parent.pid, parent.start) == (pin.pid, pin.start):
            return True
        # An orphan's process group is all that is left of its descent.
        if task.group == pin.group and (parent is None or parent.pid == 1 or parent.session != task.session):
            return True
        if parent is None:
            break
        task = parent
    return False
