"""After each fault the guests run, and the daemon converges."""

import json
from pathlib import Path

import pytest

from testbed.lab import crashing_daemon
from testbed.waiting import wait_for

EVERYWHERE = {0, 1, 2, 3}
PINGED = {"io_threshold": 5}  # pings are enough I/O, and leave the emulator time for the rest
SLOW_MOVES = {"single_call_max_mib": 0, "move_mib_per_s": 1}


@pytest.fixture
def busy(vnuioa, web, no_balancing):
    vnuioa.configure(**PINGED)
    with web.pings():
        yield web


def converges(vnuioa, guest):
    vnuioa.wait_for(lambda: guest.is_on(1), f"{guest.name} to reach node 1")
    assert guest.answers()


def test_a_placed_guest_rides_out_drift_an_offline_cpu_and_a_hung_libvirt(lab, vnuioa, busy, guests):
    vnuioa.start()
    converges(vnuioa, busy)

    busy.let_float()
    lab.run("systemctl daemon-reload")
    converges(vnuioa, busy)

    try:
        lab.run("echo 0 >/sys/devices/system/cpu/cpu3/online")
        vnuioa.wait_ticks(3)
        assert busy.answers()
        # With one CPU left at home it spills easily, but all its threads must still have the same CPUs.
        assert [mask - {3} for mask in busy.masks()] in ([{2}], [{0, 1, 2}])
    finally:
        lab.run("echo 1 >/sys/devices/system/cpu/cpu3/online")
    converges(vnuioa, busy)

    try:
        lab.run("pkill -STOP -x libvirtd")
        vnuioa.wait_ticks(3)
        assert vnuioa.status_of(busy)["pid"] == busy.pid
        vnuioa("undo")
        assert busy.runs_on(EVERYWHERE)
    finally:
        lab.run("pkill -CONT -x libvirtd")
    lab.run("systemctl restart libvirtd; vnuioa resume")
    converges(vnuioa, busy)
    guests("late", "none", mib=32).start(paused=True)
    # Sooner than the next rescan, so it must have been an event.
    vnuioa.wait_for(lambda: "late" in lab.out("cat /run/vnuioa/state.json"), "the new guest", 15)


def test_guests_that_are_paused_stopped_or_destroyed_mid_move(lab, vnuioa, busy, guests):
    doomed = guests("doomed", slot=1, mib=160).start().wait_until_up()
    doomed.drag_to(0)
    vnuioa.configure(**PINGED, single_call_max_mib=0, move_mib_per_s=8)
    with doomed.pings(interval=0.05):  # busier, so it goes first
        vnuioa.start()
        vnuioa.wait_for(vnuioa.is_moving_pages, "the first move")
        # Its masks would not tell, since the page mover can make a guest spill from a node of two CPUs.
        assert ("doomed: pinned" in vnuioa.log(), "web: pinned" in vnuioa.log()) == (True, False)
        doomed.remove()
    vnuioa.wait_for(lambda: "web: pinned" in vnuioa.log() and vnuioa.is_moving_pages(), "the second move")
    busy.virsh("suspend")
    vnuioa.wait_ticks(1)
    busy.virsh("resume")
    try:
        lab.run(f"kill -STOP {busy.pid}")
        assert vnuioa.is_moving_pages()
        vnuioa.wait_ticks(3)
    finally:
        lab.run(f"kill -CONT {busy.pid}")
    converges(vnuioa, busy)
    wait_for(lambda: len(lab.out("ls /var/lib/vnuioa/journal").split()) == 1, "the lost guest's entry to go")


