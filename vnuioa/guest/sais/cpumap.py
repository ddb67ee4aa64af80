"""Keeps the map of CPUs that XDP may redirect to in step with hotplug."""

import os

from vnuioa.guest.sais.libbpf import Map
from vnuioa.host.kernel_files import read_cpus

_QUEUE_PACKETS = 8192


class CpuMap:
    def __init__(self, cpus: Map, root: str = "") -> None:
        self._map, self._directory = cpus, f"{root}/sys/devices/system/cpu"
        self._present: dict[int, int] = {}

    def refresh(self) -> None:
        online = {cpu: self._incarnation(cpu) for cpu in read_cpus(f"{self._directory}/online") or ()}
        for cpu in self._present.keys() - online.keys():
            self._map.remove(cpu)
            del self._present[cpu]
        for cpu, incarnation in online.items() - self._present.items():
            self._map.put(cpu, _QUEUE_PACKETS)
            self._present[cpu] = incarnation

    def _incarnation(self, cpu: int) -> int:
        """Changes if the CPU left and came back between two looks, which unbinds its entry's kernel thread."""
        try:
            return os.stat(f"{self._directory}/cpu{cpu}/topology").st_ino
        except OSError:
            return 0
