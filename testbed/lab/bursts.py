"""Guests in the lab that burst on command, and how long the kernel says that they waited meanwhile."""

import json
from typing import NamedTuple

from testbed.lab.guests import parse_cpus
from testbed.waiting import wait_for

BURST_S = 4
PORT = 23
LEAST_DEMAND = 0.7  # of a CPU, for each guest. The rest goes on starting the program, and to the emulator's own host
SHELL = f"nc -ll -p {PORT} -e sh"  # for a guest's `script`

# It runs inside the lab, since a round trip through ssh takes longer than a spill, and is itself work for the host.
_BURSTS = """
import json, socket, sys, time
from pathlib import Path

count, gap_s, burst_s, port, vcpus = json.loads(sys.argv[1])

def ran_and_waited():
    rows = [Path(f"/proc/{tid}/schedstat").read_text().split() for tid in vcpus.values()]
    return [sum(int(row[column]) for row in rows) / len(rows) / 1e9 for column in (0, 1)]

def masks():
    statuses = (Path(f"/proc/{tid}/status").read_text() for tid in vcpus.values())
    return [status.partition("Cpus_allowed_list:")[2].split()[0] for status in statuses]

for _ in range(count):
    time.sleep(gap_s)
    masks_before, widened_s = masks(), None
    connections = [socket.create_connection((address, port)) for address in vcpus]
    for connection in connections:
        connection.sendall(f"timeout {burst_s} md5sum /dev/zero; exit\\n".encode())
    began, before = time.monotonic(), ran_and_waited()
    while (elapsed := time.monotonic() - began) < burst_s:
        if widened_s is None and masks() != masks_before:
            widened_s = elapsed
        time.sleep(0.05 if widened_s is None else burst_s - elapsed)
    shares = [(after - earlier) / elapsed for earlier, after in zip(before, ran_and_waited())]
    print(json.dumps([masks_before, widened_s, *shares]))
"""


class Burst(NamedTuple):
    masks_before: list[set[int]]
    widened_s: float | None  # how long after its start the first mask changed
    running: float  # the share of its time that a vCPU ran, on average
    waiting: float  # and that it waited for a CPU


def wait_until_ready(guest):
    guest.wait_until_up()
    wait_for(lambda: guest.host.succeeds(f"ip netns exec peer nc -z {guest.address} {PORT}"), "its listener")


def burst_together(lab, guests, count, gap_s):
    """Has these guests of one vCPU burst so many times, each time after a gap. Returns what each burst came to."""
    vcpus = {g.address: tid for g in guests for tid, (name, _) in g.threads().items() if name == "CPU 0/KVM"}
    arguments = json.dumps([count, gap_s, BURST_S, PORT, vcpus])
    lines = lab.out(f"ip netns exec peer python3 - '{arguments}'", stdin=_BURSTS).splitlines()
    bursts = [Burst([*map(parse_cpus, masks)], *figures) for masks, *figures in map(json.loads, lines)]
    assert min(burst.running + burst.waiting for burst in bursts) > LEAST_DEMAND, f"they did not burst: {bursts}"
    return bursts
