"""`setup`: installs the hook and the unit, or takes them away."""

import os
from typing import Annotated, NamedTuple

import typer

from vnuioa.cli.live import require_root
from vnuioa.cli.options import Config, DryRun, Json, config_path, settings_from
from vnuioa.cli.output import print_json, say, warn
from vnuioa.config import DEFAULT_PATH
from vnuioa.errors import BadInput
from vnuioa.host.hypervisor import Hypervisor
from vnuioa.managers import installer
from vnuioa.managers.disk_holds import DiskHolds
from vnuioa.managers.installation import HOOK, UNIT
from vnuioa.managers.ledger import Ledger
from vnuioa.model.settings import Settings


class Result(NamedTuple):
    changed: bool
    hook: str | None  # in place afterwards
    unit: str | None
    lines: list[str]


def setup(
    context: typer.Context,
    remove: Annotated[bool, typer.Option("--remove", help="Take the hook away, and stop the daemon for good.")] = False,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="After an upgrade: only rewrite what `setup` installed before.")
    ] = False,
    dry_run: DryRun = False,
    config: Config = None,
    json: Json = False,
) -> None:
    """Install the libvirt hook and the systemd unit. Does not start the daemon."""
    if remove and refresh:
        raise BadInput("--remove and --refresh exclude each other")
    require_root("install or remove the hook")
    if remove:
        result = _remove(dry_run=dry_run)
        if not dry_run:
            _release_holds(context, config, quiet=json)
    elif refresh:
        result = _refresh(dry_run=dry_run)
    else:
        result = _install(settings_from(context, config), config_path(context, config) or "", dry_run=dry_run)
    if json:
        print_json({"changed": result.changed, "hook": result.hook, "unit": result.unit})
    else:
        for line in result.lines:
            say(line)


def _install(settings: Settings, config: str, *, dry_run: bool) -> Result:
    # The package's unit reads the default file without being told.
    config = "" if config == DEFAULT_PATH else config
    hypervisor, new_hook = Hypervisor(settings.libvirt_uri), not installer.hook_is_current(config)
    if new_hook:
        hypervisor.active_uuids()  # with no libvirt, install nothing
    unit, new_unit = installer.unit_path(config), installer.install_unit(config, dry_run=dry_run)
    if new_hook and not dry_run:
        installer.install_hook(settings, config, hypervisor)
    if unit is None:
        daemon = (
            "This host does not run systemd: start `vnuioa run` yourself. The hook cannot place RAM that a VF pins."
        )
    else:
        daemon = f"{'Would install' if dry_run else 'Installed'} {unit}." if new_unit else f"{unit} is in place."
        daemon += " `systemctl enable --now vnuioa` starts the daemon."
    if new_hook:
        hook = f"Would install {HOOK}." if dry_run else f"Installed {HOOK}, and saw libvirt run it."
    else:
        hook = f"{HOOK} is in place."
    return Result(new_hook or new_unit, HOOK, unit, [daemon, f"{hook} The mode is {settings.mode}."])


def _refresh(*, dry_run: bool) -> Result:
    changed = installer.refresh(dry_run=dry_run)
    done = f"{'Would bring' if dry_run else 'Brought'} what `vnuioa setup` installed up to date."
    hook, unit = HOOK if os.path.exists(HOOK) else None, installer.present_unit()
    return Result(changed, hook, unit, [done if changed else "There is nothing to refresh."])


def _remove(*, dry_run: bool) -> Result:
    """Reads no configuration: a broken one must not keep the hook in place."""
    hook, unit = installer.remove_hook(dry_run=dry_run), installer.remove_unit(dry_run=dry_run)
    lines = []
    if removed := [path for path, gone in ((HOOK, hook), (UNIT, unit == UNIT)) if gone]:
        lines.append(f"{'Would remove' if dry_run else 'Removed'} {' and '.join(removed)}.")
    if unit:
        lines.append(f"{'Would stop and disable' if dry_run else 'Stopped and disabled'} the daemon.")
    last = "Pins stay until `vnuioa undo`." if lines else "Nothing is installed."
    return Result(bool(lines), None, None, [*lines, last])


def _release_holds(context: typer.Context, config: str | None, *, quiet: bool) -> None:
    try:
        settings = settings_from(context, config)
    except BadInput as error:
        warn(f"{error}; looking for holds in the default directories")
        settings = Settings()
    holds, ledger = DiskHolds(settings), Ledger(settings)
    for outcome in holds.release_each(holds.uuids()):
        (say if outcome.ok and not quiet else warn)(f"{outcome.vm}: {outcome.detail}")
    for uuid in ledger.uuids():
        ledger.close(uuid)
