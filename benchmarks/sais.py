"""Where a parallel file system's replies are processed, and at what cost, in each of the agent's modes."""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.report import HERE, Row, show
from testbed.sais.gluster import BRICKS, FILE_MIB, start_volume
from testbed.sais.rig import RigUnavailable, built_rig
from vnuioa.guest.sais.rfs import SOCKET_TABLE

LOOPS = 8
METHOD = (
    f"fio reads {LOOPS * FILE_MIB} MiB through libgfapi from {BRICKS} sharded GlusterFS bricks in another network "
    "namespace, pinned away from the CPU on which frames arrive; CPU is the whole machine's, the servers' included"
)


def read_in(volume, mode):
    with ExitStack() as stack:
        if mode == "echo":
            stack.enter_context(volume.rig.echo("glusterfs"))
        agent = stack.enter_context(volume.rig.agent(mode, "glusterfs"))
        assert f"Steering mode: {mode}" in agent.log(), agent.log()
        return volume.read(f"--loops={LOOPS}")


def row(mode, readings):
    shares, speeds, costs = zip(*readings, strict=True)
    result = (
        f"{median(shares):.1%} of reply segments on the requesting CPU, "
        f"{median(speeds):.0f} MiB/s ({min(speeds):.0f}-{max(speeds):.0f}), "
        f"{median(costs):.2f} CPU s/GiB ({min(costs):.2f}-{max(costs):.2f})"
    )
    target, met = (None, None) if mode == "off" else ("95%", min(shares) >= 0.95)
    return Row(f"Mode {mode}", result, target, met, HERE, f"{METHOD}; median and range of {len(readings)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rfs", action="store_true", help="set this machine's RFS table for the duration")
    options = parser.parse_args()
    table, modes = Path(SOCKET_TABLE), ["off", "echo", "client"]
    with ExitStack() as stack:
        volume = start_volume(stack.enter_context(built_rig()))
        if options.rfs and not int(table.read_text()):
            stack.callback(table.write_text, "0")
            table.write_text("32768")
        if table.exists() and int(table.read_text()):
            modes.append("rfs")
        else:
            print("Mode rfs is left out: it needs net.core.rps_sock_flow_entries, which --rfs sets machine-wide.")
        volume.write_and_read()
        # Taken in turns, so that a change in the machine's load falls on all.
        rounds = [[read_in(volume, mode) for mode in modes] for _ in range(options.rounds)]
    show([row(mode, readings) for mode, *readings in zip(modes, *rounds, strict=True)])


if __name__ == "__main__":
    try:
        main()
    except RigUnavailable as error:
        sys.exit(f"The benchmark cannot run: {error}")
