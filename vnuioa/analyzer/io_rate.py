"""VIOR: a guest's I/O events per second."""

from vnuioa.model.reading import IoCounter, Port
from vnuioa.model.snapshot import Link

# Posted interrupts and polling guests bypass this count, so its zero says nothing.
BLIND_WHEN_ZERO = "VF interrupts"


def links_of(before: Port | None, after: Port, seconds: float) -> list[Link]:
    """One link per NIC behind the port, which are taken to share its traffic evenly."""
    names: list[str | None] = [nic.name for nic in after.nics]
    names = names or [None]
    seconds, weight = seconds * len(names), after.weight / len(names)
    best = _best_source(before, after)
    if best is None:
        return [Link(name, after.attach, weight=weight, path=after.path, doubt=after.doubt) for name in names]
    old, new = best
    events, octets = rate(old.events, new.events, seconds), rate(old.bytes, new.bytes, seconds)
    drops = rate(old.drops, new.drops, seconds)
    return [
        Link(name, after.attach, events, octets, new.source, weight, after.path, drops, after.doubt) for name in names
    ]


def rate(before: float | None, after: float | None, seconds: float) -> float | None:
    return None if before is None or after is None else max(after - before, 0) / seconds


def _best_source(before: Port | None, after: Port) -> tuple[IoCounter, IoCounter] | None:
    """The first counter that has seen traffic; failing that, the first whose silence can be believed."""
    earlier = {counter.source: counter for counter in before.counters} if before else {}
    idle = None
    for counter in after.counters:
        old = earlier.get(counter.source)
        if old is None or counter.events < old.events:  # new, or reset
            continue
        if counter.events > old.events:
            return old, counter
        # A driver without per-VF statistics reports zeros for ever, so a VF's counter must have moved once.
        if counter.source != BLIND_WHEN_ZERO and (counter.events or after.attach == "virtio"):
            idle = idle or (old, counter)
    return idle
