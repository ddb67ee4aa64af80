"""`undo`, `pause` and `resume` on a host where other things are broken."""

import re
from contextlib import contextmanager

import pytest

from testbed.lab.product import CONFIG
from testbed.released import released_source
from testbed.waiting import wait_for

EVERYWHERE = {0, 1, 2, 3}
STATE = "/var/lib/vnuioa"
RECORDS = f"find {STATE} /run/vnuioa -path '*/journal/*' -o -path '*/starts/*' -o -path '*/held/*'"
PINS = r"<(?:vcpu|emulator|iothread)pin|urn:vnuioa:pins"


@contextmanager
def read_only_state(lab):
    lab.run(f"mount --bind {STATE} {STATE}; mount -o remount,bind,ro {STATE}")
    try:
        yield
    finally:
        lab.run(f"umount {STATE}")


@contextmanager
def offline(lab, *cpus):
    files = " ".join(f"/sys/devices/system/cpu/cpu{cpu}/online" for cpu in cpus)
    try:
        lab.run(f"echo 0 | tee {files}")
        yield
    finally:
        lab.run(f"echo 1 | tee {files}")


def place(vnuioa, guest, **settings):
    """The daemon goes on running."""
    vnuioa.configure(io_threshold=5, exclude=[] if guest.name == "web" else ["web"], **settings)
    with guest.pings():
        vnuioa.start()
        vnuioa.wait_for(lambda: guest.is_on(1), f"{guest.name} to be placed")
        vnuioa.wait_for_log(f"{guest.name}: moved")


@pytest.mark.core
def test_undo_works_with_a_broken_configuration_and_a_read_only_state_directory(lab, vnuioa, web, no_balancing):
    place(vnuioa, web)
    lab.run(f"echo 'mdoe = \"observe' >>{CONFIG}")
    assert "not valid TOML" in vnuioa("pause").stderr
    vnuioa.wait_for(lambda: "PLACEMENT PAUSED" in vnuioa("top --batch").stdout, "top to show the pause")
    with read_only_state(lab), web.pings():
        assert "only until the host is rebooted" in vnuioa("resume").stdout
        assert "gave" in vnuioa("undo").stdout
        vnuioa.wait_ticks(3)
        assert web.runs_on(EVERYWHERE)
        assert "nothing to undo" in vnuioa("undo").stdout
    vnuioa.wait_for(lambda: not lab.out(RECORDS), "the record to go, now that it can")
    assert [action["kind"] for action in vnuioa.json("history")["actions"] if action["by"] == "pause"] == ["pause"]


@pytest.fixture
def sleeper(guests, no_balancing):
    guest = guests("sleeper", slot=4, mib=160).start(persistent=True).wait_until_up()
    guest.drag_to(0)
    return guest


@pytest.mark.core
def test_libvirts_pins_do_not_outlive_a_managed_save(lab, vnuioa, sleeper):
    place(vnuioa, sleeper, pin_via="libvirt")
    vnuioa.stop()
    sleeper.virsh("managedsave")
    assert re.search(PINS, sleeper.virsh("managedsave-dumpxml").stdout)
    assert "took our pins out" in vnuioa("undo").stdout
    assert not re.search(PINS, sleeper.virsh("managedsave-dumpxml").stdout)
    assert lab.out(RECORDS) == ""
    # The pins would have failed this start.
    lab.run("systemctl set-property --runtime machine.slice AllowedCPUs=0-1")
    try:
        sleeper.virsh("start")
    finally:
        lab.run("systemctl set-property --runtime machine.slice AllowedCPUs=0-3")
    assert (sleeper.runs_on(EVERYWHERE), re.search(PINS, sleeper.live_xml())) == (True, None)
    assert "Taint" not in sleeper.virsh("dominfo").stdout
    wait_for(sleeper.answers, "the restored guest to answer")


