"""The interrupts of the host's NICs and of guests' VFs."""

from typing import Literal

from msgspec import Struct

from vnuioa.model.cpusets import NO_CPUS, CpuSet, parse_list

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


class IrqLimits(Struct, frozen=True, omit_defaults=True):
    """What the operator, irqbalance and the past ask of the plan. Each text is a reason."""

    standstill: str | None = None  # for the whole host
    stuck: dict[int, str] = {}  # interrupts that stay as they are
    foreign: dict[int, str] = {}  # interrupts that are not ours to set
    banned_cpus: CpuSet = NO_CPUS
    full_cpus: CpuSet = NO_CPUS  # out of vectors: they keep what they have, and take no more
    irqbalance: tuple[int, int] | None = None  # the pid and the start time of the one whose bans these are

    def __or__(self, other: "IrqLimits") -> "IrqLimits":
        """Where both give a reason, the other's counts."""
        return IrqLimits(
            other.standstill or self.standstill,
            self.stuck | other.stuck,
            self.foreign | other.foreign,
            self.banned_cpus | other.banned_cpus,
            self.full_cpus | other.full_cpus,
        )
