"""Confines a guest's systemd scope to some CPUs before it exists, so that its first touch allocates beside them."""

import os
from contextlib import suppress

from msgspec import Struct

from vnuioa.errors import Failure
from vnuioa.files import remove_file, replace_file
from vnuioa.host.kernel_files import entries, read_text
from vnuioa.model.cpusets import CpuSet, format_list

UNITS = "/run/systemd/system"
DROP_IN = "50-vnuioa.conf"  # the hook's shell script knows this name too
MACHINE_NAME_MAX = 64
SYSTEMCTL_S = 10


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

    @property
    def _directory(self) -> str:
        return f"{self.units}/{self.scope}.d"

    def is_imposed(self) -> bool:
        return os.path.exists(f"{self._directory}/{DROP_IN}")

    def someone_elses(self) -> bool:
        """Whether the operator limits this scope too. Lifting our limit would then lift theirs."""
        directories = (self._directory, f"/etc/systemd/system/{self.scope}.d")
        files = (f"{directory}/{name}" for directory in directories for name in entries(directory) if name != DROP_IN)
        return any("Allowed" in (read_text(file) or "") for file in files)

    def impose(self, cpus: CpuSet) -> None:
        # Only CPUs: with AllowedMemoryNodes a full node would kill the guest rather than spill.
        if os.path.isdir(self.units):
            replace_file(f"{self._directory}/{DROP_IN}", f"[Scope]\nAllowedCPUs={format_list(cpus)}\n".encode())

    def discard(self) -> None:
        """Enough for a scope that does not exist."""
        remove_file(f"{self._directory}/{DROP_IN}")
        with suppress(OSError):
            os.rmdir(self._directory)

    def lift(self) -> None:
        if not self.is_imposed():
            return
        if os.path.lexists(f"{os.path.dirname(self.units)}/transient/{self.scope}"):
            import subprocess

            # An empty value would leave the cgroup's cpuset as it is.
            everything = (read_text("/sys/devices/system/cpu/possible") or "").strip()
            command = ["systemctl", "set-property", "--runtime", "--", self.scope, f"AllowedCPUs={everything}"]
            try:
                subprocess.run(command, capture_output=True, timeout=SYSTEMCTL_S, check=True)
            except (OSError, subprocess.SubprocessError) as error:
                raise Failure(f"cannot lift the CPU limit of {self.scope}: {error}") from error
        self.discard()
