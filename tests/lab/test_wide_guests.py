"""Guests with cells, pins and orders, and a boot storm, with the results read from /proc and from inside the guest."""

import json
import re

import pytest

from testbed.lab.cells import CELL_MIB, assert_tuned_hugepages_land, cells_of
from testbed.lab.contention import SHELL
from testbed.lab.guests import Guest
from testbed.lab.machine import pf_bus
from testbed.waiting import wait_for

EVERYWHERE = {0, 1, 2, 3}
ONE_SWITCH = f"""
node = [{{ id = 0, cpus = "0-3", memory_mib = 4096, distances = [10] }}]
gpu = [{{ name = "gpu", node = 0, pci = "0000:{pf_bus(0):02x}:00.0", switch = "one" }}]
nic = [{{ name = "nic", node = 0, pci = "0000:{pf_bus(1):02x}:00.0", switch = "one" }}]
"""
PROFILES = "/var/lib/vnuioa/profiles.json"


@pytest.fixture(scope="module")
def installed(emulator):
    emulator.run("vnuioa setup")
    yield
    emulator.run("vnuioa setup --remove")


@pytest.fixture
def hook(installed, lab, vnuioa):
    lab.run("sync; echo 3 >/proc/sys/vm/drop_caches")
    yield vnuioa
    print(lab.out("journalctl -t vnuioa-hook -n 10 -o cat --no-pager"))


def with_two_vfs(lab, guests, name, **options):
    """Its first VF is on node 1, and its second on node 0."""
    second = Guest(lab, name, "vf", node=0, slot=1).vf_xml()
    return guests(name, "vf", mib=2 * CELL_MIB, vcpu="<vcpu>2</vcpu>", devices=second, **options)


def cells(mib):
    return "<numa>" + "".join(f"<cell id='{n}' cpus='{n}' memory='{mib}' unit='MiB'/>" for n in (0, 1)) + "</numa>"


def test_each_cell_starts_on_a_node_of_its_own_without_a_change_to_the_xml(lab, hook, guests):
    guest = with_two_vfs(lab, guests, "wide", cpu=cells(CELL_MIB)).start(paused=True, persistent=True)
    nodes, shares = zip(*cells_of(guest), strict=True)
    assert (guest.has_vf(), sorted(nodes), min(shares) >= 0.95) == (True, [0, 1], True)
    assert not re.search("numatune|cputune", guest.live_xml() + lab.out("cat /etc/libvirt/qemu/wide.xml"))
    assert not lab.succeeds("pgrep -f '[v]nuioa.hook'")
    guest.virsh("resume")  # the firmware has QEMU pin some of the RAM anew
    assert min(share for _, share in cells_of(guest.wait_until_booted())) >= 0.95
    hook("undo")
    assert guest.runs_on(EVERYWHERE)


@pytest.mark.core
def test_so_does_each_cell_of_hugepages(hugepages, hook, guests):
    guest = guests("huge", mib=2 * 320, vcpu="<vcpu>2</vcpu>", cpu=cells(320), extra=hugepages).start(paused=True)
    nodes, shares = zip(*cells_of(guest, 320), strict=True)
    assert (sorted(nodes), min(shares) >= 0.95) == ([0, 1], True)


def test_a_tuned_guest_boots_and_sees_which_node_each_device_is_on(lab, hook, guests):
    script = "for d in /sys/bus/pci/devices/*; do echo seen $(cat $d/class $d/numa_node) $(cat $d/net/*/address); done"
    guest = with_two_vfs(lab, guests, "tuned", script=f"{script}; echo all seen")
    guest.write()
    lab.run(
        f"virsh -q define {guest.file}; vnuioa tune tuned >/tmp/tuned.xml; virsh -q define --validate /tmp/tuned.xml"
    )
    assert hook("tune tuned --diff").stdout == ""
    guest.virsh("start")
    wait_for(lambda: lab.succeeds(f"grep -q '^all seen' {guest.console}"), "the guest to list its devices", 240, 1)
    seen = re.findall(r"^seen 0x020000 (-?\d) 52:54:00:aa:0(\d)", lab.out(f"cat {guest.console}"), re.MULTILINE)
    placed = cells_of(guest)
    assert sorted((placed[int(cell)][0], int(node)) for cell, node in seen) == [(0, 0), (1, 1)], seen
    assert min(share for _, share in placed) >= 0.99


