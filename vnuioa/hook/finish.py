"""`started` and `release`: swap the scope's limit for thread affinity, and clean up after a guest."""

from contextlib import suppress

from vnuioa.errors import Failure
from vnuioa.host.cpu.processes import qemu_of
from vnuioa.host.cpu.topology import read_topology
from vnuioa.managers.cpu.masks import threads_of
from vnuioa.managers.cpu.threads import ThreadManager
from vnuioa.managers.journal import Journal
from vnuioa.managers.ledger import NO_EFFECT, Ledger, Start
from vnuioa.managers.save_images import unpin_saved_by_name
from vnuioa.model.cpusets import parse_list
from vnuioa.model.definition import Definition
from vnuioa.model.plan import CpuTarget
from vnuioa.model.reading import Process
from vnuioa.model.settings import Settings


def on_started(settings: Settings, uuid: str, definition: Definition) -> str | None:
    ledger = Ledger(settings)
    start = ledger.load(uuid)
    if start is None:
        return None
    process = qemu_of("", definition, uuid)
    if process is None:
        raise Failure(f"the QEMU process of {definition.name} was not found")
    if start.cpus:
        _hand_over(settings, start, definition, process)
    start.process, start.started, start.limit = process, True, None
    with ledger.lock():
        ledger.write(start, anyhow=True)
    return f"{NO_EFFECT}: {start.trouble}." if start.trouble else None


def _hand_over(settings: Settings, start: Start, definition: Definition, process: Process) -> None:
    """Much of its RAM may still be untouched, so its threads must stay put when the limit goes."""
    target = CpuTarget(parse_list(start.cpus), {group: parse_list(cpus) for group, cpus in start.groups.items()})

    def pin() -> None:
        topology = read_topology(devices=False)
        ThreadManager(settings, None).pin(start.uuid, definition, process, target, topology, just_started=True)

    if start.limit and (why := start.limit.why_ineffective(process.pid, target.default)):
        start.trouble, start.reason = why, f"{start.reason} {NO_EFFECT}: {why}."
    try:
        pin()
    finally:
        if start.limit:
            start.limit.lift()
    # Before Linux 6.2, a change of its cpuset resets every thread's affinity.
    if any(thread.cpus != target.of(thread.group) for thread in threads_of(process)):
        pin()


def on_release(settings: Settings, uuid: str, definition: Definition) -> str | None:
    """Also called after a start that failed, and after a save."""
    saved = unpin_saved_by_name(definition.name)
    Ledger(settings).close(uuid)
    journal = Journal(settings)
    with journal.lock(), suppress(Failure):
        if journal.read(uuid) is None:
            journal.remove(uuid)
    return saved.detail if saved else None