def test_a_full_disk_and_torn_or_newer_journal_entries(lab, vnuioa, busy):
    lab.run(
        "mkdir /var/lib/vnuioa; mount -t tmpfs -o size=64k none /var/lib/vnuioa; fallocate -l 64k /var/lib/vnuioa/x"
    )
    try:
        vnuioa.start()
        vnuioa.wait_for_log("No space left")
        assert (busy.runs_on(EVERYWHERE), busy.share_on(0) >= 0.95) == (True, True)
        vnuioa("pause")
        lab.run("rm /var/lib/vnuioa/x; vnuioa resume")
        converges(vnuioa, busy)
        vnuioa.wait_for_log("web: moved")

        path = lab.out("ls /var/lib/vnuioa/journal/*.json")
        newer = json.dumps(json.loads(lab.out(f"cat {path}")) | {"version": 99})
        lab.put(path, newer)
        busy.let_float()
        vnuioa.wait_for_log("from a newer vNUIOA")
        assert (busy.runs_on(EVERYWHERE), lab.out(f"cat {path}")) == (True, newer)

        lab.put(path, newer[:50])
        converges(vnuioa, busy)
        lab.put(path, newer[:50])
        assert "damaged" in vnuioa("undo").stdout
        assert busy.runs_on(EVERYWHERE)
    finally:
        vnuioa.stop()
        lab.run("umount /var/lib/vnuioa")


@pytest.fixture
def twins(lab, guests, no_balancing):
    """Two guests on node 0: one with four queues, and a paused one that holds the same pages."""
    queues = guests("queues", slot=1, mib=160, queues=4).start()
    twin = guests("twin", "none", slot=2, mib=160).start()
    twin.wait_until_booted().virsh("suspend")
    for guest in (queues.wait_until_up(), twin):
        guest.drag_to(0)
    return queues, twin


def test_crashes_at_each_step_then_shared_pages_then_a_new_nic(lab, vnuioa, twins):
    guest, twin = twins
    assert sum(name.startswith("vhost-") for name, _ in guest.threads().values()) == 4
    lab.put("/tmp/crashing_daemon.py", Path(crashing_daemon.__file__).read_text())
    vnuioa.configure(**PINGED, **SLOW_MOVES, pin_via="libvirt", exclude=["tw*", "web"])
    with guest.pings():
        for step in crashing_daemon.STEPS:
            crashed = lab.run(f"timeout 90 /opt/vnuioa/bin/python /tmp/crashing_daemon.py {step}", check=False)
            assert crashed.returncode in (137, 255), (step, crashed.stderr)
            lab.run("vnuioa undo; rm -f /var/lib/vnuioa/pauses.json")
            assert (guest.runs_on(EVERYWHERE), vnuioa.is_moving_pages()) == (True, False), step

        guest.drag_to(0)
        ksm = "/sys/kernel/mm/ksm"
        try:
            lab.run(f"echo 5000 >{ksm}/pages_to_scan; echo 1 >{ksm}/run")
            wait_for(lambda: int(lab.out(f"cat {ksm}/full_scans")) >= 2, "KSM to merge pages", 120)
            lab.run(f"echo 0 >{ksm}/run")
            assert int(lab.out(f"cat {ksm}/pages_sharing")) > 2000
            before, own = twin.ram()[1], guest.ram()[1]
            vnuioa.configure(**PINGED, exclude=["tw*"])
            vnuioa.start()
            vnuioa.wait_for_log("is shared with other processes and stays")
            assert twin.ram()[1] == before
            assert guest.ram()[1] - own > 4 << 20  # how much is still its own depends on how far KSM got
            vnuioa.stop()
        finally:
            lab.run(f"echo 2 >{ksm}/run; echo 0 >{ksm}/run")

        guest.drag_to(0)
        vnuioa.start()
        converges(vnuioa, guest)
        nic = "<interface type='bridge'><source bridge='br0'/><model type='virtio'/></interface>"
        guest.virsh("attach-device", "/dev/stdin --live", stdin=nic)
        vnuioa.wait_for(lambda: len(vnuioa.status_of(guest)["vior"]["links"]) == 2, "the new NIC to be seen")
        assert sum(name.startswith("vhost-") for name, _ in guest.threads().values()) == 5
        converges(vnuioa, guest)
