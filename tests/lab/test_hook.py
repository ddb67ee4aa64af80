"""The hook, with the daemon stopped."""

import re

import pytest

from testbed.lab.guests import start_together
from testbed.lab.product import CONFIG
from testbed.nova import FLOATING, PINNED, nova_domain
from testbed.waiting import wait_for

HOOKS = "/etc/libvirt/hooks/qemu.d"
EVERYWHERE = {0, 1, 2, 3}
RECORDS = "find /var/lib/vnuioa -type f -not -path '*/last-good/*'"


def install(lab):
    lab.run(f"mkdir -p {HOOKS}; rm -f /tmp/other-hook")
    lab.put(f"{HOOKS}/zz-other", '#!/bin/sh\necho "$2 $(grep -c "<name>")" >>/tmp/other-hook\n')
    lab.put(f"{HOOKS}/vnuioa", "#!/bin/sh\n# an earlier release's, which must leave no copy behind\n")
    lab.run(f"chmod +x {HOOKS}/*; vnuioa setup")


@pytest.fixture(scope="module")
def removed_at_the_end(emulator):
    yield
    emulator.run(f"vnuioa setup --remove; rm {HOOKS}/zz-other; systemctl reload libvirtd")
    assert emulator.out(f"find {HOOKS} /etc/systemd/system -name '*vnuioa*'") == ""


@pytest.fixture
def hook(removed_at_the_end, lab, vnuioa):
    lab.run(f"rm {CONFIG}")
    lab.once(install)
    vnuioa.configure()
    yield vnuioa
    print(vnuioa.host.out("journalctl -t vnuioa-hook -n 20 -o cat --no-pager"))


def limits(lab):
    return lab.out("find /run/systemd/system -name 'machine-qemu*'")


def assert_placed(guest, node):
    assert guest.share_on(node) >= 0.99, guest.ram()
    assert guest.runs_on(guest.host.cpus(node))


def test_ten_of_ten_vf_guests_start_beside_their_nic_whatever_their_name(lab, hook, guests):
    pool = "<network><name>pool1</name><forward mode='hostdev' managed='yes'><pf dev='pf1'/></forward></network>"
    lab.run("virsh net-destroy pool1 || true; virsh net-create /dev/stdin", stdin=pool)
    names = ["plain", "two words", "größe-日本", "x" * 120, "--..a..--b.", "日本", "$(id) 'q' \"q\" *", "p", "q", "r"]
    kinds = ["vf"] * 7 + ["pool", "pci", "vf"]
    ten = [guests(name, kind, node=n % 2, mib=128) for n, (name, kind) in enumerate(zip(names, kinds, strict=True))]
    for pair in zip(ten[::2], ten[1::2], strict=True):  # one on each node, which halves the wait
        for guest in start_together(pair, persistent=pair[0].name == "q"):
            assert guest.has_vf()
            assert_placed(guest, guest.node)
            guest.virsh("destroy")
        assert limits(lab) == ""
    assert lab.out(RECORDS) == ""
    assert lab.out("grep -c '^started 1' /tmp/other-hook") == "11"  # with setup's probe
    assert lab.out(f"ls -A {HOOKS}").split() == ["vnuioa", "zz-other"]
    assert not lab.succeeds("systemctl is-active vnuioa || pgrep -f '[v]nuioa.hook'")


@pytest.mark.core
def test_three_guests_start_at_once_and_a_fourth_is_not_promised_their_room(hook, guests):
    three = start_together([guests(f"g{slot}", "vf", slot=slot, mib=128) for slot in range(3)])
    assert min(guest.share_on(1) for guest in three) >= 0.99
    # No daemon watches them, and the node has only two CPUs.
    assert sorted(len(mask) for guest in three for mask in guest.masks()) == [2, 2, 4]
    for guest in three:
        guest.virsh("destroy")
    # Neither touches its RAM, so only the ledger knows that one node cannot hold both.
    large = start_together([guests(f"large{slot}", slot=slot, mib=900) for slot in range(2)])
    assert {frozenset(guest.masks().pop()) for guest in large} == {frozenset({0, 1}), frozenset({2, 3})}


