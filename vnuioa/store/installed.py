"""Where `setup` installs the hook and the units, and the handshake by which it proves that the hook runs.

The *probe* is a tiny guest that `setup` starts, only to see whether it is placed.
"""

import os

from vnuioa.files import remove_file
from vnuioa.model.settings import Settings

HOOK = "/etc/libvirt/hooks/qemu.d/vnuioa"
UNIT = "/etc/systemd/system/vnuioa.service"
START_UNIT = "/etc/systemd/system/vnuioa-start@.service"  # on Proxmox, in place of the hook
PROBE_VMID = 99  # Proxmox's own guests begin at 100
PACKAGED_UNIT = "/usr/lib/systemd/system/vnuioa.service"
PACKAGED_PREFIX = "/usr/lib/vnuioa"  # `sys.prefix` of the distribution packages
# Ends a sentence that tells the operator what a missing hook costs.
WITHOUT_HOOK = (
    "guests are not placed as they start, and one with a VF keeps whatever node its RAM lands on; "
    "the daemon still moves the others"
)


def probe_path(settings: Settings, uuid: str) -> str:
    """Returns the file that marks this UUID as the probe's. `setup` creates it, and the hook removes it."""
    return f"{settings.runtime_dir}/probe-{uuid}"


def is_probe(settings: Settings, uuid: str) -> bool:
    """Says whether `setup` is waiting for the hook to see a guest with this UUID."""
    return os.path.exists(probe_path(settings, uuid))


def acknowledge_probe(settings: Settings, uuid: str) -> None:
    """Tells `setup` that the hook has run for its probe."""
    remove_file(probe_path(settings, uuid))
