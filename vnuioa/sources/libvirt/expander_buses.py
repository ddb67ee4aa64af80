"""Puts each device behind an expander bus of its cell, which is how a guest learns a device's node."""

from collections.abc import Iterator, Mapping

from vnuioa.sources.libvirt import domain_devices as devices
from vnuioa.sources.libvirt.domain_devices import address_part, attribute, cells_of_buses, guest_bus
from vnuioa.sources.libvirt.domain_numbers import number
from vnuioa.sources.libvirt.xml_text import Tag

BUSES, SLOTS = 256, 32
SPARE_PORTS = 7  # bus numbers for later devices
EXPRESS_MODELS = ("virtio", "virtio-non-transitional", "e1000e", "igb")


def attach_to_cells(domain: Tag, device_cells: Mapping[str, int]) -> Iterator[str]:
    """Yields what the guest will notice."""
    machine, arch = attribute(domain, "os/type", "machine") or "pc", attribute(domain, "os/type", "arch") or "x86_64"
    express, now = "q35" in machine, cells_of_buses(domain)
    slots: dict[int, list[list[tuple[str, Tag]]]] = {}
    for functions in _slots(domain):
        cell = next((device_cells[key] for key, _ in functions if key in device_cells), None)
        plugs = all(_fits_root_port(device) or not express for _, device in functions)
        if cell is not None and plugs and now.get(guest_bus(functions[0][1])) != cell:
            slots.setdefault(cell, []).append(functions)
    if slots and not (arch in ("x86_64", "i686") and (express or machine.startswith("pc"))):
        yield f"The machine type {machine} gets no expander bus, so the guest will not see its devices' cells."
        return
    for cell, moving in sorted(slots.items()):
        bus = _expander(domain, cell, len(moving), express=express)
        for functions in moving:
            index, slot = bus, _free_slot(domain, bus)
            if express:
                index, port = _add_controller(domain, "pcie-root-port")
                _plug(port, bus, slot)
            for key, device in functions:
                before = _address(device)
                _plug(device, index, 0 if express else slot)
                yield (
                    f"The PCI address of {key or device.tag} changes from {before} to {_address(device)}, on cell "
                    f"{cell}. The guest may give it another name, and Windows will install it anew."
                )


def _slots(domain: Tag) -> list[list[tuple[str, Tag]]]:
    """Devices, by what they lead to on the host. The functions of one of the guest's slots can only move together."""
    slots: dict[object, list[tuple[str, Tag]]] = {}
    for device in domain.all("devices/*"):
        address = device.find("address")
        if address is None or address.get("type") == "pci":
            bus = guest_bus(device)
            slot = address is not None and address_part(address, "slot")
            slots.setdefault((bus, slot) if bus or slot else device, []).append((devices.host_side(device), device))
    return [*slots.values()]


def _fits_root_port(device: Tag) -> bool:
    emulated = device.tag == "interface" and device.get("type") not in ("hostdev", "vdpa")
    return not emulated or attribute(device, "model", "type") in EXPRESS_MODELS


def _expander(domain: Tag, cell: int, ports: int, *, express: bool) -> int:
    """The index of one that has bus numbers left for so many more devices. They are handed out downwards."""
    buses = {
        number(target.get("busNr"), "busNr"): controller
        for controller in domain.all("devices/controller[@index]")
        for target in controller.all("target[@busNr]")
    }
    for first, controller in buses.items():
        index = number(controller.get("index"), "a controller's index")
        used = sum(guest_bus(device) == index for device in domain.all("devices/*")) + ports
        room = min((other for other in buses if other > first), default=BUSES) - first - 1 if express else SLOTS
        if (controller.findtext("target/node") or "").strip() == str(cell) and used <= min(room, SLOTS):
            return index
    first = min(buses, default=BUSES) - (1 + ports + SPARE_PORTS if express else 2)
    if first <= len(domain.all("devices/controller")) + len(domain.all("devices/*")) or ports > SLOTS:
        raise ValueError(f"there are too few PCI bus numbers for the devices of cell {cell}")
    index, controller = _add_controller(domain, "pcie-expander-bus" if express else "pci-expander-bus")
    controller.add("target", busNr=first).add("node", text=cell)
    return index


def _add_controller(domain: Tag, model: str) -> tuple[int, Tag]:
    """Above every index in use, also those that libvirt will give to controllers that have none."""
    parent, controllers = domain.child("devices"), domain.all("devices/controller[@type='pci']")
    indexes = [number(each.get("index"), "a controller's index") for each in controllers if each.get("index")]
    roots = any(each.get("model", "").endswith("-root") for each in controllers)
    index = max(len(controllers) - roots, *indexes, *[guest_bus(each) for each in parent], 0) + 1
    return index, parent.add(
        "controller", controllers[-1] if controllers else None, type="pci", index=index, model=model
    )


def _free_slot(domain: Tag, bus: int) -> int:
    addresses = domain.all("devices/*/address[@type='pci']")
    used = {address_part(each, "slot") for each in addresses if address_part(each, "bus") == bus}
    return next(slot for slot in range(SLOTS) if slot not in used)


def _plug(device: Tag, bus: int, slot: int) -> None:
    address = device.child("address", type="pci")
    address.put(domain="0x0000", bus=f"{bus:#04x}", slot=f"{slot:#04x}", function=address.get("function", "0x0"))


def _address(device: Tag) -> str:
    address = device.find("address")
    if address is None or not address.get("slot"):
        return "libvirt's choice"
    return "{:02x}:{:02x}.{:x}".format(*(address_part(address, name) for name in ("bus", "slot", "function")))
