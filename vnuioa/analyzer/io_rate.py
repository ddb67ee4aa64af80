"""VIOR: a guest's I/O events per second."""

from msgspec.structs import replace

from vnuioa.model.reading import InterfaceReading, IoCounter, Reported
from vnuioa.model.snapshot import AGENT, Link

# Posted interrupts and polling guests bypass this count, so its zero says nothing.
BLIND_WHEN_ZERO = "VF interrupts"
ASSUMED_GBPS = 1  # where the speed is not known
SMALLEST_FRAME_BYTES = 84  # with its preamble and gap


def links_of(before: InterfaceReading | None, after: InterfaceReading, seconds: float) -> list[Link]:
    """One link per NIC behind the interface, which are taken to share its traffic evenly."""
    names: list[str | None] = [nic.name for nic in after.nics]
    names = names or [None]
    seconds, reported = seconds * len(names), _believable(after, len(names))
    link = Link(
        None, after.attach, weight=after.weight / len(names), path=after.path, doubt=after.doubt, reported=reported
    )
    if best := _best_source(before, after):
        old, new = best
        seconds = new.span_s * len(names) if new.earlier else seconds
        events, octets = rate(old.events, new.events, seconds), rate(old.bytes, new.bytes, seconds)
        drops = rate(old.drops, new.drops, seconds)
        link = replace(link, events_per_s=events, bytes_per_s=octets, drops_per_s=drops, source=new.source)
    elif reported:
        link = replace(link, events_per_s=reported.packets, bytes_per_s=reported.bytes, source=AGENT)
    return [replace(link, device=name, cell=after.cell) for name in names]


def _believable(interface: InterfaceReading, parts: int) -> Reported | None:
    """A guest that lies gains no more than one that fills its link in both directions."""
    if (claim := interface.reported) is None:
        return None
    octets = 2 * (sum(nic.gbps or 0 for nic in interface.nics) or ASSUMED_GBPS) * 1e9 / 8
    packets, interrupts, requests = (
        min(claimed, octets / SMALLEST_FRAME_BYTES) / parts
        for claimed in (claim.packets, claim.interrupts, claim.requests)
    )
    return Reported(packets, min(claim.bytes, octets) / parts, interrupts, requests)


def rate(before: float | None, after: float | None, seconds: float) -> float | None:
    return None if before is None or after is None else max(after - before, 0) / seconds


def _best_source(before: InterfaceReading | None, after: InterfaceReading) -> tuple[IoCounter, IoCounter] | None:
    """The first counter that has seen traffic; failing that, the first whose silence can be believed."""
    earlier = {counter.source: counter for counter in before.counters} if before else {}
    idle = None
    for counter in after.counters:
        old = counter.earlier or earlier.get(counter.source)
        if old is None or counter.events < old.events:  # new, or reset
            continue
        if counter.events > old.events:
            return old, counter
        # A driver without per-VF statistics reports zeros for ever, so a VF's counter must have moved once.
        if counter.source != BLIND_WHEN_ZERO and (counter.events or after.attach == "virtio"):
            idle = idle or (old, counter)
    return idle
