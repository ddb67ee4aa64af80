"""One round: measure, choose the processes that may be moved, ask the policy, and act."""

import time
from dataclasses import dataclass

from vnuioa.guest.feature import Scope, log
from vnuioa.guest.miami.cpus import Cpus
from vnuioa.guest.miami.masks import Masks, label
from vnuioa.guest.miami.nics import Nics
from vnuioa.guest.miami.policy import ACTIVE_RATE, KEEP, Machine, NetworkProcess, Place, Policy
from vnuioa.guest.miami.tasks import TICKS_PER_S, Task, pids, read_task, thread_masks, waited_seconds
from vnuioa.guest.miami.traffic import Sample, Traffic
from vnuioa.model.cpusets import format_list

HANDS_OFF_S = 60.0
WATCH_S = 10.0  # after its last traffic
CPU_SHARE, MAX_PAUSE_S = 0.02, 4.0


@dataclass
class _Watched:
    task: Task
    waited: float
    read: float
    active: float
    held: Place | None = None


class Pinning:
    def __init__(self, scope: Scope, steered_ports: frozenset[int] = frozenset(), root: str = "") -> None:
        """`root` holds the files that describe the NICs and CPUs. Processes and sockets are always the real ones."""
        self._cgroup = scope.cgroup
        self._nics, self._cpus = Nics(scope.interfaces, root), Cpus(root)
        self._traffic = Traffic(scope.cgroup, steered_ports)
        self._masks, self._policy = Masks(scope.state_dir), Policy()
        self._watched: dict[int, _Watched] = {}
        self._hands_off: dict[int, float] = {}
        self._next = float("-inf")

    def tick(self, now: float) -> None:
        if now < self._next or not (self._nics.busy(now, KEEP * ACTIVE_RATE) or self._watched):
            return
        began = time.thread_time()
        try:
            self._round(now)
        finally:  # with many thousands of sockets, rounds grow rarer
            self._next = now + min((time.thread_time() - began) / CPU_SHARE, MAX_PAUSE_S)

    def close(self) -> None:
        self._masks.close()
        self._watched.clear()

    def _round(self, now: float) -> None:
        self._masks.free_heirs()
        loads = self._cpus.loads()
        processes = self._movable(now, self._traffic.sample(now, self._nics))
        interrupts = self._nics.interrupts({name for process in processes for name in process.rates})
        for pid, place in self._policy.changes(now, processes, Machine(loads, self._cpus.caches, interrupts)).items():
            watched = self._watched[pid]
            if not place.cpus:
                self._release(watched, place.reason)
            elif self._masks.pin(watched.task, place.cpus):
                watched.held = place
                log.info("Pinned %s to CPU %s: %s", label(watched.task), format_list(place.cpus), place.reason)

    def _movable(self, now: float, sample: Sample) -> list[NetworkProcess]:
        self._hands_off = {pid: until for pid, until in self._hands_off.items() if until > now}
        self._hands_off.update(dict.fromkeys(sample.steered, now + HANDS_OFF_S))
        members = None if self._cgroup is None else set(pids(self._cgroup))
        active = {pid for pid, rates in sample.rates.items() if max(rates.values()) >= KEEP * ACTIVE_RATE}
        processes = []
        for pid in active | self._watched.keys():
            task, old = read_task(pid), self._watched.get(pid)
            objection = "it has ended"
            if task and (old is None or old.task.start == task.start):
                objection = self._objection(now, task, members)
            if task is None or objection:
                if old:
                    self._release(old, objection)
                    del self._watched[pid]
                continue
            waited = waited_seconds(pid) if task.threads > 1 else 0.0
            if old is None:
                self._watched[pid] = _Watched(task, waited, now, now)
            elif old.held or pid in active or now - old.active < WATCH_S:
                used = (task.ticks - old.task.ticks) / TICKS_PER_S / (now - old.read)
                demand = used + max(0.0, waited - old.waited) / (now - old.read)
                rates = sample.rates.get(pid, {})
                processes.append(NetworkProcess(pid, rates, used, demand, task.threads, task.last_cpu, old.held))
                self._watched[pid] = _Watched(task, waited, now, now if pid in active else old.active, old.held)
            else:
                del self._watched[pid]
        return processes

    def _objection(self, now: float, task: Task, members: set[int] | None) -> str:
        """Why the process is not ours to place, if it is not."""
        if task.is_kernel or task.pid == 1:
            return "it belongs to the system"
        if members is not None and task.pid not in members:
            return "it has left the cgroup"
        if task.pid in self._hands_off:
            return "its replies are steered to it"
        if task.pid in self._watched and self._watched[task.pid].held:
            if self._masks.is_intact(task.pid):
                return ""
            self._hands_off[task.pid] = now + HANDS_OFF_S
            return "something else has set its mask"
        masks = set(thread_masks(task.pid).values())
        return "" if len(masks) == 1 and masks.pop() >= self._cpus.usable else "its owner has pinned it"

    def _release(self, watched: _Watched, reason: str) -> None:
        if watched.held:
            watched.held = None
            self._masks.release(watched.task.pid, reason)
