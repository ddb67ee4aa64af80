"""Placement in the emulated lab, beside real numad and the kernel's NUMA balancing. It shows no speed-up."""

import json
import statistics
import subprocess
import sys
import time
from collections import Counter

from benchmarks.batch import spread
from benchmarks.report import LAB, Row, show
from testbed.lab.guests import Guest, start_together
from testbed.lab.image import CACHE
from testbed.lab.product import Vnuioa
from testbed.lab.session import booted_lab, web_guest
from testbed.lab.steering import compare_modes
from testbed.waiting import wait_for

STARTS = 10
WATCH_S, WARM_UP_S, STEADY_S = 60, 90, 180
REHOMES = 3


def install_numad(lab) -> None:
    """Debian 12 was the last to package it. Its binary runs on the lab's Debian 13."""
    tree = CACHE / "numad"
    if not (tree / "usr/bin/numad").exists():
        command = ["mmdebstrap", "--quiet", "--variant=extract", "--include=numad", "bookworm", tree]
        subprocess.run(command, check=True)
    lab.put("/usr/bin/numad", (tree / "usr/bin/numad").read_bytes())
    lab.run("chmod +x /usr/bin/numad")


def starts(lab, vnuioa) -> list[Row]:
    def as_numad_advises(guest: Guest) -> None:
        """What libvirt does for placement='auto'."""
        nodes = lab.out(f"numad -w 1:{guest.mib}")
        guest.extra = f"<numatune><memory mode='strict' nodeset='{nodes}'/></numatune>"

    def beside_their_nic(prepare=lambda guest: None) -> int:
        count = 0
        for _ in range(STARTS // 2):
            pair = [Guest(lab, f"starter{node}", "vf", node=node, mib=128) for node in (0, 1)]
            for guest in pair:
                prepare(guest)
            for guest in start_together(pair):
                count += guest.share_on(guest.node) >= 0.99
                guest.virsh("destroy")
        return count

    untuned, advised = beside_their_nic(), beside_their_nic(as_numad_advises)
    vnuioa("setup")
    hooked = beside_their_nic()
    vnuioa("setup --remove")
    result = f"vNUIOA {hooked}, untuned libvirt {untuned}, numad's advice {advised}, of {STARTS}"
    method = "two at a time, with a VF on each node, and no daemon; at least 99% of RAM there, by numa_maps"
    return [Row("VF guests that start beside their NIC", result, "all", hooked == STARTS, LAB, method)]


def _cpu_s(lab, pids: list[int]) -> float:
    """Of these processes and the children that they have waited for."""
    stats = " ".join(f"/proc/{pid}/stat" for pid in pids)
    return sum(map(int, lab.out(f"cut -d ' ' -f 14-17 {stats}").split())) / 100


def _daemons_state(lab) -> dict:
    """From its file, since `status` would wake it."""
    return json.loads(lab.out("cat /run/vnuioa/state.json"))


def _watch(lab, web: Guest) -> str:
    """The guest's NIC is on node 1."""
    vcpu = next(tid for tid, (name, _) in web.threads().items() if name == "CPU 0/KVM")
    began, converged, local = time.monotonic(), None, []
    while (elapsed := time.monotonic() - began) < WATCH_S:
        here = int(lab.out(f"sed 's/.*) //' /proc/{vcpu}/stat").split()[36]) in lab.cpus(1)
        memory = web.share_on(1)
        converged = (converged or elapsed) if here and memory >= 0.95 else None
        if elapsed > WATCH_S / 2:
            local.append(here * memory)
        time.sleep(1)
    settled = f"beside its NIC after {converged:.0f} s" if converged else "not beside its NIC at the end"
    return f"{settled}, {statistics.mean(local):.0%} of I/O local"


def convergence(lab, vnuioa) -> list[Row]:
    def start_numad() -> None:
        lab.run("numad -i 5 >/dev/null 2>&1 </dev/null")

    web, rows = web_guest(lab), []
    web.virsh("resume")
    method = (
        f"a virtio guest under netperf, its RAM on the far node, watched for {WATCH_S} s, once; local is the share of "
        "RAM on the NIC's node while the vCPU is there, over the second half"
    )
    with web.traffic():
        for name, start in (("vNUIOA", vnuioa.start), ("numad", start_numad), ("Kernel NUMA balancing", None)):
            lab.run(f"sysctl -q kernel.numa_balancing={int(start is None)}")
            web.drag_to(0)
            if start:
                start()
            rows.append(Row(f"{name} on a running guest", _watch(lab, web), None, None, LAB, method))
            vnuioa.reset()
            lab.run("pkill -x numad || true")
    with web.pings():
        web.drag_to(0)
        vnuioa.configure(io_threshold=5, single_call_max_mib=0, move_mib_per_s=1)
        vnuioa.start()
        wait_for(vnuioa.is_moving_pages, "a move")
        waiting = f"kill {vnuioa.pid}; tail -s 0.02 --pid={vnuioa.pid} -f /dev/null"
        seconds = float(lab.run(f"TIMEFORMAT=%R; time {{ {waiting}; }}").stderr)
        vnuioa.reset()
    web.virsh("suspend")
    return [*rows, Row("From SIGTERM to exit, mid-move", f"{seconds:.1f} s", "2 s", seconds <= 2, LAB, "once")]


def steady_cost(lab, vnuioa) -> list[Row]:
    """Both run at once, so that they meet the same guests and the same emulator."""
    web = web_guest(lab)
    others = [Guest(lab, f"steady{n}", "vf" if n < 2 else "virtio", node=n % 2, slot=n, mib=160) for n in range(5)]
    for guest in others:
        guest.start().wait_until_booted()
    web.virsh("resume")
    older_monitors = {*lab.out("pgrep psimon || true").split()}
    with web.pings():
        vnuioa.configure(io_threshold=5)
        vnuioa.start()
        lab.run("numad -i 5 >/dev/null 2>&1 </dev/null")
        numad = int(wait_for(lambda: lab.out("pgrep -nx numad || true"), "numad"))
        time.sleep(WARM_UP_S)
        # The kernel runs a thread for each of the spill watcher's PSI triggers, and that is our cost too.
        monitors = [int(pid) for pid in lab.out("pgrep psimon || true").split() if pid not in older_monitors]
        measured = [vnuioa.pid], monitors, [numad]
        earlier = _daemons_state(lab)
        before, began = [_cpu_s(lab, pids) if pids else 0 for pids in measured], time.monotonic()
        time.sleep(STEADY_S)
        after, seconds = [_cpu_s(lab, pids) if pids else 0 for pids in measured], time.monotonic() - began
        state = _daemons_state(lab)
    print(vnuioa.log())
    lab.run("pkill -x numad")
    vnuioa.stop()
    vnuioa("undo")
    web.virsh("suspend")
    for guest in others:
        guest.remove()
    daemon, alarms, theirs = (1000 * (new - old) / seconds for old, new in zip(before, after, strict=True))
    ticks = dict(Counter(state["cost"]["ticks"]) - Counter(earlier["cost"]["ticks"]))
    watched = sum(guest.get("spills") is not None for guest in state["snapshot"]["guests"])
    result = (
        f"vNUIOA {daemon + alarms:.1f} ms, of which {alarms:.1f} in the kernel's PSI threads; numad {theirs:.1f} ms"
    )
    method = f"{STEADY_S} s, side by side, with their children; {watched} guests watched; full ticks by cause: {ticks}"
    met = watched > 0 and daemon + alarms <= 2 * theirs
    return [Row("CPU a second with six steady guests", result, "twice numad's", met, LAB, method)]


def rehoming(lab, vnuioa) -> list[Row]:
    guest = Guest(lab, "astray", "failover", slot=5, mib=160).start_with_ram_on(0).wait_until_up()
    lost = []
    for attempt in range(REHOMES):
        wait_for(guest.has_vf, "the guest to take its VF")
        if attempt:
            guest.pin_ram_on(0)
        lost.append(guest.pings_lost(lambda: vnuioa("rehome astray")))
        assert guest.share_on(1) >= 0.99
    guest.remove()
    method = f"{REHOMES} runs on a failover guest, 10 pings a second"
    return [Row("Pings lost by `rehome`", ", ".join(map(str, lost)), "2", max(lost) <= 2, LAB, method)]


def steering(lab, _) -> list[Row]:
    runs = [compare_modes(lab, 1200) for _ in range(3)]

    def figures(mode: str) -> str:
        keys = (key for key in ("share", "us_per_request", "cpu_s_per_gib", "bpf_share") if key in runs[0][mode])
        return "; ".join(f"{key} {spread([run[mode][key] for run in runs])}" for key in keys)

    method = "1,200 requests for 64 KiB on one connection; median and range of 3"
    return [
        Row(f"Steering mode {mode}", figures(mode), None, None, LAB, method)
        for mode in ("off", "rfs", "echo", "client")
    ]


def main(parts: list[str]) -> None:
    with booted_lab() as lab:
        vnuioa = Vnuioa(lab)
        install_numad(lab)
        for benchmark in (starts, convergence, steady_cost, rehoming, steering):
            if benchmark.__name__ in parts or not parts:
                vnuioa.reset()
                show(benchmark(lab, vnuioa))


if __name__ == "__main__":
    main(sys.argv[1:])
