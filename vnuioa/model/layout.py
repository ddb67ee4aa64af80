"""How a guest would best be defined for one host."""

from typing import NamedTuple

from msgspec import Struct

from vnuioa.model.cpusets import CpuSet
from vnuioa.model.definition import Cell, Definition


class Tunable(NamedTuple):
    definition: Definition  # with every vCPU that it can have, and with cells only if they must stay as they are
    iothreads: tuple[int, ...]


class GuestLayout(Struct, frozen=True):
    cells: tuple[Cell, ...]
    nodes: dict[int, int]  # the host's, by the cell's id
    distances: dict[int, dict[int, int]]  # between those nodes
    threads_per_core: int
    pins: dict[str, CpuSet]  # by thread group
    device_cells: dict[str, int]  # by `Interface.host_side`, or a mediated device's UUID
    warnings: tuple[str, ...]
