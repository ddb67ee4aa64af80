"""`started` and `release`: swap the scope's limit for thread affinity, and clean up after a guest."""

from contextlib import suppress

from vnuioa.errors import Failure
from vnuioa.host.processes import find_qemu
from vnuioa.host.topology import read_topology
from vnuioa.managers.journal import Journal
from vnuioa.managers.ledger import Ledger
from vnuioa.managers.save_images import unpin_saved_by_name
from vnuioa.managers.threads import ThreadManager
from vnuioa.model.cpusets import parse_list
from vnuioa.model.definition import Definition
from vnuioa.model.plan import CpuTarget
from vnuioa.model.settings import Settings


def on_started(settings: Settings, uuid: str, definition: Definition) -> str | None:
    ledger = Ledger(settings)
    start = ledger.load(uuid)
    if start is None:
        return None
    process = find_qemu("", definition.name, uuid)
    if process is None:
        raise Failure(f"the QEMU process of {definition.name} was not found")
    try:
        # Much of its RAM may still be untouched, so its threads must stay put when the limit goes.
        if start.cpus:
            groups = {group: parse_list(cpus) for group, cpus in start.groups.items()}
            target, topology = CpuTarget(parse_list(start.cpus), groups), read_topology(devices=False)
            ThreadManager(settings, None).pin(uuid, definition, process, target, topology, just_started=True)
    finally:
        if start.limit:
            start.limit.lift()
    start.process, start.started, start.limit = process, True, None
    with ledger.lock():
        ledger.write(start, anyhow=True)
    return None


def on_release(settings: Settings, uuid: str, definition: Definition) -> str | None:
    """Also called after a start that failed, and after a save."""
    saved = unpin_saved_by_name(definition.name)
    Ledger(settings).close(uuid)
    journal = Journal(settings)
    with journal.lock(), suppress(Failure):
        if journal.read(uuid) is None:
            journal.remove(uuid)
    return saved.detail if saved else None
