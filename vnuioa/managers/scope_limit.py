"""Confines a guest's systemd scope to some CPUs before it exists, so that its first touch allocates beside them."""

import os
import re
from contextlib import suppress

from msgspec import Struct

from vnuioa.errors import Failure
from vnuioa.files import remove_file, replace_file
from vnuioa.host.kernel_files import entries, read_text
from vnuioa.model.cpusets import CpuSet, format_list

UNITS = "/run/systemd/system"
# The hook's shell script knows these names too.
DROP_INS = ("50-vnuioa.conf", "zz-vnuioa.conf")
OWNER = "vnuioa-guest"  # beside the drop-in: the CPUs to go back to, and the guest's name
MACHINE_NAME_MAX = 64
SYSTEMCTL_S = 30
_ALLOWED = re.compile(r"^[ \t]*(AllowedCPUs|AllowedMemoryNodes)[ \t]*=(.*)", re.MULTILINE)


def scope_name(domain_id: int, name: str) -> str:
    """As libvirt derives it for systemd-machined."""
    machine = f"qemu-{domain_id}-"
    for char in name:
        separator = char in ".-" and machine[-1] not in ".-"
        if len(machine) < MACHINE_NAME_MAX and (separator or (char.isascii() and char.isalnum())):
            machine += char
    return "machine-" + machine.rstrip(".-").replace("-", "\\x2d") + ".scope"


class ScopeLimit(Struct, frozen=True):
    scope: str
    units: str = UNITS
    fence: str = ""  # the operator's own limit on the scope, which comes back when ours is lifted

    @property
    def _directory(self) -> str:
        return f"{self.units}/{self.scope}.d"

    def is_imposed(self) -> bool:
        return any(os.path.exists(f"{self._directory}/{name}") for name in DROP_INS)

    def operators_settings(self) -> dict[str, str]:
        """The AllowedCPUs and AllowedMemoryNodes that other drop-ins give this scope, merged as systemd does."""
        files: dict[str, str] = {}
        for units in _unit_path(self.units):
            for directory in (f"{units}/{name}.d" for name in (self.scope, "machine-.scope", "scope")):
                for name in entries(directory):
                    if name.endswith(".conf") and name not in DROP_INS:
                        files.setdefault(name, f"{directory}/{name}")
        settings: dict[str, str] = {}
        for _, path in sorted(files.items()):
            for key, value in _ALLOWED.findall((read_text(path) or "").replace("\\\n", " ")):
                items = value.replace(",", " ").replace('"', " ").split()
                settings[key] = ",".join(filter(None, [settings.get(key), *items])) if items else ""
        return settings

    def impose(self, cpus: CpuSet, guest: str) -> None:
        # Only CPUs: with AllowedMemoryNodes a full node would kill the guest rather than spill.
        if os.path.isdir(self.units):
            replace_file(f"{self._directory}/{OWNER}", f"{self.fence}\n{guest}\n".encode())
            # systemd adds up what drop-ins allow, so beside the operator's ours must come last, and start afresh.
            drop_in = f"{self._directory}/{DROP_INS[bool(self.fence)]}"
            replace_file(drop_in, f"[Scope]\nAllowedCPUs=\nAllowedCPUs={format_list(cpus)}\n".encode())

    def discard(self) -> None:
        """Enough for a scope that does not exist."""
        for name in (*DROP_INS, OWNER):
            remove_file(f"{self._directory}/{name}")
        with suppress(OSError):
            os.rmdir(self._directory)

    def lift(self) -> None:
        if self.is_imposed() and os.path.lexists(f"{os.path.dirname(self.units)}/transient/{self.scope}"):
            import subprocess

            # An empty value would leave the cgroup's cpuset as it is.
            cpus = self.fence or (read_text("/sys/devices/system/cpu/possible") or "").strip()
            command = ["systemctl", "set-property", "--runtime", "--", self.scope, f"AllowedCPUs={cpus}"]
            try:
                subprocess.run(command, capture_output=True, timeout=SYSTEMCTL_S, check=True)
            except (OSError, subprocess.SubprocessError) as error:
                raise Failure(f"cannot lift the CPU limit of {self.scope}: {error}") from error
        self.discard()


def _unit_path(runtime: str) -> list[str]:
    """Where systemd looks for drop-ins. Of two with one name, the first counts."""
    run = os.path.dirname(runtime)
    first = ["/etc/systemd/system.control", f"{runtime}.control", f"{run}/generator.early", "/etc/systemd/system"]
    last = ["/usr/local/lib/systemd/system", "/usr/lib/systemd/system", f"{run}/generator.late"]
    return [*first, runtime, f"{run}/generator", *last]
