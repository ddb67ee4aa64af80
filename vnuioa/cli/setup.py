"""`setup`: installs the hook and the unit, or takes them away."""

from typing import Annotated

import typer

from vnuioa.cli.live import require_root
from vnuioa.cli.options import Config, config_path, settings_from
from vnuioa.cli.output import say, warn
from vnuioa.host.hypervisor import Hypervisor
from vnuioa.managers import installer
from vnuioa.managers.disk_holds import DiskHolds
from vnuioa.managers.installation import HOOK, UNIT
from vnuioa.managers.ledger import Ledger


def setup(
    context: typer.Context,
    remove: Annotated[bool, typer.Option("--remove", help="Take the hook and the unit away.")] = False,
    config: Config = None,
) -> None:
    """Install the libvirt hook and the systemd unit. Does not start the daemon."""
    require_root("install or remove the hook")
    if remove:
        # Before the configuration is read: a broken one must not keep the hook in place.
        removed = [path for path, gone in ((HOOK, installer.remove_hook()), (UNIT, installer.remove_unit())) if gone]
        say(f"Removed {' and '.join(removed)}. Pins stay until `vnuioa undo`." if removed else "Nothing is installed.")
        settings = settings_from(context, config)
        holds, ledger = DiskHolds(settings), Ledger(settings)
        for outcome in holds.release_each(holds.uuids()):
            (say if outcome.ok else warn)(f"{outcome.vm}: {outcome.detail}")
        for uuid in ledger.uuids():
            ledger.close(uuid)
        return
    settings, path = settings_from(context, config), config_path(context, config) or ""
    hypervisor = Hypervisor(settings.libvirt_uri)
    hypervisor.active_uuids()  # with no libvirt, install nothing
    if installer.install_unit(path):
        say(f"Installed {UNIT}. `systemctl enable --now vnuioa` starts the daemon.")
    else:
        say("This host does not run systemd: start `vnuioa run` yourself. The hook cannot place RAM that a VF pins.")
    installer.install_hook(settings, path, hypervisor)
    say(f"Installed {HOOK}, and saw libvirt run it. The mode is {settings.mode}.")