def test_libvirts_pins_are_undone_after_a_restore_and_while_libvirt_or_cpus_are_away(lab, vnuioa, sleeper):
    place(vnuioa, sleeper, pin_via="libvirt")
    vnuioa.stop()
    lab.run("virsh -q save sleeper /root/sleeper.saved; virsh -q restore /root/sleeper.saved; rm /root/sleeper.saved")
    assert sleeper.runs_on({2, 3})
    try:
        lab.run("pkill -STOP -x libvirtd")
        assert "stay in its live XML" in vnuioa("undo", check=False).stderr
        assert sleeper.runs_on(EVERYWHERE)
    finally:
        lab.run("pkill -CONT -x libvirtd")
    with offline(lab, 3):
        assert "CPUs 3 are offline" in vnuioa("undo", check=False).stderr
        assert lab.out(RECORDS)
    vnuioa("undo")
    assert (sleeper.runs_on(EVERYWHERE), lab.out(RECORDS)) == (True, "")


def test_a_mask_that_a_narrowed_slice_hides_is_undone_too(lab, vnuioa, web, no_balancing):
    place(vnuioa, web)
    vnuioa.stop()
    lab.run("systemctl set-property --runtime machine.slice AllowedCPUs=0-1")
    try:
        assert web.runs_on({0, 1})
        vnuioa("undo")
    finally:
        lab.run("systemctl set-property --runtime machine.slice AllowedCPUs=0-3")
    assert (web.runs_on(EVERYWHERE), lab.out(RECORDS)) == (True, "")


HOLD = """
import sys
from vnuioa.host.cpu.processes import identify
from vnuioa.managers.disk_holds import DiskHolds
from vnuioa.model.settings import Settings
holds, guest = DiskHolds(Settings()), (sys.argv[1], "web", identify("", int(sys.argv[2])))
holds.suspend(*guest)
holds.throttle(*guest, {sys.argv[3] + " rbps": 1 << 20})
"""


@pytest.mark.core
@pytest.mark.parametrize("mishap", ["rm", "truncate -s 20"])
def test_a_held_guest_is_let_go_though_its_record_is_lost(lab, vnuioa, web, mishap):
    scope = lab.out(f"cut -d: -f3 /proc/{web.pid}/cgroup").removesuffix("/libvirt/emulator")
    held = f"cd '/sys/fs/cgroup{scope}'; cat libvirt/vcpu0/cgroup.freeze io.max"
    lab.run(f"/opt/vnuioa/bin/python - $(virsh domuuid web) {web.pid} $(cat /sys/block/vda/dev)", stdin=HOLD)
    assert re.match(r"1\n.* rbps=1048576", lab.out(held))
    lab.run(f"{mishap} /run/vnuioa/held/*.json")
    assert "no longer held" in vnuioa("release-holds").stdout
    assert (lab.out(held), lab.out("ls /run/vnuioa/held")) == ("0", "")
    assert vnuioa("release-holds").stdout == ""


def test_what_the_first_release_placed_is_undone_by_this_one(lab, vnuioa, guests, no_balancing):
    # Not the shared guest: libvirt's live pins stay until a guest stops.
    guest = guests("veteran", slot=1, mib=160, extra="<iothreads>1</iothreads>").start().wait_until_up()
    guest.drag_to(0)
    masks = "grep . /proc/irq/*/smp_affinity_list"
    before = lab.out(masks)
    lab.put("/tmp/released.tar", released_source())
    vnuioa.configure(io_threshold=5, pin_via="libvirt", manage_irqs=True, exclude=["web"])
    with guest.pings():
        lab.run("mkdir -p /tmp/released; tar xf /tmp/released.tar -C /tmp/released")
        lab.run("PYTHONPATH=/tmp/released /opt/vnuioa/bin/python -m vnuioa apply")  # for its page mover too
    assert (guest.is_on(1), lab.out(masks) != before, bool(lab.out(RECORDS))) == (True, True, True)
    assert "pin" in [action["kind"] for action in vnuioa.json("history")["actions"]]
    vnuioa("undo")
    assert (guest.runs_on(EVERYWHERE), lab.out(masks), lab.out(RECORDS)) == (True, before, "")
