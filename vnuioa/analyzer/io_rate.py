"""VIOR: a guest's I/O events per second."""

from vnuioa.model.reading import Port
from vnuioa.model.snapshot import Link

# Posted interrupts and polling guests bypass this count, so its zero says nothing.
BLIND_WHEN_ZERO = "VF interrupts"


def links_of(before: Port | None, after: Port, seconds: float) -> list[Link]:
    """One link per NIC behind the port, which are taken to share its traffic evenly."""
    names: list[str | None] = [nic.name for nic in after.nics]
    names = names or [None]
    events, octets, source = _rates(before, after, seconds * len(names))
    return [Link(name, after.attach, events, octets, source, after.weight / len(names), after.path) for name in names]


def _rates(before: Port | None, after: Port, seconds: float) -> tuple[float | None, float | None, str | None]:
    earlier = {counter.source: counter for counter in before.counters} if before else {}
    idle = None
    for counter in after.counters:
        old = earlier.get(counter.source)
        if old is None or counter.events < old.events:  # new, or reset
            continue
        if counter.events > old.events:
            octets = None if counter.bytes is None or old.bytes is None else max(counter.bytes - old.bytes, 0) / seconds
            return (counter.events - old.events) / seconds, octets, counter.source
        # A driver without per-VF statistics reports zeros for ever, so a VF's counter must have moved once.
        if counter.source != BLIND_WHEN_ZERO and (counter.events or after.attach == "virtio"):
            idle = idle or counter.source
    return (0.0, 0.0, idle) if idle else (None, None, None)
