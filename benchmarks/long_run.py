"""Runs the daemon for many simulated ticks with churn, and prints its resident MiB as it goes."""

import random
import sys
import tempfile
from pathlib import Path

from testbed.hosts import GIB, host
from vnuioa.cli.main import build_app
from vnuioa.daemon import service as _service  # noqa: F401
from vnuioa.daemon.publisher import Publisher
from vnuioa.host.net.vf_statistics import VfStatistics
from vnuioa.model.settings import Settings
from vnuioa.sim.scenario import guest_of
from vnuioa.sim.simulation import Simulation
from vnuioa.sim.strategies import STRATEGIES
from vnuioa.sim.workloads import Life
from vnuioa.sources.libvirt.hypervisor import bindings
from vnuioa.store.scenario import LinkTable, VmTable

GUESTS = 100
CHURN_TICKS = 100


def main(ticks: int, directory: str) -> None:
    build_app(["run"])  # with the next two, all that the real daemon has loaded
    bindings()
    VfStatistics().read("lo")
    snapshot, rng = host(nodes=2, cpus=96, mib=1024 * GIB, nics={"eth0": 0, "eth1": 1}), random.Random(1)

    def life(number: int) -> Life:
        link = LinkTable(rng.choice(("eth0", "eth1")), "virtio", rng.choice((20, 50_000)))
        table = VmTable(f"guest{number}", 4, 4 * GIB, "starting", rng.uniform(0.2, 1.8), nics=[link])
        arrives = max(number - GUESTS + 1, 0) * CHURN_TICKS
        return Life(guest_of(table, snapshot.topology, number), arrives, (number + 1) * CHURN_TICKS)

    simulation = Simulation(snapshot, map(life, range(GUESTS)), STRATEGIES["default"], Settings(), noise=0.1)
    publish = Publisher(Settings(state_dir=directory, runtime_dir=directory, history_mib=16), simulation.daemon)
    for tick in range(1, ticks + 1):
        if tick % CHURN_TICKS == 0:
            simulation.expect(life(GUESTS - 1 + tick // CHURN_TICKS))
            simulation.counts.clear()  # the simulator's own record, by name
        simulation.tick()
        publish(simulation.daemon)
        if tick % (ticks // 50) == 0:
            print(tick, int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000, scratch)
