"""The interrupt manager beside the real irqbalance."""

import re
import time

import pytest

from testbed.lab.guests import parse_cpus
from testbed.lab.product import CONFIG
from testbed.waiting import wait_for

DROP_IN = "/run/systemd/system/irqbalance.service.d"
ASK_FOR_BANS = """
import glob, socket
connection = socket.socket(socket.AF_UNIX)
connection.settimeout(20)
connection.connect(*glob.glob("/run/irqbalance/*.sock"))
connection.send(b"setup")
print(connection.recv(65536).decode())
"""
READ_MASKS = "grep . /proc/irq/*/smp_affinity_list"


def masks_in(text):
    return {int(irq): parse_cpus(cpus) for irq, cpus in re.findall(r"/proc/irq/(\d+)/smp_affinity_list:(.*)", text)}


def irqs_named(lab, pattern):
    return [int(irq) for irq in re.findall(rf"^ *(\d+):.* {pattern}", lab.out("cat /proc/interrupts"), re.MULTILINE)]


class Irqbalance:
    def __init__(self, lab):
        self.lab = lab

    def configure(self, banned_irq):
        # Three passes for each that it would make by default.
        unit = f"[Service]\nExecStart=\nExecStart=/usr/sbin/irqbalance --interval=3 --banirq={banned_irq}\n"
        self.lab.put(f"{DROP_IN}/lab.conf", unit)
        self.lab.run("systemctl daemon-reload")

    def restart(self):
        self.lab.run("systemctl restart irqbalance")
        wait_for(lambda: self.lab.succeeds("ls /run/irqbalance/*.sock"), "irqbalance's socket")

    def bans(self):
        return set(map(int, re.findall(r"IRQ (\d+)", self.lab.out("python3 -", stdin=ASK_FOR_BANS))))


@pytest.fixture
def irqbalance(lab):
    before = masks_in(lab.out(READ_MASKS))
    yield Irqbalance(lab)
    lab.run(f"systemctl stop irqbalance; rm -rf {DROP_IN}; systemctl daemon-reload")
    writes = (f"echo {','.join(map(str, cpus))} >/proc/irq/{irq}/smp_affinity_list" for irq, cpus in before.items())
    lab.run("; ".join(f"{write} || true" for write in writes))