def test_a_tuned_guest_with_hugepages_boots_with_each_cell_on_its_node(lab, vnuioa, guests, hugepages):
    assert_tuned_hugepages_land(lab, guests, hugepages)


def test_devices_that_share_a_switch_on_the_host_share_one_in_the_tuned_guest(lab, vnuioa, guests):
    """The lab has neither a GPU nor a switch, so a scenario says that two of its VFs are a GPU and a NIC under one."""
    script = "for d in /sys/bus/pci/devices/*; do echo seen $(cat $d/class) $(readlink $d); done; echo all seen"
    second_vf = Guest(lab, "paired", "pci", node=0, slot=1).vf_xml()
    guest = guests("paired", "pci", devices=second_vf, script=script)
    guest.write()
    lab.put("/tmp/switch.toml", ONE_SWITCH)
    lab.run(f"vnuioa tune {guest.file} --scenario /tmp/switch.toml >/tmp/tuned.xml")
    lab.run("virsh -q create --validate /tmp/tuned.xml")
    wait_for(lambda: lab.succeeds(f"grep -q '^all seen' {guest.console}"), "the guest to list its devices", 240, 1)
    paths = re.findall(r"^seen 0x020000 \S*/pci0000:00/(\S+)", lab.out(f"cat {guest.console}"), re.MULTILINE)
    first, second = (path.split("/") for path in paths)
    # A root port, the switch's upstream port, a downstream port, and the device.
    assert (len(first), first[:2], first[2] != second[2]) == (4, second[:2], True)


def test_a_guest_is_placed_within_its_pins_and_undone(lab, hook, guests):
    pool = "<cputune><vcpupin vcpu='0' cpuset='1-3'/><emulatorpin cpuset='0-2'/></cputune>"
    hook.configure(within_pins=["pool", "stuck"])
    guest = guests("pool", "vf", mib=128, extra=pool).start(paused=True)
    pins = re.search("<cputune>.*</cputune>", guest.live_xml(), re.DOTALL)[0]
    assert (guest.masks(), guest.share_on(1) >= 0.99) == ({frozenset({2, 3}), frozenset({2})}, True)
    hook("undo")
    assert all(cpus == ({1, 2, 3} if "CPU 0" in name else {0, 1, 2}) for name, cpus in guest.threads().values())
    assert pins in guest.live_xml()
    assert "cpuset='1-3'" in pins
    # An emulator pin on the other node fails no start, and is named.
    stuck = guests("stuck", "vf", slot=1, mib=128, extra="<cputune><emulatorpin cpuset='0'/></cputune>")
    assert (stuck.start(paused=True).masks(), stuck.share_on(0) >= 0.99) == ({frozenset({0}), frozenset({0, 1})}, True)
    assert "its emulatorpin is on node 0, but its NIC pf1 is on node 1" in hook.status_of(stuck)["reason"]


def test_place_and_drain_move_a_guest_with_the_daemon_or_without(lab, hook, guests, no_balancing):
    immediate = "<memoryBacking><allocation mode='immediate'/></memoryBacking>"
    hook.configure(exclude=["web"])
    guest = guests("moved", mib=64, extra=immediate).start(paused=True)
    assert guest.is_on(1)
    hook("place moved --node 0")
    assert guest.is_on(0)
    hook.start()
    hook.wait_ticks(2)
    unmet = json.loads(hook("drain 0 --json", check=False).stdout)["unmet"]
    assert (guest.is_on(1), [each["vm"] for each in unmet if each["vm"] != "web"]) == (True, [])
    hook("undo")
    assert (guest.runs_on(EVERYWHERE), lab.succeeds("test -e /var/lib/vnuioa/orders.json")) == (True, False)