def free_mib(lab, node):
    return int(lab.out(f"grep MemFree /sys/devices/system/node/node{node}/meminfo").split()[3]) >> 10


@pytest.mark.core
def test_page_cache_on_the_nics_node_is_freed(lab, hook, guests):
    kills = lab.out_of_memory_kills()
    lab.run("truncate -s 2200M /root/filler; numactl --membind=1 dd if=/root/filler of=/dev/null bs=4M")
    try:
        assert free_mib(lab, 1) < 150
        assert_placed(guests("cached", "vf").start(paused=True), 1)
        assert lab.out_of_memory_kills() == kills
    finally:
        lab.run("rm /root/filler")


def test_with_the_nics_node_nearly_full_the_guest_starts_elsewhere_and_status_says_why(lab, hook, guests):
    lab.run("sync; echo 3 >/proc/sys/vm/drop_caches")
    lab.run(f"numactl --membind=1 fallocate -l {free_mib(lab, 1) - 200}M /dev/shm/filler")
    try:
        guest = guests("crowded", "vf").start(paused=True)
    finally:
        lab.run("rm /dev/shm/filler")
    assert_placed(guest, 0)
    reason = hook.status_of(guest)["reason"]
    assert re.search(r"Starting on node 0\. Its NIC pf1 is on node 1, but node 1 has room for only \d+ MiB", reason)


def test_a_guests_own_cpuset_pins_and_bindings_never_fail_its_start(hugepages, lab, hook, guests):
    metadata = "<metadata><v:guest xmlns:v='urn:vnuioa:guest:1' manage='no'/></metadata>"
    pins = "<cputune><vcpupin vcpu='0' cpuset='0'/><emulatorpin cpuset='0'/></cputune>"
    cases = [
        ({"vcpu": "<vcpu cpuset='0'>1</vcpu>"}, {0}),
        ({"vcpu": "<vcpu cpuset='1-2'>1</vcpu>"}, {2}),
        ({"extra": pins}, {0}),
        ({"extra": "<numatune><memory mode='strict' nodeset='0'/></numatune>"}, EVERYWHERE),
        ({"extra": metadata}, EVERYWHERE),
        ({"extra": hugepages}, {2, 3}),
    ]
    for pair in zip(cases[::2], cases[1::2], strict=True):
        started = start_together([guests(f"own{n}", slot=n, mib=64, **options) for n, (options, _) in enumerate(pair)])
        for guest, (options, cpus) in zip(started, pair, strict=True):
            assert dict(guest.threads().values())["CPU 0/KVM"] == cpus, options
            if options.get("extra") == hugepages:
                assert_placed(guest, 1)
            guest.virsh("destroy")


def test_a_guest_starts_beside_its_passed_through_drive(lab, hook, guests):
    address = lab.out(f"cat /sys/block/{lab.drive('fast')}/device/address")
    bus, slot, function = address[5:7], address[8:10], address[11]
    source = f"<source><address bus='0x{bus}' slot='0x{slot}' function='{function}'/></source>"
    # Its NIC is on the other node, and would draw it there.
    guest = guests("owner", node=0, slot=5, mib=128, devices=f"<hostdev type='pci' managed='yes'>{source}</hostdev>")
    try:
        guest.start(paused=True)
        assert_placed(guest, 1)
        refusal = hook("rehome owner --force", check=False)
        assert refusal.returncode == 1
        assert "not a VF" in refusal.stderr
    finally:
        guest.remove()
        wait_for(lambda: lab.succeeds("test -e /dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_fast"), "the drive to come back")


