"""The guest's network interfaces and their interrupts."""

import os

from vnuioa.host.kernel_files import entries, numbered, read_int

NET = "/sys/class/net"
_ARPHRD_LOOPBACK = 772


def interface_names(chosen: tuple[str, ...] | None, root: str = "") -> list[str]:
    """Those of the chosen that exist. None chooses all but the loopback."""
    kinds = {name: read_int(f"{root}{NET}/{name}/type") for name in sorted(entries(root + NET))}
    if chosen is None:
        return [name for name, kind in kinds.items() if kind not in (None, _ARPHRD_LOOPBACK)]
    return [name for name, kind in kinds.items() if kind is not None and name in chosen]


def has_device(name: str, root: str = "") -> bool:
    return os.path.islink(f"{root}{NET}/{name}/device")


def lowers(name: str, root: str = "") -> list[str]:
    """The interfaces directly below a bridge, a bond, a VLAN or a failover master."""
    return _linked(name, "lower_", root)


def uppers(name: str, root: str = "") -> list[str]:
    return _linked(name, "upper_", root)


def _linked(name: str, prefix: str, root: str) -> list[str]:
    return [entry.removeprefix(prefix) for entry in entries(f"{root}{NET}/{name}") if entry.startswith(prefix)]


def interface_irqs(name: str, root: str = "") -> list[int]:
    """Of the interface's own device. A virtio device lies one level below its PCI function."""
    device = f"{root}{NET}/{name}/device"
    if has_device(name, root):
        for directory in (device, f"{device}/.."):
            if irqs := numbered(f"{directory}/msi_irqs") or list(filter(None, [read_int(f"{directory}/irq")])):
                return irqs
    return []
