"""The CPUs that processes may be put on, their caches and their load."""

from vnuioa.host.kernel_files import numbered, read_cpus, read_int, read_text
from vnuioa.model.cpusets import NO_CPUS, CpuSet

_CPU = "/sys/devices/system/cpu"


def online_cpus(root: str = "") -> CpuSet:
    return read_cpus(f"{root}{_CPU}/online") or NO_CPUS


class Cpus:
    def __init__(self, root: str = "") -> None:
        self._root = root
        self._times: dict[int, tuple[int, int]] = {}
        self._online = self.usable = NO_CPUS
        self.caches: dict[int, CpuSet] = {}

    def loads(self) -> dict[int, float]:
        """Of each usable CPU since the last call. One that was not seen then counts as full."""
        self._survey()
        before, self._times = self._times, {}
        for line in (read_text(f"{self._root}/proc/stat") or "").partition("\nintr")[0].splitlines()[1:]:
            name, *columns = line.split()
            user, nice, system, idle, iowait, irq, softirq = map(int, columns[:7])
            self._times[int(name[3:])] = user + nice + system + irq + softirq, idle + iowait
        loads = dict.fromkeys(self.usable, 1.0)
        for cpu in self.usable.intersection(before, self._times):
            busy, idle = (max(0, new - old) for new, old in zip(self._times[cpu], before[cpu], strict=True))
            loads[cpu] = busy / max(1, busy + idle)
        return loads

    def _survey(self) -> None:
        if (online := online_cpus(self._root)) != self._online:
            self._online, self.caches = online, {cpu: self._last_cache(cpu) for cpu in online}
        apart = (read_cpus(f"{self._root}{_CPU}/{name}") or NO_CPUS for name in ("isolated", "nohz_full"))
        self.usable = online.difference(*apart)

    def _last_cache(self, cpu: int) -> CpuSet:
        directory = f"{self._root}{_CPU}/cpu{cpu}/cache"
        caches = [f"{directory}/index{index}" for index in numbered(directory, "index")]
        last = max(caches, key=lambda cache: read_int(f"{cache}/level") or 0, default=None)
        return (read_cpus(f"{last}/shared_cpu_list") if last else None) or NO_CPUS
