"""The <devices> of a domain: its interfaces, its disks, and whatever is passed through to it."""

import re
from collections.abc import Callable
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from vnuioa.errors import Failure
from vnuioa.host.pci import is_variant_driver
from vnuioa.model.agent_report import CHANNEL_NAME
from vnuioa.model.definition import Attach, Disk, Interface
from vnuioa.sources.libvirt.domain_numbers import number

_SOURCES = ("bridge", "dev", "path")


def interfaces(domain: Element, weight_of: Callable[[str | None], float]) -> tuple[Interface, ...]:
    found, cells = [], cells_of_buses(domain)
    for device in (*domain.iterfind("devices/interface"), *domain.iterfind("devices/hostdev[@type='pci']")):
        # In a status file, <actual> says what a libvirt network turned out to be.
        actual = device.find("actual")
        actual = device if actual is None else actual
        kind = actual.get("type", "")
        attach: Attach = "vf" if kind in ("hostdev", "pci") else "vdpa" if kind == "vdpa" else "virtio"
        found.append(
            Interface(
                attach=attach,
                kind=kind,
                mac=attribute(device, "mac", "address"),
                alias=attribute(device, "alias", "name"),
                pci=_pci_address(actual) if attach == "vf" else None,
                source=next(filter(None, (attribute(actual, "source", key) for key in _SOURCES)), None),
                tap=attribute(device, "target", "dev"),
                standby=attribute(device, "teaming", "type") == "persistent",
                standby_alias=attribute(device, "teaming", "persistent"),
                link_down=attribute(device, "link", "state") == "down",
                weight=weight_of(attribute(device, "mac", "address")),
                migratable=attach == "vf" and is_variant_driver(attribute(device, "driver", "model")),
                backend=attribute(device, "backend", "type"),
                cell=cells.get(guest_bus(device)) if cells else None,
            )
        )
    # A VF from a pool can be listed twice: as its interface, and as the hostdev that libvirt made of it.
    owned = {interface.pci for interface in found if interface.kind == "hostdev"}
    return tuple(interface for interface in found if interface.kind != "pci" or interface.pci not in owned)


def host_side(device: Element) -> str:
    """For any device, what `Interface.host_side` is for an interface."""
    alone = Element("domain")
    ElementTree.SubElement(alone, "devices").append(device)
    return next((each.host_side for each in interfaces(alone, lambda _: 1)), "") or next(iter(mdevs(alone)), "")


def agent_channel(domain: Element) -> str | None:
    for channel in domain.iterfind("devices/channel[@type='unix']"):
        if attribute(channel, "target", "name") == CHANNEL_NAME and attribute(channel, "source", "mode") != "connect":
            return attribute(channel, "source", "path")
    return None


def has_other_pinning_device(domain: Element) -> bool:
    paths = ("hostdev[@type='mdev']", "disk[@type='nvme']", "disk[@type='vhostvdpa']")
    return any(domain.find(f"devices/{path}") is not None for path in paths)


def disks(domain: Element) -> tuple[Disk, ...]:
    return tuple(filter(None, map(_disk, domain.iterfind("devices/disk"))))


def nvme_drives(domain: Element) -> tuple[str, ...]:
    return tuple(filter(None, map(_pci_address, domain.iterfind("devices/disk[@type='nvme']"))))


def _disk(disk: Element) -> Disk | None:
    source, target = disk.find("source"), attribute(disk, "target", "dev")
    if source is None or not target or disk.get("device") in ("cdrom", "floppy"):
        return None
    if disk.get("type") != "network":
        return Disk(target, file=source.get("file")) if source.get("file") else None
    if source.find("host[@transport='unix']") is not None:
        return None
    servers = tuple(name for host in source.iterfind("host") if (name := host.get("name", "").strip("[] ")))
    return Disk(target, protocol=source.get("protocol", "network"), servers=servers)


def mdevs(domain: Element) -> tuple[str, ...]:
    """They become part of a path, so each must be a UUID and nothing else."""
    addresses = domain.iterfind("devices/hostdev[@type='mdev']/source/address")
    names = (address.get("uuid", "").strip().lower() for address in addresses)
    return tuple(name for name in names if re.fullmatch(r"[0-9a-f-]{36}", name))


def attribute(element: Element, path: str, name: str) -> str | None:
    child = element.find(path)
    return None if child is None else child.get(name)


def _pci_address(device: Element) -> str | None:
    address = device.find("source/address")
    if address is None or address.get("type", "pci") != "pci":
        return None
    domain, bus, slot, function = (address_part(address, name) for name in ("domain", "bus", "slot", "function"))
    return f"{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"


def address_part(address: Element, name: str) -> int:
    text = address.get(name, "0").strip().lower()
    try:
        return int(text, 16 if text.startswith("0x") else 8 if text.startswith("0") else 10)
    except ValueError:
        raise ValueError(f"a PCI address has {text[:40]!r} as its {name}") from None


def guest_bus(device: Element) -> int:
    """The index of the controller that it is plugged into. 0 is the root, and stands for any that libvirt chooses."""
    address = device.find("address[@type='pci']")
    return 0 if address is None else address_part(address, "bus")


def cells_of_buses(domain: Element) -> dict[int, int]:
    """By a controller's index, the cell of the expander bus that it is, or hangs from."""
    if domain.find("devices/controller/target/node") is None:
        return {}
    controllers = domain.iterfind("devices/controller[@type='pci'][@index]")
    indexed = {number(controller.get("index"), "a controller's index"): controller for controller in controllers}
    cells = {}
    for index, controller in sorted(indexed.items()):  # libvirt wants a parent's index to be the lower
        if (cell := controller.findtext("target/node")) is not None:
            cells[index] = number(cell, "an expander bus's <node>")
        elif guest_bus(controller) in cells:
            cells[index] = cells[guest_bus(controller)]
    return cells


def device_xml(text: str, interface: Interface) -> str:
    """The element of a domain that defines this passed-through function, ready to be plugged in again."""
    for device in ElementTree.fromstring(text).iterfind("devices/*"):
        by_mac = interface.mac and attribute(device, "mac", "address") == interface.mac
        by_address = not interface.mac and device.tag == "hostdev" and _pci_address(device) == interface.pci
        if (by_mac and attribute(device, "teaming", "type") != "persistent") or by_address:
            return ElementTree.tostring(device, encoding="unicode").strip()
    raise Failure(f"{interface.pci} is not in the guest's XML")