def test_after_a_reboot_the_busy_vf_guest_ends_beside_its_nic_though_it_starts_last(lab, hook, guests):
    quiet = [guests(f"quiet{slot}", "vf", slot=slot, mib=128) for slot in (1, 2, 3)]
    busy = guests("busy", "vf", mib=128)
    # A node has room for two, each counted as half a CPU. Nothing is remembered yet, so the last is stranded.
    hook.configure(exclude=["web"], overload_percent=55)
    for guest in (*quiet, busy):
        guest.start(paused=guest is not busy, persistent=True).virsh("autostart")
    assert busy.share_on(0) >= 0.99
    with busy.wait_until_up().traffic():
        hook.configure(exclude=["web"], overload_percent=55, mode="start-only")
        hook.start()
        hook.wait_ticks(18)
        hook.stop()
    for guest in (*quiet, busy):
        guest.virsh("destroy")
    # The lab's disk does not outlive a reboot, so the profiles are given an earlier boot's id instead.
    lab.run(f'sed -i "s/$(cat /proc/sys/kernel/random/boot_id)/earlier/g" {PROFILES}')
    print(lab.out(f"cat {PROFILES}"))
    for guest in (*quiet, busy):
        guest.virsh("start", "--paused")
    assert (busy.share_on(1) >= 0.99, busy.runs_on(lab.cpus(1))) == (True, True)
    assert "is kept for busy, expected to start" in lab.out("journalctl -t vnuioa-hook -n 4 -o cat")


def test_each_queues_vhost_worker_runs_on_the_cell_of_the_vcpu_that_it_serves(lab, hook, guests):
    """Which worker serves which vCPU is not taken on trust: each vCPU sends in turn, and one worker wakes for it."""
    guest = guests("queues", mib=2 * 128, vcpu="<vcpu>2</vcpu>", cpu=cells(128), queues=2, script=SHELL)
    guest.extra = "<memoryBacking><allocation mode='immediate'/></memoryBacking>"
    guest.start().wait_until_up()
    wait_for(lambda: lab.succeeds(f"ip netns exec peer nc -z {guest.address} 23"), "its shell")
    workers = [tid for tid, (name, _) in guest.threads().items() if name.startswith("vhost-")]

    def wakeups():
        return {tid: int(lab.out(f"cut -d' ' -f3 /proc/{tid}/schedstat")) for tid in workers}

    def worker_of(vcpu):
        before = wakeups()
        sending = f"taskset {1 << vcpu} ping -q -c 100 -i 0.02 192.0.2.1\nexit\n"
        lab.run(f"ip netns exec peer nc -w 120 {guest.address} 23", stdin=sending)
        woken = {tid: count - before[tid] for tid, count in wakeups().items()}
        print(f"vCPU {vcpu} woke {woken}")
        return max(woken, key=woken.get)

    serving = [worker_of(0), worker_of(1)]

    def are_beside_their_vcpus():
        threads = guest.threads()
        of_vcpus = [dict(threads.values())[f"CPU {vcpu}/KVM"] for vcpu in (0, 1)]
        print(of_vcpus, [threads[tid] for tid in serving])
        return [threads[tid][1] for tid in serving] == of_vcpus and sorted(map(sorted, of_vcpus)) == [[0, 1], [2, 3]]

    assert are_beside_their_vcpus()
    hook("undo")
    assert guest.runs_on(EVERYWHERE)

    # The daemon does the same for a running guest, and libvirt's pin of the emulator holds all the workers.
    hook("resume")
    hook.configure(pin_via="libvirt", io_threshold=1, exclude=["web"])  # which other tests share, and need unpinned
    with guest.pings():
        hook.start()
        hook.wait_for(are_beside_their_vcpus, "the workers to join their vCPUs")
        assert "single queue" not in hook("explain queues").stdout
    hook.kill()
    hook("undo")
    assert guest.runs_on(EVERYWHERE)
