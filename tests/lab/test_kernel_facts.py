"""What the kernel does with guests that really run, read from /proc and /sys, and what vNUIOA makes of it."""

import statistics
import time

import pytest

from testbed.lab.other_guests import PlainGuest
from testbed.waiting import wait_for
from vnuioa.host.memory.damon import MONITORS

EVERYWHERE = {0, 1, 2, 3}
HALT_POLL_NS = "/sys/module/kvm/parameters/halt_poll_ns"
LONG_POLL_NS = 200_000_000  # the emulator is slow, so a guest's naps are long
RECOVERY_THREAD = "kvm-nx-lpage-re"  # the kernel keeps 15 characters of a name
IMAGE = "/srv/kernel-facts.img"
PREALLOCATED = "<memoryBacking><allocation mode='immediate'/></memoryBacking>"
FLUSH_FOR_EVER = "while true; do dd if=/dev/zero of=/dev/vda bs=4k count=1 conv=fsync 2>/dev/null; sleep 1; done"
STARTS = 3
NOTICED_WITHIN_S = 15  # a few seconds, and the emulator's slowness


@pytest.fixture(scope="module")
def installed(emulator):
    emulator.run("vnuioa setup")
    yield
    emulator.run("vnuioa setup --remove")


@pytest.fixture
def hook(installed, lab, vnuioa):
    vnuioa.configure(mode="active", exclude=["web"])
    lab.run("sync; echo 3 >/proc/sys/vm/drop_caches")
    yield vnuioa
    print(lab.out("journalctl -t vnuioa-hook -n 4 -o cat --no-pager"))


@pytest.fixture
def image(lab):
    lab.run(f"truncate -s 16M {IMAGE}")
    yield
    lab.run(f"rm -f {IMAGE}")


def disk_served_by(backend):
    driver = f"<driver name='qemu' type='raw' io='{backend}' iothread='1'/>"
    return f"<disk type='file'>{driver}<source file='{IMAGE}'/><target dev='vda' bus='virtio'/></disk>"


def masks_of(guest, prefix):
    """Returns the CPUs of each thread whose name begins with the prefix."""
    return [cpus for name, cpus in guest.threads().values() if name.startswith(prefix)]


def cgroups_of(guest, prefix):
    """Returns the last part of the cgroup of each thread whose name begins with the prefix."""
    tids = [tid for tid, (name, _) in guest.threads().items() if name.startswith(prefix)]
    return {guest.host.out(f"cat /proc/{tid}/cgroup || true").rpartition("/")[2] for tid in tids}


def wait_until_resting(lab, vnuioa):
    vnuioa.wait_for(lambda: lab.succeeds("grep -rqs '\"resting\": *true' /run/vnuioa"), "the daemon to rest")


def cpu_and_polling(lab, pid):
    """Returns the CPUs that the process keeps busy, and those of them that only poll, over a few seconds."""
    counters = f"/sys/kernel/debug/kvm/{pid}-*/halt_poll_*_ns"
    look = f"cut -d' ' -f1 /proc/uptime; cut -d' ' -f14,15 /proc/{pid}/stat; cat {counters}"
    numbers = [float(word) for word in lab.out(f"{look}; sleep 4; {look}").split()]
    seconds, user, system, failed, succeeded = (new - old for old, new in zip(numbers[:5], numbers[5:], strict=True))
    return (user + system) / 100 / seconds, (failed + succeeded) / 1e9 / seconds


def test_halt_polling_is_not_load(lab, vnuioa, web):
    vnuioa.configure(mode="observe")
    lab.run(f"echo {LONG_POLL_NS} >{HALT_POLL_NS}")
    try:
        with web.pings(0.05):
            vnuioa.start()
            vnuioa.wait_ticks(3)
            busy, polling = cpu_and_polling(lab, web.pid)
            load = statistics.median(vnuioa.status_of(web)["cpu_load"] for _ in range(5))
    finally:
        lab.run(f"echo 0 >{HALT_POLL_NS}")
    print(f"QEMU used {busy:.2f} CPUs, of which {polling:.2f} polled; the daemon saw a load of {load:.2f}")
    assert polling > 0.5
    assert load < busy - polling / 2


def start_with_a_cell_on_each_node(guest):
    """Boots the guest. The hook steers its first touch against the clock, and can lose on a busy emulator."""
    for _ in range(STARTS):
        guest.remove()
        guest.start(paused=True)
        if sorted(map(sorted, masks_of(guest, "CPU "))) == [[0, 1], [2, 3]]:
            guest.virsh("resume")
            guest.wait_until_booted()
            return
        print("both cells landed on one node")
    pytest.fail(f"both cells landed on one node in {STARTS} starts")


