"""What vNUIOA itself costs: time to plan, CPU per tick, and memory."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import HERE, Row
from testbed.fake_disks import FakeDisks
from testbed.fake_tree import FakeTree
from testbed.random_hosts import random_scenario
from vnuioa.control.loop import Controller
from vnuioa.daemon.live import LiveHost
from vnuioa.daemon.publisher import Publisher
from vnuioa.model.settings import Settings
from vnuioa.sim.export import as_toml
from vnuioa.sources.libvirt.source import LibvirtSource

TICKS = 180
GUESTS = 100


def _plan_seconds(guests: int, seed: int) -> float:
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(as_toml(random_scenario(seed, guests=guests, nodes=16)))
        file.flush()
        command = [sys.executable, "-m", "vnuioa", "plan", "--scenario", file.name, "--json"]
        times = []
        for _ in range(3):
            began = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            times.append(time.perf_counter() - began)
    return statistics.median(times)


def plan_time() -> list[Row]:
    small, large = ([_plan_seconds(guests, seed) for seed in range(6)] for guests in (100, 1000))
    ratio = statistics.mean(large) / statistics.mean(small)
    result = (
        f"{statistics.mean(large):.2f} s on average, {max(large):.2f} s at worst; {ratio:.1f} times the time for 100"
    )
    method = "the whole command, from start to JSON, on 6 random hosts, half oversubscribed; median of 3 runs each"
    return [
        Row(
            "`plan` on 1,000 guests and 16 nodes",
            result,
            "1 s, 15 times",
            max(large) <= 1 and ratio <= 15,
            HERE,
            method,
        )
    ]


class _GeneratedHost(LiveHost):
    clock = 0.0

    def now(self) -> float:
        return self.clock


def tick_time() -> list[Row]:
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as directory:
        tree = FakeTree(directory, cpus=64, node_mib=1 << 20)
        disks = FakeDisks(tree)
        for node in (0, 1):
            disks.add_drive(f"drive{node}", f"8:{16 * node}", node)
        pids = [1000 * number for number in range(1, GUESTS + 1)]
        for number, pid in enumerate(pids):
            node = number % 2
            cpus = range(64 * node, 64 * node + 64)
            tree.add_guest(f"guest{number}", pid, vcpus=4, resident={node: 4096}, bridge=f"br{node}", cpus=cpus)
        settings = Settings(state_dir=f"{directory}/state", runtime_dir=f"{directory}/run", settle_s=0)
        source = LibvirtSource("test:///default", tree.root)
        source.guests = tree.domains
        host = _GeneratedHost(settings, source, root=tree.root)
        daemon = Controller(host, settings)
        publish = Publisher(settings, daemon)
        times = []
        for tick in range(1, TICKS + 21):
            host.clock = tick
            for number, pid in enumerate(pids):
                tree.run_guest(pid, tick * 0.2, vcpus=4, threads=8, cpu=64 * (number % 2))
                disks.charge(pid, **{f"drive{number % 2}": tick})
                tree.write(f"{disks.scope(pid)}/io.pressure", f"some avg10=0.00 total={tick}\n")
            tree.set_packets({f"vnet{pid}": tick * 5000 for pid in pids})
            began = time.process_time()
            daemon.tick()
            publish(daemon)
            times.append(1000 * (time.process_time() - began))
    if daemon.recent or sum(target.io_intensive for target in daemon.plan.vms) != GUESTS:
        sys.exit("the generated host was not read as steady and busy, so its time would mean nothing")
    mean, median = statistics.mean(times[20:]), statistics.median(times[20:])
    method = f"{TICKS} ticks over a generated /proc and /sys, 4 vCPUs, a NIC and a disk a guest"
    method += ", with replanning and recording"
    return [
        Row(
            "CPU for a steady tick with 100 guests",
            f"{mean:.1f} ms on average, median {median:.1f} ms",
            "30 ms",
            mean <= 30,
            HERE,
            method,
        )
    ]


def start_memory_run() -> subprocess.Popen:
    """In a process of its own, which has loaded only what the daemon does."""
    return subprocess.Popen([sys.executable, "-m", "benchmarks.long_run"], stdout=subprocess.PIPE, text=True)


def memory(process: subprocess.Popen) -> tuple[list[Row], list[tuple[int, float]]]:
    samples = [(int(tick), float(mib)) for tick, mib in map(str.split, process.communicate()[0].splitlines())]
    (_, early), (ticks, last), peak = samples[len(samples) // 5], samples[-1], max(mib for _, mib in samples)
    result = f"{last:.1f} MiB after {ticks:,} ticks, {last - early:+.1f} MiB since the first fifth"
    method = "resident size of a process with the daemon's libraries and the simulated host; one guest replaced"
    method += " every 100 ticks"
    return [
        Row("Daemon memory with 100 guests", result, "60 MiB, flat", peak <= 60 and last - early <= 1, HERE, method)
    ], samples
