"""Keeps irqbalance off our interrupts. Its one list holds the operator's bans too, and can only be replaced whole."""

from collections.abc import Mapping

from vnuioa.errors import Failure
from vnuioa.host.irq.irqbalance import find_irqbalance, read_bans, replace_bans, surely_fits
from vnuioa.store.irq_journal import IrqJournal, IrqOwner, IrqRecord


def set_bans(root: str, journal: IrqJournal, record: IrqRecord, wanted: Mapping[int, IrqOwner]) -> set[int]:
    """Makes `wanted` our bans, and returns those that irqbalance had no room for. Needs the journal's lock."""
    process = find_irqbalance(root)
    ours = record.bans_in(process)
    if process is None or not (ours or wanted):
        record.irqbalance, record.bans = None, {}
        return set()
    banned = read_bans(root, process).irqs
    theirs = sorted(banned - ours.keys())
    # Those that we have already go first, so that a newcomer cannot push them off the end.
    asked = sorted((irq for irq in wanted if irq in ours or irq not in banned), key=lambda irq: irq not in banned)
    # A list with a ban of ours came through the socket, and so fits it. One from --banirq may not.
    if banned != {*theirs, *asked} and (surely_fits(theirs) or not banned.isdisjoint(ours)):
        record.irqbalance, record.bans = process, ours | {irq: wanted[irq] for irq in asked}
        if not ours.keys() >= {*asked}:  # lifting bans must work on a full disk, and the journal has them already
            journal.write(record)
        replace_bans(root, process, [*theirs, *asked])
        banned = read_bans(root, process).irqs
        if not banned.issuperset(theirs) or not banned.isdisjoint(ours.keys() - wanted.keys()):
            raise Failure("irqbalance did not take the new list of bans")
    record.irqbalance, record.bans = process, {irq: wanted[irq] for irq in asked if irq in banned}
    return set(asked) - banned
