"""The check after a move, guests with cells of their own, and export."""

import re

# Only its threads are pinned, and the host's load is judged by processes, so the planner takes the node for idle.
HOG = """
import hashlib, os, threading
def spin(cpu):
    os.sched_setaffinity(0, {cpu})
    while True:
        hashlib.sha256(bytes(1 << 22))
for cpu in (2, 2, 3, 3):
    threading.Thread(target=spin, args=(cpu,)).start()
"""


def test_a_move_that_hurts_is_reverted(lab, vnuioa, web, no_balancing):
    web.set_cpus({0, 1})
    lab.put("/tmp/hog.py", HOG)
    with web.traffic():
        lab.run("systemd-run -q --unit=hog --slice=hog.slice python3 /tmp/hog.py")
        lab.run("systemctl set-property --runtime hog.slice CPUWeight=2000")
        try:
            vnuioa.start()
            vnuioa.wait_for_log("web: moved")
            vnuioa.wait_for_log("web: the move did harm")
            vnuioa.wait_for_log("MiB to node 0")
            assert "threads to CPUs 0-1" in vnuioa.log()  # its masks are no proof, since it may have spilled since
        finally:
            lab.run("systemctl stop hog")
        vnuioa.wait_ticks(6)
        assert web.share_on(0) >= 0.95  # its threads may have spilled to the CPUs that the hog has left
    assert "did harm" in vnuioa.status_of(web)["reason"]


def ram_of_cell(guest, cell):
    """QEMU's monitor says where the cell is mapped."""
    answer = guest.virsh("qemu-monitor-command", f"--hmp 'gpa2hva {cell * 80 + 32 << 20}'").stdout
    address = int(re.findall(r"0x[0-9a-f]+", answer)[-1], 16)
    return next(pages for size, start, pages in guest.mappings() if start <= address < start + size)


def test_each_cell_gets_a_node_and_the_host_can_be_exported(lab, vnuioa, guests, no_balancing):
    cells = "".join(f"<cell id='{n}' cpus='{n}' memory='80' unit='MiB'/>" for n in (0, 1))
    immediate = "<memoryBacking><allocation mode='immediate'/></memoryBacking>"
    guest = guests("cells", mib=160, vcpu="<vcpu>2</vcpu>", cpu=f"<numa>{cells}</numa>", extra=immediate)
    guest.start().wait_until_up().drag_to(0)
    with guest.pings():
        vnuioa.configure(io_threshold=5, exclude=["web"])
        vnuioa("plan --export >/tmp/host.toml")
        (planned,) = (vm for vm in vnuioa.json("plan --scenario /tmp/host.toml")["vms"] if vm["name"] == "cells")
        assert planned["cpu_nodes"] == [0, 1]
        vnuioa("apply")
    masks = dict(guest.threads().values())
    nodes = [min(masks[f"CPU {cell}/KVM"]) // 2 for cell in (0, 1)]
    assert sorted(nodes) == [0, 1]
    for cell, node in enumerate(nodes):
        assert masks[f"CPU {cell}/KVM"] == lab.cpus(node)
        assert ram_of_cell(guest, cell)[node] >= 0.95 * (80 << 20)
