"""`vnuioa batch` with and without regulation, on real processes and a real disk: python -m benchmarks.batch [DIR]."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

from benchmarks import batch_jobs
from benchmarks.batch_jobs import FILE_MIB, KINDS, MIB

MIX = ("read", "light", "write", "mmap", "light", "read")  # each has its own file
JOB_S = 2.4  # alone, so that the disk's speed does not decide how long this takes
REPEATS = 4
TIME_LIMIT_S = 175
BOUND_SHARE = 0.9  # of the heavy reader's rate alone, as the learned bound is of the rate at saturation
OVERHEAD_TARGET = 1.0


def command(kind, file, *amount):
    return shlex.join([sys.executable, "-IS", batch_jobs.__file__, kind, str(file), *map(str, amount)])


def write_file(path):
    block = os.urandom(MIB)
    with open(path, "wb") as file:
        for _ in range(FILE_MIB):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


def run_batch(commands, *flags):
    arguments = [sys.executable, "-m", "vnuioa", "batch", "-", "--json", "--config", os.devnull, *flags]
    done = subprocess.run(arguments, input="\n".join(commands), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"the batch failed:\n{done.stderr}")
    return json.loads(done.stdout)


def figures(summary, alone_s):
    jobs, makespan_s = summary["jobs"], summary["makespan_s"]
    slowdowns = [(kind, job["run_s"] / alone_s[kind]) for kind, job in zip(MIX, jobs, strict=True)]
    return {
        "Makespan, s": makespan_s,
        "Mean slowdown": mean(slowdown for _, slowdown in slowdowns),
        "Slowdown of the light jobs": mean(slowdown for kind, slowdown in slowdowns if kind == "light"),
        "The drive's mean wait, ms": max(summary["drives"], key=lambda drive: drive["bytes"])["wait_ms"],
        "Time held, all jobs, s": sum(job["held_s"] for job in jobs),
        "Overhead, % of a core": 100 * summary["scheduler_cpu_s"] / makespan_s,
        "Start-up, s of CPU": summary["startup_cpu_s"],
        "Overhead with start-up, %": 100 * (summary["scheduler_cpu_s"] + summary["startup_cpu_s"]) / makespan_s,
    }


def measure(scratch):
    deadline = time.monotonic() + TIME_LIMIT_S
    files = [write_file(scratch / f"{index}-{kind}") for index, kind in enumerate(MIX)]
    steps = {
        kind: int(subprocess.check_output(command(kind, files[MIX.index(kind)], 0, JOB_S), shell=True))
        for kind in KINDS
    }
    commands = [command(kind, file, steps[kind]) for kind, file in zip(MIX, files, strict=True)]
    alone = run_batch([commands[MIX.index(kind)] for kind in KINDS], "--jobs", "1", "--no-regulate")
    jobs = dict(zip(KINDS, alone["jobs"], strict=True))
    if not alone["drives"] or not jobs["read"]["bytes"]:
        sys.exit(f"{scratch.parent} is not on a drive; name a directory that is")
    for kind, job in jobs.items():
        print(f"Alone, {kind} moves {job['bytes'] / MIB:,.0f} MiB in {job['run_s']:.1f} s", flush=True)
    bound = f"{BOUND_SHARE * jobs['read']['bytes'] / jobs['read']['run_s'] / MIB:.0f}"
    modes = {"Unregulated": ["--no-regulate"], "Learned bound": [], f"`--bound {bound}`": ["--bound", bound]}
    runs, longest_s = {mode: [] for mode in modes}, 0
    for repeat in range(REPEATS):
        began = time.monotonic()
        if repeat and began + 1.1 * longest_s > deadline:
            break
        for index in range(len(modes)):  # each repeat begins with another, so that drift favours none
            mode = list(modes)[(repeat + index) % len(modes)]
            runs[mode].append(figures(run_batch(commands, *modes[mode]), {k: j["run_s"] for k, j in jobs.items()}))
        longest_s = max(longest_s, time.monotonic() - began)
    return runs


def spread(values):
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the files are removed
    with tempfile.TemporaryDirectory(prefix="vnuioa-batch-", dir=[*sys.argv[1:], "/var/tmp"][0]) as scratch:
        runs = measure(Path(scratch))
    first = runs["Unregulated"]
    print(f"\nMeasured on {len(os.sched_getaffinity(0))} CPUs: the median and range of {len(first)} repeats\n")
    print(f"| | {' | '.join(runs)} |\n|{'---|' * (len(runs) + 1)}")
    for name in first[0]:
        print(f"| {name} | {' | '.join(spread([run[name] for run in own]) for own in runs.values())} |")
    worst = max(run["Overhead, % of a core"] for own in runs.values() for run in own)
    verdict = "met" if worst < OVERHEAD_TARGET else "missed"
    print(f"\nOverhead without start-up: {worst:.2f}% at worst; the target of {OVERHEAD_TARGET:.0f}% is {verdict}")


if __name__ == "__main__":
    main()
