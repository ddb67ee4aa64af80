"""Everything that the roles need to know of a host, in one round trip."""

from __future__ import annotations

import glob
import os
import re
import time
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.command import CommandFailed
from ..module_utils.packages import CACHE, kept_files, packages_of
from ..module_utils.units import read_unit

DOCUMENTATION = """
module: installation
short_description: Read what a host has of vNUIOA
description: Changes nothing, and needs nothing of vNUIOA on the host.
author: The vNUIOA project
options:
  package:
    description: Which package to look for, with its configuration and its services.
    type: str
    choices: [vnuioa, vnuioa-agent]
    default: vnuioa
"""

EXAMPLES = """
- name: Read what the host has
  vnuioa.vnuioa.installation:
  register: found
"""

RETURN = """
manager: {description: apt or dnf., type: str, returned: success}
version: {description: The installed version or null., type: str, returned: success}
purgeable: {description: Whether the package manager has anything of the package., type: bool, returned: success}
kept: {description: "The path, version and checksum of each package file copied here.", type: list, returned: success}
cache: {description: The directory of those files or null., type: str, returned: success}
way_back: {description: Whether the installed version could be installed again., type: bool, returned: success}
config: {description: The text of the configuration or null., type: str, returned: success}
units: {description: Whether each service is running and enabled., type: dict, returned: success}
nodes: {description: The number of NUMA nodes., type: int, returned: success}
l3_domains: {description: The number of L3 caches., type: int, returned: success}
mode: {description: The configured mode., type: str, returned: for vnuioa}
hook: {description: Whether the libvirt hook or Proxmox's start unit is in place., type: bool, returned: for vnuioa}
libvirt: {description: Whether the host has libvirt., type: bool, returned: for vnuioa}
bindings: {description: Whether it has libvirt's Python bindings., type: bool, returned: for vnuioa}
unpackaged: {description: Whether vNUIOA was set up here without a package., type: bool, returned: for vnuioa}
time: {description: The host's clock in seconds since the epoch., type: float, returned: success}
"""

CONFIGS = {"vnuioa": "/etc/vnuioa/config.toml", "vnuioa-agent": "/etc/default/vnuioa-agent"}
UNITS = {"vnuioa": ["vnuioa"], "vnuioa-agent": ["vnuioa-agent", "vnuioa-echo"]}
HOOKS = ("/etc/libvirt/hooks/qemu.d/vnuioa", "/etc/systemd/system/vnuioa-start@.service")
BINDINGS = "/usr/lib*/python3*/*-packages/libvirt.py"
LIBVIRT = ("/run/libvirt", "/etc/libvirt/qemu.conf", "/etc/kolla/nova-libvirt")
UNPACKAGED_UNIT = "/etc/systemd/system/vnuioa.service"


def read_text(path: str) -> str | None:
    try:
        with open(path, encoding="utf-8", newline="") as file:
            return file.read()
    except FileNotFoundError:
        return None


def mode_of(config: str | None) -> str:
    """The host's Python may have no TOML parser."""
    found = re.search(r"""^\s*["']?mode["']?\s*=\s*["']([a-z-]+)""", config or "", re.MULTILINE)
    return found[1] if found else "observe"


def read_installation(module: AnsibleModule, name: str) -> dict[str, Any]:
    packages = packages_of(module)
    version, purgeable = packages.installed(name)
    kept, cache = kept_files(module, packages, name), CACHE.format(name)
    found = {
        "time": time.time(),
        "manager": packages.manager,
        "version": version,
        "purgeable": purgeable,
        "kept": kept,
        "cache": cache if os.path.isdir(cache) else None,
        "way_back": not version or any(file["version"] == version for file in kept) or packages.offers(name, version),
        "config": read_text(CONFIGS[name]),
        "units": {unit: read_unit(module, unit) for unit in UNITS[name]},
        # A kernel without NUMA support lists none.
        "nodes": len(glob.glob("/sys/devices/system/node/node[0-9]*")) or 1,
        "l3_domains": len({*map(read_text, glob.glob("/sys/devices/system/cpu/cpu*/cache/index3/shared_cpu_list"))}),
    }
    if name == "vnuioa":
        hook = any(map(os.path.lexists, HOOKS))
        unpackaged = not purgeable and (hook or os.path.isfile(UNPACKAGED_UNIT))
        found.update(mode=mode_of(found["config"]), hook=hook, unpackaged=unpackaged)
        found.update(libvirt=any(map(os.path.exists, LIBVIRT)), bindings=bool(glob.glob(BINDINGS)))
    return found


def main() -> None:
    arguments = {"package": {"choices": list(CONFIGS), "default": "vnuioa"}}
    module = AnsibleModule(arguments, supports_check_mode=True)
    try:
        module.exit_json(changed=False, **read_installation(module, module.params["package"]))
    except (CommandFailed, OSError, UnicodeDecodeError) as error:
        module.fail_json(msg=str(error))


if __name__ == "__main__":
    main()