@pytest.mark.core
def test_interrupts_hold_for_a_minute_beside_irqbalance_and_are_undone_after_a_crash(lab, irqbalance, vnuioa, guests):
    def masks(irqs):
        return {irq: cpus for irq, cpus in masks_in(lab.out(READ_MASKS)).items() if irq in irqs}

    # Its vCPUs will join its RAM on node 0, away from its VF, which is where irqbalance puts that VF's interrupts.
    firewall = guests("firewall", "vf", mib=160).start_with_ram_on(0)
    (operators, *pf0), pf1 = irqs_named(lab, r"pf0-\w+-\d"), irqs_named(lab, r"pf1-\w+-\d")
    lab.run(f"echo 3 >/proc/irq/{operators}/smp_affinity_list")
    irqbalance.configure(operators)
    # The NICs' nodes are swapped, so that irqbalance cannot agree with the plan by chance.
    vnuioa.configure(manage_irqs=True, io_threshold=5)
    lab.run(f"echo 'nic_nodes = {{ pf0 = 1, pf1 = 0 }}' >>{CONFIG}")
    firewall.wait_until_up()
    vf = irqs_named(lab, r"vfio-msix")
    assert pf0
    assert pf1
    assert vf
    ours = {*pf0, *pf1, *vf}

    def is_where_irqbalance_wants():
        return all(cpus <= lab.cpus(0 if irq in pf0 else 1) for irq, cpus in masks(ours).items())

    irqbalance.restart()
    wait_for(is_where_irqbalance_wants, lambda: f"irqbalance to place them: {masks(ours)}", 30, 1)

    def is_as_planned():
        now = masks(ours)
        return all(cpus <= lab.cpus(1 if irq in pf0 else 0) for irq, cpus in now.items()) and now

    with firewall.pings():
        actions = [action for action in vnuioa.json("plan")["actions"] if action["kind"] == "pin_irqs"]
        assert {action.get("device") or action["vm"] for action in actions} >= {"pf0", "pf1", "firewall"}
        assert irqbalance.bans() == {operators}
        vnuioa.start()
        placed = wait_for(is_as_planned, lambda: f"the plan: {masks(ours)}\n{vnuioa.log()}", 120, 1)
        minute_ends = time.monotonic() + 60
        assert all(len(placed[irq]) == 1 for irq in pf0 + pf1)
        assert set().union(*(placed[irq] for irq in pf1)) == lab.cpus(0)
        vnuioa.wait_for(lambda: firewall.runs_on(lab.cpus(0)), "the guest to be at home")
        assert irqbalance.bans() >= {operators, *ours}

        def has_held():
            # The VF's interrupts follow a spill, which the emulator's slowness can cause at any time.
            spilled = dict.fromkeys(vf, lab.cpus(0) | lab.cpus(1))
            assert all(cpus in (placed[irq], spilled.get(irq)) for irq, cpus in masks(ours).items()), masks(ours)
            return time.monotonic() > minute_ends

        wait_for(has_held, "a minute to pass", 90, 3)
        assert [vnuioa.log().count(f"{name}: put ") for name in ("pf0", "pf1", "firewall")] == [1, 1, 1]

    irqbalance.restart()
    wait_for(lambda: irqbalance.bans() >= {operators, *ours} and is_as_planned(), "the bans to be renewed", 120, 1)
    vnuioa.kill()
    # Stopped as undo ends, since it would soon put them back itself.
    undone = masks_in(
        lab.out(f"vnuioa undo; kill -STOP $(pidof irqbalance); {READ_MASKS}; kill -CONT $(pidof irqbalance)")
    )
    assert all(undone[irq] <= lab.cpus(0 if irq in pf0 else 1) for irq in ours)
    assert irqbalance.bans() == {operators}
    assert masks({operators}) == {operators: {3}}

    # Without the bans, the planned masks do not last.
    lab.run("; ".join(f"echo {min(cpus)} >/proc/irq/{irq}/smp_affinity_list" for irq, cpus in placed.items()))
    irqbalance.restart()
    wait_for(is_where_irqbalance_wants, lambda: f"irqbalance to take them back: {masks(ours)}", 30, 1)


def counts(lab):
    """{irq: its count on each CPU}."""
    rows = re.findall(r"^ *(\d+):((?: +\d+){4}) ", lab.out("cat /proc/interrupts"), re.MULTILINE)
    return {int(irq): [int(count) for count in row.split()] for irq, row in rows}


def handled(lab, irqs, at_least=100):
    """Waits for so many of these interrupts. Returns how many came of each, and how many each CPU took."""
    before = counts(lab)

    def arrived():
        now = counts(lab)
        rises = {irq: [new - old for old, new in zip(before[irq], now[irq], strict=True)] for irq in irqs}
        by_irq = {irq: sum(rise) for irq, rise in rises.items()}
        by_cpu = [sum(rise[cpu] for rise in rises.values()) for cpu in range(4)]
        return sum(by_irq.values()) >= at_least and (by_irq, by_cpu)

    return wait_for(arrived, f"{at_least} interrupts of {irqs}", 60, 1)


@pytest.fixture
def broadcasts(lab):
    """Traffic that reaches one queue of each NIC, since they share a hub."""
    pid = lab.spawn("ip netns exec peer ping -q -b -i 0.02 192.0.2.255", "/dev/null")
    yield
    lab.run(f"kill {pid}", check=False)


def put(lab, irqs, cpus):
    lab.run("; ".join(f"echo {cpus} >/proc/irq/{irq}/smp_affinity_list" for irq in irqs))


