"""The lab's host with NUMA switched off: one node, whose two sockets are two L3 domains."""

import pytest

from testbed.lab.image import CURRENT
from testbed.lab.session import booted_lab, needing_the_lab

SPIN = "while true; do true; done"


@pytest.fixture(scope="module")
def lab():
    with needing_the_lab(), booted_lab(CURRENT, "audit=0 numa=off") as host:
        yield host


def test_busy_guests_get_a_domain_each_with_their_workers_and_interrupts(lab, vnuioa, guests):
    domains = lab.out(
        "cat /sys/devices/system/cpu/cpu*/cache/index3/shared_cpu_list | uniq; ls /sys/devices/system/node"
    )
    assert domains.split()[:2] == ["0-1", "2-3"]
    assert "node1" not in domains
    virtio, vf = guests("a", slot=1, script=SPIN).start(), guests("b", "vf", slot=2, script=SPIN).start()
    for guest in (virtio, vf):
        guest.wait_until_booted()

    vnuioa.configure(mode="observe", manage_irqs=True)
    vnuioa.start()
    vnuioa.wait_for_log("which share one L3 cache")
    assert virtio.masks() == vf.masks() == {frozenset(range(4))}

    vnuioa.configure(manage_irqs=True)
    lab.run(f"systemctl reload {vnuioa.service}")
    apart = {frozenset({0, 1}), frozenset({2, 3})}

    def vfs_domain_once_they_are_apart():
        of_virtio, of_vf = virtio.masks(), vf.masks()
        return of_virtio | of_vf == apart and len(of_virtio) == len(of_vf) == 1 and of_vf.pop()

    cpus = vnuioa.wait_for(vfs_domain_once_they_are_apart, "a domain each")
    assert any(name.startswith("vhost") for name, _ in virtio.threads().values())
    masks = "for n in $(grep vfio-msix /proc/interrupts | cut -d: -f1); do cat /proc/irq/$n/smp_affinity_list; done"
    vnuioa.wait_for(lambda: {*lab.out(masks).split()} == {f"{min(cpus)}-{max(cpus)}"}, "the VF's interrupts")
    vnuioa.wait_for(lambda: vnuioa.json("explain b")["l3_domains"] == [min(cpus) // 2], "explain to name its domain")
    assert "L3 domains" in vnuioa("topology").stdout
    vnuioa.wait_for_log("the move is kept")

    vnuioa.configure(manage_l3=False)
    lab.run(f"systemctl reload {vnuioa.service}")
    vnuioa.wait_for(lambda: virtio.masks() == vf.masks() == {frozenset(range(4))}, "both to be let go")
