"""`undo`, `pause` and `resume`. They work whether or not the daemon and libvirt do."""

import time
from contextlib import suppress
from typing import Annotated

import typer

from vnuioa.bench.host_changes import restore_abandoned
from vnuioa.cli.live import require_root
from vnuioa.cli.options import Config, DryRun, Json, OptionalGuest, settings_from
from vnuioa.cli.output import print_json, say
from vnuioa.cli.times import format_moment, parse_duration
from vnuioa.errors import BadInput, Failure
from vnuioa.host.inventory import Inventory
from vnuioa.host.processes import find_qemu
from vnuioa.host.status_files import read_status_files
from vnuioa.host.topology import read_topology
from vnuioa.managers.disk_holds import DiskHolds
from vnuioa.managers.irq_journal import IrqJournal
from vnuioa.managers.irqs import IrqManager
from vnuioa.managers.journal import Journal
from vnuioa.managers.ledger import Ledger
from vnuioa.managers.pauses import HOST, Pause, PauseFile
from vnuioa.managers.recording import Recording
from vnuioa.managers.undo import Undoer
from vnuioa.managers.unplugging import VfManager
from vnuioa.model.definition import Definition
from vnuioa.model.plan import Outcome
from vnuioa.model.settings import Settings


def find_guest(settings: Settings, guest: str) -> tuple[str, Definition]:
    """By name or UUID. libvirt's status files are tried first, since libvirt itself may hang."""

    def search(definitions: dict[str, Definition]) -> tuple[str, Definition] | None:
        return next((found for found in definitions.items() if guest in (found[1].name, found[0])), None)

    found = search(read_status_files()) or search(_ask_libvirt(Inventory(settings.libvirt_uri)))
    if found is None:
        raise BadInput(f"no running guest is called {guest!r}")
    return found


def _ask_libvirt(inventory: Inventory) -> dict[str, Definition]:
    with suppress(Failure):  # the inventory then falls back on the status files
        inventory.rescan()
    return {uuid: definition for uuid, (definition, _) in inventory.domains.items()}


def _undo_holds(settings: Settings, only: str | None, *, dry_run: bool) -> list[Outcome]:
    manager = DiskHolds(settings)
    holds = [hold for hold in manager.current() if only in (None, hold.uuid)]
    if dry_run:
        return [Outcome("release_hold", hold.name, hold.uuid, True, "would no longer be held back") for hold in holds]
    for hold in holds:
        PauseFile(settings).pause(hold.uuid, Pause(hold.name, undone=hold.process))
    return list(manager.release_each([uuid for uuid in manager.uuids() if only in (None, uuid)]))


def undo(
    context: typer.Context,
    guest: OptionalGuest = None,
    dry_run: DryRun = False,
    config: Config = None,
    json: Json = False,
) -> None:
    """Take back vNUIOA's pins, interrupt masks and holds. The daemon then leaves them alone until `resume`."""
    settings = settings_from(context, config)
    require_root("undo placements")
    uuids = Journal(settings).uuids()
    if guest is not None:
        uuid, definition = find_guest(settings, guest)
        uuids = [uuid]
        if not dry_run and (process := find_qemu("", definition.name, uuid)):
            PauseFile(settings).pause(uuid, Pause(definition.name, undone=process))
    outcomes = _undo_holds(settings, None if guest is None else uuids[0], dry_run=dry_run)
    inventory = Inventory(settings.libvirt_uri)
    definitions = _ask_libvirt(inventory) if uuids else {}
    undoer = Undoer(settings, None if inventory.trouble else inventory.hypervisor, read_topology(devices=False))
    outcomes += () if dry_run else VfManager(settings, inventory.hypervisor).release_abandoned()
    outcomes += undoer.undo(uuids, definitions, dry_run=dry_run)
    outcomes += IrqManager(settings).undo(None if guest is None else uuids[0], dry_run=dry_run)
    outcomes += restore_abandoned(settings, dry_run=dry_run) if guest is None else ()
    if not dry_run:
        Recording(settings).add_outcomes(time.time(), outcomes, "undo")
        with Journal(settings).lock():
            Ledger(settings).sweep()
    if json:
        print_json({"outcomes": outcomes})
    else:
        for outcome in outcomes:
            if outcome.ok:
                say(f"{outcome.vm}: {outcome.detail}")
        if not outcomes:
            say("There is nothing to undo.")
        elif not dry_run and any(outcome.ok for outcome in outcomes):
            say("Moved pages stay where they are. The daemon leaves these alone until `vnuioa resume`.")
    if failed := [f"{outcome.vm}: {outcome.detail}" for outcome in outcomes if not outcome.ok]:
        raise Failure(f"could not undo {'; '.join(failed)}")


def pause(
    context: typer.Context,
    guest: OptionalGuest = None,
    span: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Resume by itself after this long, such as 4h.")
    ] = None,
    config: Config = None,
) -> None:
    """Stop vNUIOA from changing anything. Existing pins stay; guests that are held back are let go."""
    settings = settings_from(context, config)
    until = None if span is None else time.time() + parse_duration(span)
    require_root("pause vNUIOA")
    key, name = HOST, "all guests"
    if guest is not None:
        key, definition = find_guest(settings, guest)
        name = definition.name
    PauseFile(settings).pause(key, Pause(name, until))
    say(f"Paused for {name} until {format_moment(until) if until else '`vnuioa resume`'}.")


def resume(context: typer.Context, guest: OptionalGuest = None, config: Config = None) -> None:
    """End a pause, or hand back guests and interrupts that were undone."""
    settings = settings_from(context, config)
    require_root("resume vNUIOA")
    pauses = PauseFile(settings)
    ended = pauses.resume(lambda key, pause: guest is None or (key != HOST and guest in (key, pause.name)))
    if guest is not None and not ended:
        find_guest(settings, guest)
    names = [pause.name for pause in ended]
    if guest is None and IrqJournal(settings).resume():
        names.append("interrupts")
    say(f"Resumed for {', '.join(names)}." if names else "There was no such pause.")
    if HOST in pauses.read().paused:
        say("The whole host is still paused; `vnuioa resume` without a guest ends that.")