@pytest.mark.usefixtures("irqbalance", "broadcasts")
def test_busy_queues_on_the_wrong_node_are_reported_and_then_spread_by_their_load(lab, vnuioa):
    pf0, pf1 = irqs_named(lab, r"pf0-\w+-\d"), irqs_named(lab, r"pf1-\w+-\d")
    hot = []
    for queues in (pf0, pf1):
        by_irq, _ = handled(lab, queues)
        hot.append(max(by_irq, key=by_irq.get))
    put(lab, pf0 + pf1, 0)
    put(lab, pf1, "0-3")  # only the effective mask tells that they stay on CPU 0

    vnuioa.configure(io_threshold=10)
    (advice,) = vnuioa.json("plan")["summary"]["irq_advice"]
    assert (advice["device"], advice["fault"]) == ("pf1", "wrong-node")
    assert "100% of its interrupts" in advice["message"]
    assert sum(handled(lab, pf1)[1][2:]) == 0
    findings = vnuioa.json("doctor", check=False)["findings"]
    assert [found["subject"] for found in findings if found["id"].startswith("irqs-on")] == ["pf1"]

    # By their number, each NIC's queues are now spread well over node 1. But both busy ones are on CPU 2.
    for queues, busy in zip((pf0, pf1), hot, strict=True):
        for index, irq in enumerate(sorted(queues, key=lambda irq: irq != busy)):
            put(lab, [irq], 2 + index % 2)
    vnuioa.configure(io_threshold=10, manage_irqs=True, nic_nodes={"pf0": 1})
    vnuioa.start()

    def hot_cpus():
        return sorted(min(cpus) for irq, cpus in masks_in(lab.out(READ_MASKS)).items() if irq in hot)

    vnuioa.wait_for(lambda: hot_cpus() == [2, 3], "the busy queues to part")
    _, by_cpu = handled(lab, hot, at_least=1500)  # which takes longer than the daemon does to read them again
    print(f"queues {pf0} {pf1}, busy {hot}, by CPU {by_cpu}")
    assert min(by_cpu[2:]) > 0.3 * sum(by_cpu)
    assert re.findall(r"pf[01]: put (\d+)", vnuioa.log()) == ["1"], vnuioa.log()
    vnuioa.stop()
    vnuioa("undo")
    assert hot_cpus() == [2, 2]


@pytest.mark.usefixtures("irqbalance")
def test_a_vfs_vectors_follow_its_guest_out_in_a_spill_and_home_again(lab, vnuioa, guests):
    firewall = guests("firewall", "vf", mib=160).start_with_ram_on(1)
    vnuioa.configure(manage_irqs=True, io_threshold=5)
    firewall.wait_until_up()
    vectors = irqs_named(lab, r"vfio-msix")
    assert vectors

    def vectors_are_on(cpus):
        masks = masks_in(lab.out(READ_MASKS))
        return firewall.runs_on(cpus) and all(masks[irq] == cpus for irq in vectors)

    put(lab, vectors, 0)
    with firewall.traffic():
        vnuioa.start()
        vnuioa.wait_for(lambda: vectors_are_on(lab.cpus(1)), "the vectors to join the guest")
        hogs = [lab.spawn(f"taskset -c {cpu} md5sum /dev/zero", "/dev/null") for cpu in [*lab.cpus(1)] * 2]
        try:
            vnuioa.wait_for(lambda: vectors_are_on(lab.cpus(0) | lab.cpus(1)), "the vectors to follow the spill")
            print("by CPU while spilled:", handled(lab, vectors)[1])
        finally:
            lab.run(f"kill {' '.join(map(str, hogs))}")
    with firewall.pings():
        vnuioa.wait_for(lambda: vectors_are_on(lab.cpus(1)), "the vectors to come home")
        assert sum(handled(lab, vectors, at_least=30)[1][:2]) <= 2  # a move takes effect at the next interrupt
    vnuioa.stop()
    vnuioa("undo")
    assert all(cpus == {0} for irq, cpus in masks_in(lab.out(READ_MASKS)).items() if irq in vectors)
