"""Times reads of a PCI function's vendor and device ids, which are constant and which any driver may read."""

import os
import statistics
import time
from collections.abc import Mapping

from vnuioa.errors import Failure
from vnuioa.host.kernel_files import read_text
from vnuioa.host.pci import device_directory
from vnuioa.model.cpusets import CpuSet

READS = 101


def time_reads(root: str, address: str, cpus: Mapping[int, CpuSet], rounds: int) -> dict[int, list[float]]:
    """For each node, the median nanoseconds of each round. Rounds vary the order of the nodes, and the CPU."""
    directory = device_directory(root, address)
    if (read_text(f"{directory}/power/runtime_status") or "").startswith("suspend"):
        raise Failure("it is asleep, and a read would wake it")
    times: dict[int, list[float]] = {node: [] for node in cpus}
    before, descriptor = os.sched_getaffinity(0), os.open(f"{directory}/config", os.O_RDONLY)
    try:
        for number in range(rounds):
            for node in sorted(cpus, reverse=bool(number % 2)):
                os.sched_setaffinity(0, {sorted(cpus[node])[number % len(cpus[node])]})
                times[node].append(statistics.median(_time_read(descriptor) for _ in range(READS)))
    finally:
        os.close(descriptor)
        os.sched_setaffinity(0, before)
    return times


def _time_read(descriptor: int) -> int:
    began = time.perf_counter_ns()
    os.pread(descriptor, 4, 0)
    return time.perf_counter_ns() - began
