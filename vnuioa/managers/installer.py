"""Installs and removes the libvirt hook and the systemd unit."""

import os
import shlex
import subprocess
import sys
import uuid
from contextlib import suppress
from importlib.resources import files

from vnuioa.errors import Failure
from vnuioa.files import remove_file, replace_file
from vnuioa.host.hypervisor import Hypervisor
from vnuioa.managers.installation import HOOK, UNIT, WITHOUT_HOOK, probe_path
from vnuioa.managers.scope_limit import UNITS
from vnuioa.model.settings import FREE_CACHE_MAX_S, Settings

LIBVIRT_UNITS = ("virtqemud.service", "libvirtd.service")
HOOK_DEADLINE_S = FREE_CACHE_MAX_S + 15
PROBE_ATTEMPTS = 3


def hook_script(
    config: str, *, python: str = sys.executable, units: str = UNITS, deadline: int = HOOK_DEADLINE_S
) -> str:
    values = {"PYTHON": python, "CONFIG": config, "UNITS": units, "DEADLINE": str(deadline)}
    lines = files("vnuioa").joinpath("data/hook").read_text().splitlines(keepends=True)
    settings = {f"{key.lower()}=@{key}@\n": f"{key.lower()}={shlex.quote(value)}\n" for key, value in values.items()}
    return "".join(settings.get(line, line) for line in lines)


def unit_file(config: str) -> str:
    def quoted(word: str) -> str:
        for char, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%"), ("$", "$$")):
            word = word.replace(char, escaped)
        return f'"{word}"'

    command = f"{quoted(sys.executable)} -I -m vnuioa" + (f" --config {quoted(config)}" if config else "")
    return files("vnuioa").joinpath("data/vnuioa.service").read_text().replace("@VNUIOA@", command)


def _systemctl(*arguments: str) -> bool:
    try:
        return subprocess.run(["systemctl", *arguments], capture_output=True, timeout=120, check=False).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def _reload_libvirt() -> None:
    """libvirt looks for hooks when it starts and on SIGHUP. One that is not running needs neither."""
    for unit in LIBVIRT_UNITS:
        if _systemctl("is-active", "--quiet", unit):
            _systemctl("reload", unit)


def install_unit(config: str) -> bool:
    """False on a host without systemd."""
    if not os.path.isdir(UNITS):
        return False
    replace_file(UNIT, unit_file(config).encode())
    _systemctl("daemon-reload")
    return True


def install_hook(settings: Settings, config: str, hypervisor: Hypervisor) -> None:
    """Raises Failure, with the hook taken away again, unless libvirt has been seen to run it."""
    try:
        # Drafted outside qemu.d, where libvirt would run it too.
        replace_file(HOOK, hook_script(config).encode(), mode=0o755, draft_in=os.path.dirname(os.path.dirname(HOOK)))
        _reload_libvirt()
        # A reload is only a signal, so the first probe can come too early.
        if not any(_probe(settings, hypervisor) for _ in range(PROBE_ATTEMPTS)):
            raise Failure(
                f"libvirt did not get to run {sys.executable}; AppArmor or SELinux may forbid it, "
                "libvirt may need a restart, or it may run in a container"
            )
    except BaseException as error:
        with suppress(OSError):
            remove_hook()
        if isinstance(error, Failure | OSError):
            raise Failure(f"the hook is not installed: {error}. Without it {WITHOUT_HOOK}") from error
        raise


def _probe(settings: Settings, hypervisor: Hypervisor) -> bool:
    identity = str(uuid.uuid4())
    xml = f"""<domain type='kvm'><name>vnuioa-probe-{identity[:8]}</name><uuid>{identity}</uuid>
        <memory unit='MiB'>32</memory><os><type>hvm</type></os>
        <devices><controller type='usb' model='none'/><memballoon model='none'/></devices></domain>"""
    replace_file(path := probe_path(settings, identity), b"")
    try:
        hypervisor.start_and_destroy(xml)
        return not os.path.exists(path)
    finally:
        remove_file(path)


def remove_hook() -> bool:
    there = os.path.lexists(HOOK)
    if there:
        remove_file(HOOK)
        _reload_libvirt()
    return there


def remove_unit() -> bool:
    there = os.path.lexists(UNIT)
    if there:
        _systemctl("disable", "--now", os.path.basename(UNIT))
        remove_file(UNIT)
        _systemctl("daemon-reload")
    return there
