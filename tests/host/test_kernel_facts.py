"""How the readers take what the kernel shows. tests/lab/test_kernel_facts.py has the same on a real kernel."""

import pytest

from testbed.fake_tree import FakeTree
from vnuioa.analyzer.snapshot import analyze
from vnuioa.host.cpu import processes
from vnuioa.host.sampler import POLLING_UNKNOWN, Sampler
from vnuioa.model.settings import Settings
from vnuioa.sources.libvirt.files import LibvirtFiles

PID = 1000


@pytest.fixture
def tree(tmp_path):
    tree = FakeTree(tmp_path)
    tree.add_guest("g", PID)
    return tree


def set_polled(tree, succeeded_s, failed_s):
    tree.write(f"sys/kernel/debug/kvm/{PID}-14/halt_poll_success_ns", f"{round(succeeded_s * 1e9)}\n")
    tree.write(f"sys/kernel/debug/kvm/{PID}-14/halt_poll_fail_ns", f"{round(failed_s * 1e9)}\n")


def one_busy_second(tree, meanwhile=lambda: None):
    """Returns the last reading and the snapshot of a second in which both vCPUs ran all the time, on node 0."""
    sampler = Sampler(tree.root, LibvirtFiles(tree.root), perf=False)
    before = sampler.read(0, tree.domains)
    tree.run_guest(PID, 1)
    tree.set_cpu_times({0: (100, 0), 1: (100, 0)})
    meanwhile()
    after = sampler.read(1, tree.domains)
    return after, analyze(before, after, Settings())


@pytest.mark.parametrize(("succeeded_s", "failed_s", "load"), [(0, 0, 2), (1.25, 0.25, 0.5), (2, 0.1, 0)])
def test_halt_polling_is_neither_the_guests_load_nor_its_nodes(tree, succeeded_s, failed_s, load):
    set_polled(tree, 7, 3)
    _, snapshot = one_busy_second(tree, lambda: set_polled(tree, 7 + succeeded_s, 3 + failed_s))
    assert (snapshot.guests[0].cpu_load, snapshot.nodes[0].cpu_busy) == pytest.approx((load, load))
    assert POLLING_UNKNOWN not in snapshot.notes


@pytest.mark.parametrize(("halt_poll_ns", "is_noted"), [(200_000, True), (0, False)])
def test_halt_polling_that_cannot_be_read_is_unknown(tree, halt_poll_ns, is_noted):
    tree.write("sys/module/kvm/parameters/halt_poll_ns", f"{halt_poll_ns}\n")
    tree.write(f"sys/kernel/debug/kvm/{PID}-14/vcpu0/pid", "1002\n")  # lockdown leaves the read-only files
    reading, snapshot = one_busy_second(tree)
    assert (reading.guests[0].halt_poll_s, snapshot.guests[0].cpu_load) == (None, 2)
    assert (POLLING_UNKNOWN in snapshot.notes) == is_noted


def test_the_hook_leaves_halt_polling_out_of_a_neighbours_load(tree):
    tree.write("proc/uptime", "101 0\n")
    tree.run_guest(PID, 100)
    set_polled(tree, 100, 50)
    assert processes.lifetime_load(tree.root, processes.identify(tree.root, PID)) == pytest.approx(0.5)
