"""How long the hook adds to a start, all its calls together.

The real script and Python run in a private mount namespace, where /sys shows two nodes of one CPU each and /run is
empty. Processes of our own stand in for QEMU. There is no scope there, so the one call to systemctl is not made.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

from benchmarks.report import HERE, Row, show
from tests.fake_tree import FakeTree
from vnuioa.host.processes import read_allowed
from vnuioa.managers.installer import hook_script

TARGET_MS = 250
STARTS = 100
OPERATIONS = ("prepare", "start", "started")


def pretend_to_have_two_nodes(directory: str) -> None:
    tree = FakeTree(directory, cpus=1, node_mib=1 << 20)
    for path in ("devices/system/node", "class/net"):
        subprocess.run(["mount", "--bind", f"{directory}/sys/{path}", f"/sys/{path}"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    for path in ("/run/systemd/system", "/run/libvirt/qemu"):
        os.makedirs(path)
    tree.write("config.toml", f'state_dir = "{directory}/state"')
    tree.write("hook", hook_script(f"{directory}/config.toml"))


def start_guest(directory: str, number: int, stack: ExitStack) -> float:
    name, identity = f"guest{number}", str(uuid.uuid4())
    xml = f"""<domain id='{number}'><name>{name}</name><uuid>{identity}</uuid><memory unit='GiB'>4</memory><devices>
        <interface type='bridge'><source bridge='br1'/></interface></devices></domain>"""
    qemu = stack.enter_context(subprocess.Popen(["sh", "-c", "read x", "-uuid", identity], stdin=subprocess.PIPE))
    Path(f"/run/libvirt/qemu/{name}.pid").write_text(str(qemu.pid))
    began = time.perf_counter()
    for operation in OPERATIONS:
        subprocess.run(["sh", f"{directory}/hook", name, operation, "begin", "-"], input=xml.encode(), check=True)
    elapsed = time.perf_counter() - began
    if len(read_allowed("", qemu.pid) or ()) != 1:
        sys.exit(f"{name} was not placed, so its time would mean nothing")
    return elapsed * 1000


def main() -> None:
    if sys.argv[1:] != ["inside"]:
        command = ["unshare", "--map-root-user", "--mount", sys.executable, "-m", "benchmarks.hook_time", "inside"]
        sys.exit(subprocess.run(command, check=False).returncode)
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        pretend_to_have_two_nodes(directory)
        times = [start_guest(directory, number, stack) for number in range(1, STARTS + 1)]
    first, last = statistics.median(times[:20]), statistics.median(times[-20:])
    result = (
        f"{first:.0f} ms on an empty host, {last:.0f} ms beside {STARTS - 20} or more guests that have just started"
    )
    method = "median of 20 starts each, all calls together, on a pretended two-node host; without the call to systemctl"
    show(
        [
            Row(
                "Time that the hook adds to a start",
                result,
                f"{TARGET_MS} ms",
                max(first, last) <= TARGET_MS,
                HERE,
                method,
            )
        ]
    )


if __name__ == "__main__":
    main()
