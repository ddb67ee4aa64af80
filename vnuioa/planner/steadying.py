"""Smooths loads and I/O rates, so that plans follow lasting changes and ignore noise."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from vnuioa.model.reading import Process
from vnuioa.model.snapshot import Guest, Link, Snapshot

LASTING_TICKS = 3
WARM_UP_TICKS = 20
LOAD_MEMORY_TICKS = 60
IO_MEMORY_TICKS = 180
DEADBAND = 0.15
LOAD_FLOOR = 0.05  # CPUs
LOAD_STEP = 0.5  # CPUs

Key = int | Process | tuple[Process | None, str | None, tuple[str, ...]] | None  # a node, a guest, or a guest's link


class Mean(NamedTuple):
    """A signal, as it is handed to the next daemon."""

    key: Key
    value: float
    mean: float
    samples: int


class Signal:
    """A running mean that is reported only when it has clearly moved. A lasting step restarts it."""

    __slots__ = ("_count", "_mean", "_run", "value")

    def __init__(self, sample: float) -> None:
        self.value = self._mean = sample
        self._count = 1
        self._run: list[float] = []

    @classmethod
    def resumed(cls, stored: Mean) -> "Signal":
        signal = cls(stored.value)
        signal._mean, signal._count = stored.mean, max(stored.samples, 1)
        return signal

    def stored(self, key: Key) -> Mean:
        return Mean(key, self.value, self._mean, self._count)

    def update(self, sample: float, *, memory: int, floor: float, step: float, falls: bool) -> bool:
        """Says whether there was a step: a doubling or, if it `falls`, a halving, by at least `step`."""
        mean = self._mean
        rising = sample > 2 * mean and sample > mean + step
        falling = falls and sample < mean / 2 and sample < mean - step
        if rising or falling:
            if self._run and (self._run[-1] > mean) != rising:
                self._run.clear()
            self._run.append(sample)
            if len(self._run) >= LASTING_TICKS:
                self.value = self._mean = sorted(self._run)[LASTING_TICKS // 2]
                self._count, self._run = LASTING_TICKS, []
                return True
            return False
        # What turned out to be a short burst still belongs in the mean.
        for late in (*self._run, sample) if self._run else (sample,):
            self._count += 1
            mean += (late - mean) / min(self._count, memory)
        self._mean = mean
        self._run.clear()
        drift = abs(mean - self.value)
        if self._count in (LASTING_TICKS, WARM_UP_TICKS) or (drift > floor and drift > DEADBAND * self.value):
            self.value = mean
        return False


class Smoother:
    def __init__(self, io_threshold: float, means: Iterable[Mean] = ()) -> None:
        self.threshold = io_threshold
        self._signals: dict[Key, Signal] = {}
        self._ages: dict[Hashable, int] = {}
        # Kept through the warm-up, since a link to network storage is not found at the first tick.
        self._inherited = {mean.key: Signal.resumed(mean) for mean in means}
        self._ticks = 0

    def means(self) -> list[Mean]:
        return [signal.stored(key) for key, signal in (self._inherited | self._signals).items()]

    def observe(self, snapshot: Snapshot) -> tuple[bool, bool]:
        """Takes in one tick. Says whether any steadied value stepped, and whether any changed at all."""
        old, self._signals = self._signals, {}
        ages, self._ages = self._ages, {}
        stepped = changed = False
        self._ticks += 1
        if self._ticks == WARM_UP_TICKS:
            self._inherited = {}

        def feed(key: Key, sample: float | None, is_load: bool) -> None:
            nonlocal stepped, changed
            signal = old.get(key) or self._inherited.pop(key, None)
            if signal is None:
                if sample is not None:
                    self._signals[key], changed = Signal(sample), True
                return
            self._signals[key] = signal
            before = signal.value
            if is_load and sample is not None:
                stepped |= signal.update(sample, memory=LOAD_MEMORY_TICKS, floor=LOAD_FLOOR, step=LOAD_STEP, falls=True)
            elif not is_load:
                # A guest keeps its claim on its NIC through a lull, so two that burst in turn do not trade places.
                mark = self.threshold
                stepped |= signal.update(
                    sample or 0, memory=IO_MEMORY_TICKS, floor=mark / 20, step=mark / 2, falls=False
                )
            changed |= signal.value != before

        for node, load in snapshot.nodes.items():
            feed(node, load.host_cpu, True)
        for guest in snapshot.guests:
            self._ages[guest.process] = ages.get(guest.process, 0) + 1
            feed(guest.process, guest.cpu_load, True)
            for link in guest.links:
                feed(_link_key(guest, link), link.events_per_s, False)
        return stepped, changed

    def knows(self, guest: Guest) -> bool:
        """Whether the guest has been watched for long enough to act on."""
        return self._ages.get(guest.process, 0) >= LASTING_TICKS

    def steadied(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot that was observed last, with steadied values in place of that tick's."""

        def value(key: Key) -> float | None:
            return self._signals[key].value if key in self._signals else None

        guests = (
            replace(
                guest,
                cpu_load=value(guest.process),
                links=tuple(replace(link, events_per_s=value(_link_key(guest, link))) for link in guest.links),
            )
            for guest in snapshot.guests
        )
        nodes = {node: replace(load, host_cpu=value(node) or 0) for node, load in snapshot.nodes.items()}
        return replace(snapshot, guests=tuple(guests), nodes=nodes)


def _link_key(guest: Guest, link: Link) -> Key:
    return guest.process, link.device, link.path[:1]
