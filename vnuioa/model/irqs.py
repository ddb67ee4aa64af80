"""The interrupts of the host's NICs and of guests' VFs."""

from typing import Literal

from msgspec import Struct

from vnuioa.model.cpusets import CpuSet, parse_list

IrqKind = Literal["queue", "control", "vf"]


class Irq(Struct, frozen=True):
    number: int
    name: str
    pci: str
    kind: IrqKind
    owner: str  # a device's name, or for a VF its guest's UUID
    affinity: str  # as the kernel lists it, which is far smaller to publish than a set
    per_s: float | None = None  # posted interrupts are not counted, so 0 does not mean idle

    @property
    def cpus(self) -> CpuSet:
        return parse_list(self.affinity)
