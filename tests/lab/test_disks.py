"""Regulation on an emulated drive with limited bandwidth. Holds are read from the cgroups."""

import json

import pytest

from testbed.lab.contention import contention
from testbed.waiting import wait_for

# Nothing is to move.
SETTINGS = {"batch": ["batch-*"], "io_threshold": 1e9, "move_gib_per_hour": 0}
OPERATOR = "rbps=max wbps=500000 riops=5000 wiops=max"


@pytest.fixture
def rig(lab, vnuioa):
    with vnuioa.unit(), contention(lab) as made:
        yield made


def state(lab):
    return json.loads(lab.out("cat /run/vnuioa/state.json"))


def guest_state(lab, guest):
    return next(each for each in state(lab)["snapshot"]["guests"] if each["definition"]["name"] == guest.name)


def kill_daemon_once(lab, vnuioa, condition):
    vnuioa.configure(mode="observe")  # so that the daemon that systemd starts next releases nothing
    pid = lab.out("systemctl show -P MainPID vnuioa")
    caught = f"{condition} && kill -STOP {pid} && {condition}"
    lab.run(f"until {caught}; do kill -CONT {pid}; sleep 0.1; done; kill -9 {pid}", timeout=90)


def test_regulation_protects_a_guest_and_no_hold_outlives_the_daemon(lab, vnuioa, rig):
    one, two = rig.batch
    groups = [rig.cgroup(guest) for guest in (one, two, rig.protected)]
    operators = f"{lab.out('cat /sys/block/$(basename $(readlink /dev/lab/one))/dev')} {OPERATOR}"
    lab.run(f"echo {operators} >{groups[0]}/io.max")

    def limits():
        return lab.out("; ".join(f"cat {group}/io.max; echo ." for group in groups)).replace("\n", "").split(".")[:3]

    vnuioa.configure(regulate_disks="throttle", **SETTINGS)
    lab.run("systemctl start vnuioa")
    vnuioa.wait_ticks(1)

    rig.run_in(one, "ioping -q -D -L -s 64k -S 64m -i 50ms -w 5 /dev/vda >/dev/null 2>&1 </dev/null &")
    calm = rig.measure(4)
    assert limits() == [operators, "", ""]
    assert [outcome for outcome in state(lab)["recent"] if outcome["kind"] == "hold"] == []

    vnuioa("pause")
    # Swapping is the guest's traffic too.
    lab.run(f"swapon /dev/lab/swap; echo '4M swappiness=200' >{groups[1]}/memory.reclaim || true")
    wait_for(lambda: "lab-swap" in [use["volume"] for use in guest_state(lab, two)["disks"]], "swap to show", 20)
    lab.run("swapoff -a")

    rig.flood()
    free = rig.measure(8)
    drive = state(lab)["snapshot"]["drives"][rig.drive]
    assert (drive["drive"]["node"], drive["busy"] > 0.5, drive["wait_ms"] > 50) == (1, True, True)
    assert (rig.drive, "lab-one") in [(use["drive"], use["volume"]) for use in guest_state(lab, one)["disks"]]
    assert limits() == [operators, "", ""]

    vnuioa("resume")
    wait_for(lambda: all(limit and "rbps=max" not in limit for limit in limits()[:2]), lambda: f"holds: {limits()}")
    assert limits()[0].endswith("wbps=500000 riops=5000 wiops=max")
    wait_for(lambda: not state(lab)["regulation"]["bounds"][rig.drive]["exceeded"], "the queue to drain", 30)
    vnuioa.wait_ticks(2)
    regulated = rig.measure(15)
    print(f"calm {calm}\nsaturated {free}\nregulated {regulated}")
    assert regulated.p99_ms <= free.p99_ms / 2
    assert regulated.mib_per_s >= 0.8 * free.mib_per_s
    assert limits()[2] == ""
    assert "iotune" not in two.live_xml()

    kill_daemon_once(lab, vnuioa, f"grep -q 'rbps=[0-9]' {groups[1]}/io.max")
    wait_for(lambda: limits() == [operators, "", ""], lambda: f"the throttles to go: {limits()}", 30)

    # A low bound and floor keep both suspended for long.
    slow = {
        "disk_bounds": {"/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_slow": 0.5},
        "hold_floor_mib_per_s": 0.1,
        "hold_max_s": 30,
    }
    vnuioa.configure(regulate_disks="suspend", **SETTINGS, **slow)
    lab.run("systemctl restart vnuioa")
    frozen = [f"grep -q 'frozen 1' {group}/libvirt/vcpu0/cgroup.events" for group in groups[:2]]
    paused = wait_for(lambda: [g for g, test in zip(rig.batch, frozen, strict=True) if lab.succeeds(test)], "a hold")[0]
    paused.virsh("suspend", timeout=15)
    vnuioa.wait_ticks(2)
    assert paused.state() == "paused"

    rig.run_in(rig.protected, "ioping -q -D -i 50ms -w 60 /dev/vda >/dev/null 2>&1 </dev/null &")
    other = 1 - rig.batch.index(paused)
    kill_daemon_once(lab, vnuioa, f"grep -q 1 {groups[other]}/libvirt/vcpu0/cgroup.freeze")
    wait_for(lambda: not lab.succeeds(" || ".join(frozen)), "the guests to thaw", 30)
    wait_for(rig.batch[other].answers, "it to run")
    assert paused.state() == "paused"
