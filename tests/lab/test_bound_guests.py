"""A strictly bound guest, as Nova starts one, arrives on a node that vNUIOA has packed with floating guests."""

import re

NOVA = "<metadata><nova:instance xmlns:nova='http://openstack.org/xmlns/libvirt/nova/1.1'/></metadata>"
FILLS_ITS_MEMORY = "<memoryBacking><allocation mode='immediate'/></memoryBacking>"
BOUND = "<numatune><memory mode='strict' nodeset='1'/></numatune>"
FLOATING_MIB = 256
MISSING_MIB = 100


def free_mib(lab, node):
    """Returns what the node has free once its page cache is gone."""
    meminfo = lab.out(f"sync; echo 3 >/proc/sys/vm/drop_caches; cat /sys/devices/system/node/node{node}/meminfo")
    return int(re.search(r"MemFree:\s+(\d+)", meminfo)[1]) >> 10


def test_a_bound_guest_that_would_be_killed_gets_room_whatever_the_budget(lab, vnuioa, guests, no_balancing):
    vnuioa.configure(mode="start-only")
    vnuioa("setup")
    try:
        free_mib(lab, 1)
        floating = [
            guests(f"floating{slot}", slot=slot, mib=FLOATING_MIB, extra=NOVA + FILLS_ITS_MEMORY).start(paused=True)
            for slot in (1, 2, 3)
        ]
        assert all(guest.share_on(1) >= 0.95 for guest in floating)
        mib = free_mib(lab, 1) + MISSING_MIB
        bound = guests("bound", "none", slot=4, mib=mib, extra=NOVA + FILLS_ITS_MEMORY + BOUND)

        # With no daemon to make room, the kernel kills it.
        kills = lab.out_of_memory_kills()
        bound.write()
        assert not lab.succeeds(f"virsh -q create {bound.file} --paused")
        assert lab.out_of_memory_kills() > kills

        vnuioa.configure(move_gib_per_hour=0, move_mib_per_s=1)
        vnuioa.start()
        vnuioa.wait_ticks(5)
        assert all(guest.share_on(1) >= 0.95 for guest in floating)
        kills = lab.out_of_memory_kills()
        bound.start(paused=True)
        print(f"{mib} MiB: {bound.ram()}; the others: {[guest.ram() for guest in floating]}")
        assert bound.ram()[1] == mib << 20
        assert lab.out_of_memory_kills() == kills
        assert any(guest.share_on(0) >= 0.95 for guest in floating)
        assert "strictly bound to node 1 would run out of memory" in vnuioa.log()
        assert str(mib) in lab.out("cat /var/lib/vnuioa/largest-bound.json")
    finally:
        vnuioa.stop()
        vnuioa("setup --remove")
        lab.run("rm -f /var/lib/vnuioa/largest-bound.json")