def test_a_running_guest_with_two_cells_is_pinned_with_the_threads_that_its_threads_made(lab, hook, guests, image):
    cells = "".join(f"<cell id='{n}' cpus='{n}' memory='320' unit='MiB'/>" for n in (0, 1))
    second_vf = guests("wide", "vf", node=0, slot=1).vf_xml()
    guest = guests(
        "wide",
        "vf",
        mib=640,
        vcpu="<vcpu>2</vcpu>",
        cpu=f"<numa>{cells}</numa>",
        extra="<iothreads>1</iothreads>",
        devices=second_vf + disk_served_by("threads"),
        script=FLUSH_FOR_EVER,
    )
    start_with_a_cell_on_each_node(guest)
    wait_for(lambda: "iothread1" in cgroups_of(guest, "worker"), "a worker in the I/O thread's cgroup")
    (born_in,) = cgroups_of(guest, RECOVERY_THREAD)
    assert born_in.startswith("vcpu")

    guest.let_float()
    hook.configure(mode="active", exclude=["web"], io_threshold=0.1)
    applied = hook("apply", check=False)
    print(applied.stdout, applied.stderr, guest.threads())
    assert (applied.returncode, "through libvirt" in applied.stdout) == (0, True)
    assert sorted(map(sorted, masks_of(guest, "CPU "))) == [[0, 1], [2, 3]]
    assert masks_of(guest, RECOVERY_THREAD) == masks_of(guest, f"CPU {born_in.removeprefix('vcpu')}/")
    assert [action for action in hook.json("plan")["actions"] if action["kind"] == "pin"] == []
    hook("undo")
    assert guest.runs_on(EVERYWHERE)


def test_the_workers_of_io_uring_follow_a_move_and_an_undo(lab, hook, guests, image, no_balancing):
    guest = guests("ring", extra="<iothreads>1</iothreads>", devices=disk_served_by("io_uring"), script=FLUSH_FOR_EVER)
    guest.start().wait_until_booted()
    print("at the start:", wait_for(lambda: masks_of(guest, "iou-wrk"), "a worker"), masks_of(guest, "IO iothread1"))
    guest.virsh("suspend")  # so that no further worker is born
    hook("place ring --node 0")
    moved = masks_of(guest, "iou-wrk")
    hook("undo")
    undone = masks_of(guest, "iou-wrk")
    print("after a move to node 0:", moved, "after undo:", undone)
    assert ({*map(frozenset, moved)}, {*map(frozenset, undone)}) == ({frozenset(lab.cpus(0))}, {frozenset(EVERYWHERE)})


@pytest.fixture
def slice_with_memory_on_node_0(lab):
    lab.run(
        "systemctl start machine-near.slice; systemctl set-property --runtime machine-near.slice AllowedMemoryNodes=0"
    )
    yield "<resource><partition>/machine/near</partition></resource>"
    lab.run("systemctl stop machine-near.slice; systemctl revert machine-near.slice")


def test_a_guest_stays_with_the_memory_that_its_slice_allows(lab, slice_with_memory_on_node_0, hook, guests):
    guest = guests("fenced", mib=64, extra=slice_with_memory_on_node_0 + PREALLOCATED).start(paused=True)
    started_on = guest.masks()
    hook("place fenced --node 1", check=False)
    print("started on", started_on, "and after an order on", guest.masks(), guest.ram())
    assert (started_on, guest.is_on(0)) == ({frozenset(lab.cpus(0))}, True)


def test_a_resting_daemon_pins_a_vcpu_that_libvirt_adds(lab, hook, guests):
    guest = guests("growing", mib=64, vcpu="<vcpu current='1'>2</vcpu>", extra=PREALLOCATED).start(paused=True)
    hook("place growing --node 1")
    hook.start()
    wait_until_resting(lab, hook)
    guest.virsh("setvcpus", "2 --live")
    added = time.monotonic()
    wait_for(lambda: masks_of(guest, "CPU 1/") == [lab.cpus(1)], "the new vCPU to be pinned", 100, 0.5)
    print(f"the new vCPU floated for {time.monotonic() - added:.1f} s")
    assert time.monotonic() - added < NOTICED_WITHIN_S


def test_a_resting_daemon_notices_a_vcpu_that_plain_qemu_adds(lab, vnuioa):
    monitor = "/run/growing.monitor"
    guest = PlainGuest(lab, "growing", slot=4, extra=f"-smp 1,maxcpus=2 -monitor unix:{monitor},server,nowait")
    add_vcpu = f"""import socket, time
with socket.socket(socket.AF_UNIX) as monitor:
    monitor.connect("{monitor}")
    monitor.sendall(b"device_add host-x86_64-cpu,socket-id=0,core-id=1,thread-id=0\\n")
    time.sleep(1)"""
    try:
        guest.start().wait_until_up()
        vnuioa.configure(mode="observe")
        vnuioa.start()
        wait_until_resting(lab, vnuioa)
        lab.run("python3 -", stdin=add_vcpu)
        added = time.monotonic()
        # `status` would wake the daemon, so its state is read from the file.
        vnuioa.wait_for(lambda: lab.succeeds("grep -q '\"vcpus\": *2' /run/vnuioa/state.json"), "the new vCPU")
        print(f"the new vCPU was noticed after {time.monotonic() - added:.1f} s")
        assert time.monotonic() - added < NOTICED_WITHIN_S
    finally:
        guest.remove()


def test_a_module_that_holds_damon_is_named_and_left_running(lab, vnuioa, web):
    switch = "/sys/module/damon_reclaim/parameters/enabled"
    vnuioa.configure(mode="observe", move_mib_per_s=8, io_threshold=20)
    lab.run(f"echo Y >{switch}")
    try:
        assert (lab.out("pgrep -c kdamond"), lab.out(f"cat {MONITORS}/nr_kdamonds")) == ("1", "0")
        with web.pings(0.02):
            vnuioa.start()
            vnuioa.wait_for_log("no heat from DAMON")
        assert "DAMON_RECLAIM" in vnuioa.log()
        assert (lab.out(f"cat {switch}"), lab.out(f"cat {MONITORS}/nr_kdamonds")) == ("Y", "0")
    finally:
        lab.run(f"echo N >{switch}")
