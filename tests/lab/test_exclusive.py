"""Exclusive cores, as the kernel shows them, beside the real systemd and irqbalance."""

import re

import pytest

from testbed.lab.guests import parse_cpus
from testbed.lab.other_guests import PlainGuest
from testbed.lab.product import CONFIG
from testbed.waiting import wait_for
from tests.lab.test_interrupts import ASK_FOR_BANS, READ_MASKS, masks_in

BUSY = "lab-busy.service"
CONTROL = "/run/systemd/system.control"
RECORD = "/run/vnuioa/exclusive.json"
TOP_UNITS = ("init.scope", "system.slice", "user.slice")
WORKQUEUES = "/sys/devices/virtual/workqueue/cpumask"
# The 39th field is the CPU that a process last ran on.
WHERE_IT_RUNS = "for i in $(seq 20); do cut -d' ' -f39 /proc/{pid}/stat; sleep 0.05; done"


def allowed(lab, pid):
    return parse_cpus(lab.out(f"grep Cpus_allowed_list /proc/{pid}/status").split()[1])


def hexadecimal(text):
    bits = int(text.replace(",", ""), 16)
    return {cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1}


def host_state(lab):
    """All that the rule changes, but for single interrupts."""
    return lab.out(f"""cat {WORKQUEUES} /proc/irq/default_smp_affinity
        systemctl show -p AllowedCPUs {" ".join(TOP_UNITS)} {BUSY} libvirtd.service
        grep -rs AllowedCPUs {CONTROL} /run/systemd/transient/{BUSY}.d | grep -v machine- | sort
        for pid in 1 $(pgrep -x 'kswapd[01]|oom_reaper|ksmd|libvirtd|sha1sum'); do
            grep -E '^(Name|Cpus_allowed_list)' /proc/$pid/status
        done""")


@pytest.fixture
def busy(lab, vnuioa):
    """The pid of a host service that never sleeps. Its low weight keeps it from slowing the test."""
    before = masks_in(lab.out(READ_MASKS))
    lab.run(f"systemd-run --unit {BUSY} -p CPUWeight=1 sha1sum /dev/zero")
    yield int(lab.out(f"systemctl show -P MainPID {BUSY}"))
    vnuioa.kill()
    print(vnuioa("undo", check=False))
    lab.run(f"systemctl stop {BUSY} irqbalance")
    writes = (f"echo {','.join(map(str, cpus))} >/proc/irq/{irq}/smp_affinity_list" for irq, cpus in before.items())
    lab.run("; ".join(f"{write} || true" for write in writes))


@pytest.fixture
def pinned_service(lab):
    """The pid of a service that its operator keeps off CPU 0."""
    lab.run("systemd-run --unit lab-pinned -p CPUAffinity=1-3 sleep infinity")
    yield int(lab.out("systemctl show -P MainPID lab-pinned"))
    lab.run("systemctl stop lab-pinned")


@pytest.fixture
def operators_limit(lab):
    """The operator's own AllowedCPUs for user.slice."""
    lab.run("systemctl set-property --runtime user.slice AllowedCPUs=1-3")
    yield {1, 2, 3}
    lab.run(f"""systemctl set-property --runtime user.slice AllowedCPUs=0-3
        systemctl set-property --runtime user.slice AllowedCPUs=; rm -r {CONTROL}/user.slice.d""")


def start_with_exclusive_core(lab, vnuioa, guest):
    """Starts the daemon, and returns the CPU that it has cleared for the guest."""
    guest.drag_to(0)  # with memory on both nodes it would get a core on each
    vnuioa.configure(exclude=["web"], rest_s=5)  # other tests share that guest
    lab.run(f"cat >>{CONFIG}", stdin=f'[[rule]]\nguests = ["{guest.name}"]\nexclusive = true\n')
    vnuioa.start()
    vnuioa.wait_for_log(f"{guest.name}: cleared CPUs")
    (core,) = next(cpus for name, cpus in guest.threads().values() if name.startswith("CPU "))
    return core