def test_novas_floating_instance_is_placed_within_its_fence_and_its_pinned_one_left_alone(lab, hook, guests, corpus):
    for shape, cpus, reason in ((FLOATING, {3}, "node 1"), (PINNED, {0}, "operator")):
        guest = guests("instance-00000001", mib=128)
        guest.xml = lambda shape=shape: nova_domain(corpus, shape, runnable_on="br1")
        guest.start(paused=True, persistent=True)
        assert guest.runs_on(cpus)
        assert guest.share_on(min(cpus) // 2) >= 0.95
        assert reason in hook.status_of(guest)["reason"]
        assert re.findall("<vcpupin.*", guest.live_xml()) == re.findall("<vcpupin.*?>", shape)
        guest.remove()


def test_a_failed_start_leaves_nothing(lab, hook, guests):
    option = (
        "<commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'><arg value='-no-such-option'/></commandline>"
    )
    with pytest.raises(AssertionError, match="no-such-option"):
        guests("doomed", extra=option).start()
    assert "doomed: Starting on node 1" in lab.out("journalctl -t vnuioa-hook -n 5 -o cat")
    assert (limits(lab), lab.out(RECORDS)) == ("", "")


def test_a_hook_that_cannot_journal_does_nothing(lab, hook, guests):
    state = "/var/lib/vnuioa"
    lab.run(f"mkdir -p {state}; mount -t tmpfs -o size=64k none {state}; fallocate -l 64k {state}/filler")
    try:
        guest = guests("unrecorded", mib=64).start(paused=True)
    finally:
        lab.run(f"umount {state}")
    assert (guest.runs_on(EVERYWHERE), limits(lab)) == (True, "")
    assert "No space left" in lab.out("journalctl -t vnuioa-hook -n 2 -o cat")


def test_with_the_package_deleted_guests_start_and_survive_a_libvirt_restart(lab, hook, guests):
    placed = guests("placed", mib=64).start(paused=True)
    lab.run("mv /opt/vnuioa /opt/gone")
    try:
        unplaced = guests("unplaced", slot=1, mib=64).start(paused=True)
        pids = placed.pid, unplaced.pid
        lab.run("systemctl restart libvirtd")
        wait_for(lambda: lab.out("tail -n 2 /tmp/other-hook").count("reconnect") == 2, "libvirt to reconnect")
        assert (placed.state(), unplaced.state(), placed.pid, unplaced.pid) == ("paused", "paused", *pids)
    finally:
        lab.run("mv /opt/gone /opt/vnuioa")
    assert unplaced.runs_on(EVERYWHERE)


def test_a_placed_guest_boots_grows_is_restored_and_migrates_as_if_untouched(lab, hook, guests, small_host):
    guest = guests("nomad", mib=160, vcpu="<vcpu current='1'>2</vcpu>").start().wait_until_up()
    assert_placed(guest, 1)
    guest.virsh("save", "/root/nomad.saved")
    assert "pin " not in lab.out("virsh save-image-dumpxml /root/nomad.saved")
    lab.run("virsh restore /root/nomad.saved; rm /root/nomad.saved")
    assert_placed(guest, 1)

    other = small_host()
    guest.virsh("migrate", "--live qemu+ssh://lab1/system tcp://lab1")
    guest.host = other
    assert (guest.state(), guest.masks()) == ("running", {frozenset({0, 1})})
    guest.virsh("migrate", "--live qemu+ssh://lab0/system tcp://lab0")
    guest.host = lab
    assert_placed(guest, 1)
    assert "Taint" not in guest.virsh("dominfo").stdout

    # The hardest case: the guest is idle, and the daemon has never seen it with all its vCPUs at home.
    guest.virsh("setvcpus", "2 --live")
    assert ("CPU 1/KVM", EVERYWHERE) in guest.threads().values()
    hook.start()
    hook.wait_for(lambda: guest.runs_on({2, 3}), "the new vCPU to join the others")
    guest.virsh("vcpupin", "0 0 --live")
    hook.wait_for(lambda: guest.masks() == {frozenset({0}), frozenset(EVERYWHERE)}, "our masks to be released")
    assert "operator" in hook.status_of(guest)["reason"]
    assert "<vcpupin vcpu='0' cpuset='0'/>" in guest.virsh("dumpxml", "--migratable").stdout


def test_a_failover_guest_starts_beside_its_nic(hook, guests):
    guest = guests("failover", "failover", node=0, mib=160).start().wait_until_up()
    wait_for(guest.has_vf, "the guest to take its VF")
    assert_placed(guest, 0)


def test_an_operators_limit_on_every_scope_is_a_fence_and_stays(lab, hook, guests):
    directory = "/etc/systemd/system/machine-.scope.d"
    lab.put(f"{directory}/override.conf", "[Scope]\nAllowedCPUs=1 2\n")
    try:
        lab.run("systemctl daemon-reload")
        guest = guests("fenced", "vf", mib=64).start(paused=True)
        assert (guest.share_on(1) >= 0.99, guest.runs_on({2})) == (True, True)
        hook("undo")
        assert (guest.runs_on({1, 2}), limits(lab)) == (True, "")
        lab.run("systemctl daemon-reload")
        assert guest.runs_on({1, 2})
    finally:
        lab.run(f"rm -r {directory}; systemctl daemon-reload")
        # It also fenced the guest that other tests share, and the kernel will not let systemd empty a live CPU set.
        lab.run("echo 0-3 | tee /sys/fs/cgroup/machine.slice/*.scope/cpuset.cpus")


def test_a_stopped_guests_hugepages_stay_free_for_it(hugepages, hook, guests):
    bound = guests("bound", slot=1, extra=f"{hugepages}<numatune><memory mode='strict' nodeset='1'/></numatune>")
    bound.write()
    bound.host.run(f"virsh -q define {bound.file}")
    early = guests("early", extra=hugepages).start(paused=True)
    assert_placed(early, 0)
    assert "256 MiB is kept for guests that are bound there" in hook.status_of(early)["reason"]
    bound.virsh("start", "--paused")
    assert bound.share_on(1) == 1


def test_a_guest_wider_than_a_node_keeps_its_cpus(hook, guests):
    assert guests("wide", mib=64, vcpu="<vcpu>3</vcpu>").start(paused=True).runs_on(EVERYWHERE)


def test_the_hook_takes_our_pins_out_of_a_managed_save(lab, hook, guests):
    guest = guests("dormant", mib=32).start(paused=True, persistent=True)
    mark = "<pins><pin group='vcpu0' cpuset='2-3'/></pins>"
    guest.virsh("metadata", f'--live --uri urn:vnuioa:pins:1 --key vnuioa-pins --set "{mark}"')
    guest.virsh("vcpupin", "0 2-3 --live")
    guest.virsh("emulatorpin", "0-1 --live")
    guest.virsh("managedsave")
    saved = guest.virsh("managedsave-dumpxml").stdout
    assert (re.findall(r"<(\w+pin) ", saved), "vnuioa" in saved) == (["emulatorpin"], False)


def test_a_guest_is_placed_where_the_units_of_both_libvirt_daemons_exist(lab, hook, guests):
    """libvirt orders each scope after both. Looking for the missing one is what makes systemd see new drop-ins."""
    lab.put("/etc/systemd/system/virtqemud.service", "[Service]\nExecStart=/usr/bin/sleep infinity\n")
    lab.run("systemctl daemon-reload; systemctl start virtqemud")
    try:
        assert_placed(guests("first", "vf", node=0, mib=128).start(paused=True), 0)
        assert_placed(guests("second", "vf", mib=128).start(paused=True), 1)
        assert hook.json("setup --check")["shortfall"] is None
        # Without our nudge the drop-in is ignored, and that is noticed.
        lab.put("/usr/local/sbin/systemctl", '#!/bin/sh\n[ "$1" = show ] || exec /usr/bin/systemctl "$@"\n')
        lab.run("chmod +x /usr/local/sbin/systemctl")
        assert "systemd ignored the drop-in" in hook("setup --check", check=False).stderr
    finally:
        lab.run("rm -f /usr/local/sbin/systemctl /etc/systemd/system/virtqemud.service; systemctl stop virtqemud")
        lab.run("systemctl daemon-reload")
