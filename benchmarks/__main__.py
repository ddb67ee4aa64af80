"""`make bench`. usage: python -m benchmarks [PART...]"""

import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import (
    boot_storm,
    calm,
    charts,
    experiment_rates,
    footprint,
    large_host,
    local_traffic,
    peers,
    quality,
    spill_time,
    throughput,
)
from benchmarks.report import show

PARTS = ("speed", "spill", "peers", "quality", "traffic", "throughput", "calm", "storm", "experiment", "memory")


def main(parts: list[str]) -> None:
    if unknown := set(parts) - set(PARTS):
        sys.exit(f"there is no benchmark {unknown.pop()!r}; the parts are {', '.join(PARTS)}")
    # Timed first, while nothing else of ours runs.
    if "speed" in parts:
        show(footprint.plan_time())
        show(footprint.largest_plans())
        show(large_host.run())
        subprocess.run([sys.executable, "-m", "benchmarks.hook_time"], check=False)
    if "spill" in parts:
        show(list(spill_time.run()))
    if "peers" in parts:
        show(list(peers.run()))
    with ProcessPoolExecutor() as pool:
        for name, benchmark, draw in (
            ("quality", quality, charts.quality),
            ("throughput", throughput, charts.throughput),
        ):
            if name in parts:
                rows, data = benchmark.run(pool)
                show(rows)
                draw(data)
        if "traffic" in parts:
            show(local_traffic.run(pool))
        if "calm" in parts:
            show(calm.run(pool))
        if "storm" in parts:
            show(boot_storm.run(pool))
        if "experiment" in parts:
            show(experiment_rates.run(pool))
    if "memory" in parts:  # in a process of its own, which has loaded little else
        subprocess.run([sys.executable, "-m", "benchmarks.long_run"], check=False)


if __name__ == "__main__":
    main(sys.argv[1:] or list(PARTS))