def test_a_busy_service_stays_off_an_exclusive_core_until_undo(lab, vnuioa, operators_limit, busy, guests):
    every = lab.cpus(0) | lab.cpus(1)
    trader = guests("trader", "none", mib=128).start(paused=True)
    before = host_state(lab)
    irqs_before = masks_in(lab.out(READ_MASKS))

    core = start_with_exclusive_core(lab, vnuioa, trader)
    print(host_state(lab))
    others = every - {core}
    assert allowed(lab, busy) == allowed(lab, 1) == allowed(lab, vnuioa.pid) == others
    assert str(core) not in lab.out(WHERE_IT_RUNS.format(pid=busy)).split()
    assert not lab.succeeds(f"taskset -pc {core} {busy}")
    assert parse_cpus(lab.out("cat /sys/fs/cgroup/user.slice/cpuset.cpus.effective")) == operators_limit - {core}
    assert hexadecimal(lab.out(f"cat {WORKQUEUES}")) == others
    assert hexadecimal(lab.out("cat /proc/irq/default_smp_affinity")) == others
    assert allowed(lab, lab.out("pgrep -x oom_reaper")) == others
    # Those that are left must be the ones that nobody can move.
    irqs = masks_in(lab.out(READ_MASKS))
    left = [irq for irq, cpus in irqs.items() if core in cpus]
    attempts = (f"echo {min(others)} >/proc/irq/{irq}/smp_affinity_list && echo {irq}" for irq in left)
    assert lab.out("; ".join((*attempts, "true"))) == ""
    assert irqs != irqs_before

    # libvirtd is narrowed with the other services, and the guests that it forks are not.
    assert allowed(lab, lab.out("pgrep -x libvirtd")) == others
    lab.run(f"kill -STOP {vnuioa.pid}")
    try:
        neighbour = guests("neighbour", "none", slot=1, mib=128).start(paused=True)
        assert neighbour.runs_on(every)
        neighbour.remove()
        pins = f"<cputune><vcpupin vcpu='0' cpuset='{core}'/><emulatorpin cpuset='{core}'/></cputune>"
        pinned = guests("pinned", "none", slot=1, mib=128, extra=pins).start(paused=True)
        assert pinned.runs_on({core})
        pinned.remove()
    finally:
        lab.run(f"kill -CONT {vnuioa.pid}")
    assert [len(node["cpus"]) for node in vnuioa.json("topology")["nodes"]] == [2, 2]

    print(vnuioa("undo").stdout)
    assert allowed(lab, busy) == every
    vnuioa.wait_ticks(2)
    assert host_state(lab) == before
    assert masks_in(lab.out(READ_MASKS)) == irqs_before
    assert not lab.succeeds(f"test -e {RECORD}")

    vnuioa("resume")
    vnuioa.wait_for(lambda: allowed(lab, busy) != every, "the core to be cleared again")
    trader.remove()
    vnuioa.wait_for(lambda: not lab.succeeds(f"test -e {RECORD}"), "the core of the stopped guest to be given back")
    assert host_state(lab) == before


@pytest.mark.core
def test_irqbalance_a_guest_in_system_slice_and_a_crash(lab, vnuioa, pinned_service, busy, guests):
    def banned_cpus():
        return hexadecimal(re.search(r"BANNED (\S+)", lab.out("python3 -", stdin=ASK_FOR_BANS))[1])

    every = lab.cpus(0) | lab.cpus(1)
    trader = guests("trader", "none", mib=128).start(paused=True)
    lab.run("systemctl restart irqbalance")
    wait_for(lambda: lab.succeeds("ls /run/irqbalance/*.sock"), "irqbalance's socket")
    before = host_state(lab)
    core = start_with_exclusive_core(lab, vnuioa, trader)
    assert allowed(lab, pinned_service) == {1, 2, 3} - {core}
    plain = PlainGuest(lab, "plain", slot=2, mib=128, extra="-S")
    try:
        plain.start(under="systemd-run --scope --unit lab-plain")
        vnuioa.wait_for(lambda: plain.runs_on(every), "the guest in system.slice to have all CPUs")
        vnuioa.wait_for(lambda: allowed(lab, busy) == every - {core}, "the service beside it to be narrowed")
        vnuioa.wait_for(lambda: banned_cpus() == {core}, "irqbalance to avoid the core")
        assert plain.runs_on(every)

        vnuioa.kill()
        assert allowed(lab, busy) == every - {core}
        print(vnuioa("undo").stdout)
        assert host_state(lab) == before
        assert allowed(lab, pinned_service) == {1, 2, 3}
        wait_for(lambda: banned_cpus() == set(), "irqbalance to use the core again", 60, 1)
    finally:
        plain.remove()
