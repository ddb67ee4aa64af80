"""Whether SELinux lets libvirt run a file. libvirt fails every start while it has a hook that it cannot run."""

import os
from contextlib import suppress

from vnuioa.host.kernel_files import numbered, read_int, read_text

MOUNT = "/sys/fs/selinux"
_DAEMONS = ("virtqemud\n", "libvirtd\n")
_PERMISSIVE_DOMAIN = 1


def is_enforcing(root: str = "") -> bool:
    return (read_text(f"{root}{MOUNT}/enforce") or "").strip() == "1"


def why_libvirt_cannot_run(path: str, root: str = "") -> str | None:
    """A file that does not exist yet is judged by the label that it would inherit. None also if that is not known."""
    if not is_enforcing(root):
        return None
    while not os.path.exists(root + path):
        path = os.path.dirname(path)
    daemons = (pid for pid in numbered(f"{root}/proc") if read_text(f"{root}/proc/{pid}/comm") in _DAEMONS)
    domains = ((read_text(f"{root}/proc/{pid}/attr/current") or "").strip("\0\n ") for pid in daemons)
    with suppress(OSError):
        label = os.getxattr(root + path, "security.selinux").decode().rstrip("\0")
        # Any user can give a process that name, and sessions have daemons of their own.
        for domain in (domain for domain in domains if ":system_r:" in domain):
            if not _may_execute(root, domain, label):
                return f"SELinux forbids libvirt ({domain.split(':')[2]}) to run a file labelled {label.split(':')[2]}"
    return None


def _may_execute(root: str, domain: str, label: str) -> bool:
    """Asks the policy, which logs no denial."""
    kind = f"{root}{MOUNT}/class/file"
    with open(f"{root}{MOUNT}/access", "r+b", buffering=0) as access:
        access.write(f"{domain} {label} {read_int(f'{kind}/index')}".encode())
        allowed, *_, flags = (int(word, 16) for word in access.read(256).split())
    return bool(allowed >> ((read_int(f"{kind}/perms/execute") or 1) - 1) & 1 or flags & _PERMISSIVE_DOMAIN)
