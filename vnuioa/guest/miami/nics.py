"""Which interfaces are busy, and which CPUs take their interrupts."""

from collections import Counter
from collections.abc import Iterable

from vnuioa.guest.interfaces import interface_irqs, lowers
from vnuioa.host.irq.names import is_queue
from vnuioa.host.kernel_files import read_cpus, read_text

SURVEY_S = 10.0


class Nics:
    def __init__(self, chosen: tuple[str, ...] | None, root: str = "") -> None:
        self._chosen, self._root = chosen, root
        self._packets: dict[str, int] = {}
        self._queues: dict[str, list[int]] = {}
        self._counts: dict[int, dict[int, int]] = {}
        self._then = self._surveyed = float("-inf")

    def busy(self, now: float, rate: float) -> set[str]:
        """Those that have interrupts and carried so many packets a second. All that an idle tick does."""
        packets = {}
        for line in (read_text(f"{self._root}/proc/net/dev") or "").splitlines()[2:]:
            name, _, columns = line.rpartition(":")
            row = columns.split()
            packets[name.strip()] = int(row[1]) + int(row[9])
        least = rate * (now - self._then)
        names = [name for name, count in packets.items() if count - self._packets.get(name, count) >= least]
        self._packets, self._then = packets, now
        if now - self._surveyed >= SURVEY_S:
            self._queues, self._surveyed = {}, now
        return {name for name in names if name in self}

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._packets and bool(self._queues_of(name))

    def interrupts(self, names: Iterable[str]) -> dict[str, Counter[int]]:
        """Counted since the last call. An interrupt's mask says only where it may go."""
        queues = {name: self._queues_of(name) for name in names}
        possible = sorted(read_cpus(f"{self._root}/sys/devices/system/cpu/possible") or ())
        before, self._counts = self._counts, {}
        for irq in {irq for irqs in queues.values() for irq in irqs}:
            row = (read_text(f"{self._root}/sys/kernel/irq/{irq}/per_cpu_count") or "").replace(",", " ").split()
            self._counts[irq] = dict(zip(possible, map(int, row), strict=False))
        taken = {name: Counter[int]() for name in queues}
        for name, irqs in queues.items():
            for irq in before.keys() & irqs:
                taken[name] += Counter(self._counts[irq]) - Counter(before[irq])
        return taken

    def _queues_of(self, name: str) -> list[int]:
        if name not in self._queues:
            stack = self._stack(name)
            chosen = self._chosen is None or any(layer in self._chosen for layer in stack)
            self._queues[name] = sorted({irq for layer in stack for irq in self._own_queues(layer)}) if chosen else []
        return self._queues[name]

    def _stack(self, name: str) -> list[str]:
        """It, and all below it if it is a bridge, bond, VLAN or failover master."""
        return [name, *(layer for lower in lowers(name, self._root) for layer in self._stack(lower))]

    def _own_queues(self, name: str) -> list[int]:
        irqs = interface_irqs(name, self._root)
        actions = {irq: (read_text(f"{self._root}/sys/kernel/irq/{irq}/actions") or "").strip() for irq in irqs}
        # A NIC with one interrupt for everything does not call it a queue.
        return [irq for irq in irqs if is_queue(actions[irq], (name,))] or irqs
