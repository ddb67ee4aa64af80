"""The drives, HBAs and GPUs that are passed through to a guest."""

import os
from typing import Literal

from vnuioa.host import pci
from vnuioa.model.definition import Definition
from vnuioa.model.reading import PassedDevice

# By PCI class or subclass: mass storage, Fibre Channel, display, processing accelerator.
_KINDS: dict[str, Literal["disk", "gpu"]] = {"01": "disk", "0c04": "disk", "03": "gpu", "12": "gpu"}


def read_passed_devices(root: str, definition: Definition) -> tuple[PassedDevice, ...]:
    """A mediated device counts as its parent. Other functions, such as a GPU's audio, move too little to count."""
    addresses = [
        *(interface.pci for interface in definition.interfaces if interface.kind == "pci"),
        *definition.nvme_drives,
        *(pci.function_above(os.path.realpath(f"{root}/sys/bus/mdev/devices/{name}")) for name in definition.mdevs),
    ]
    devices, cells = [], {interface.pci: interface.cell for interface in definition.interfaces}
    for address in dict.fromkeys(filter(None, addresses)):
        code = f"{pci.read_class(root, address):06x}"
        if kind := _KINDS.get(code[:4]) or _KINDS.get(code[:2]):
            devices.append(PassedDevice(address, pci.node_of(root, address), kind, cells.get(address)))
    return tuple(devices)
