"""How the readers take what the kernel shows. tests/lab/test_kernel_facts.py has the same on a real kernel."""

import pytest

from testbed.fake_tree import FakeTree
from vnuioa.analyzer.snapshot import analyze
from vnuioa.errors import Failure
from vnuioa.hook.survey import starting_guest
from vnuioa.host.cpu import processes
from vnuioa.host.cpu.topology import read_topology
from vnuioa.host.memory.damon import MONITORS, Damon
from vnuioa.host.sampler import POLLING_UNKNOWN, Sampler
from vnuioa.managers.cpu import masks
from vnuioa.model.definition import Definition
from vnuioa.model.reading import Process, Thread
from vnuioa.model.settings import Settings
from vnuioa.sources.libvirt.files import LibvirtFiles
from vnuioa.sources.qemu.pins import OurMasks, with_pins

PID = 1000
IOTHREAD, VCPU0, VCPU1 = 1001, 1002, 1003
HELPER = 1100
PF_NO_SETAFFINITY = 0x4000000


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


def groups_of(tree, **options):
    return {thread.tid: thread.group for thread in processes.read_threads(tree.root, PID, **options)}


@pytest.mark.parametrize(
    ("name", "cgroup", "group"),
    [
        ("kvm-nx-lpage-re", "0::/machine.slice/g.scope/libvirt/vcpu1\n", "vcpu1"),
        ("worker", "0::/machine.slice/g.scope/libvirt/iothread1\n", "iothread1"),
        ("worker", "5:memory:/machine.slice/g.scope\n3:cpuset:/machine.slice/g.scope/iothread1\n0::/\n", "iothread1"),
        ("worker", "0::/machine.slice/g.scope/libvirt/emulator\n", "emulator"),
        ("worker", "0::/qemu.slice/100.scope\n", "emulator"),
        (f"iou-wrk-{IOTHREAD}", "0::/machine.slice/g.scope/libvirt/emulator\n", "emulator"),
        (f"iou-wrk-{IOTHREAD}", "0::/qemu.slice/100.scope\n", "iothread1"),
    ],
)
def test_a_helper_belongs_to_the_group_that_it_was_born_in(tree, name, cgroup, group):
    tree.add_task(PID, HELPER, name)
    tree.write(f"proc/{HELPER}/cgroup", cgroup)
    assert groups_of(tree, with_io_uring=True)[HELPER] == group


def test_an_inherited_mask_is_not_taken_for_a_pin_of_the_emulator(tree):
    tree.add_task(PID, VCPU1, "CPU 1/KVM", cpus={5})
    tree.add_task(PID, HELPER, "kvm-nx-lpage-re", cpus={5})
    tree.add_task(PID, HELPER + 1, f"iou-wrk-{PID}", cpus={0, 1})
    guest = with_pins(Definition("g", "uuid", 2, 4096), tree.root, PID, lambda _: OurMasks())
    assert guest.operator_pins == {"vcpu1": {5}}


def test_a_worker_of_io_uring_is_listed_only_to_be_set_and_only_if_the_kernel_allows_that(tree):
    tree.add_task(PID, HELPER, f"iou-wrk-{IOTHREAD}")
    assert (HELPER in groups_of(tree), HELPER in groups_of(tree, with_io_uring=True)) == (False, True)
    tree.add_task(PID, HELPER, f"iou-wrk-{IOTHREAD}", flags=PF_NO_SETAFFINITY)
    assert HELPER not in groups_of(tree, with_io_uring=True)


def test_new_workers_of_io_uring_fail_no_pin_but_one_that_keeps_its_mask_does(monkeypatch):
    target, wide = frozenset({0}), frozenset({0, 1})
    main = Thread(PID, "emulator", "emulator", target)
    workers = (Thread(tid, "io_uring", "emulator", wide) for tid in range(HELPER, HELPER + 100))
    monkeypatch.setattr(masks, "set_mask", lambda *_: None)
    monkeypatch.setattr(masks, "threads_of", lambda _: [main, next(workers)])
    assert masks.set_masks(Process(PID, 0), lambda _: target) == [main]
    stubborn = next(workers)
    monkeypatch.setattr(masks, "threads_of", lambda _: [main, stubborn])
    with pytest.raises(Failure, match=f"thread {stubborn.tid} has CPUs 0-1"):
        masks.set_masks(Process(PID, 0), lambda _: target)


def test_a_slices_memory_nodes_are_read_for_a_running_guest_and_for_a_starting_one(tree):
    assert one_busy_second(tree)[1].guests[0].memory_fence is None
    tree.write("sys/fs/cgroup/machine.slice/cpuset.mems.effective", "0\n")
    ((uuid, (definition, _)),) = tree.domains.items()
    topology = read_topology(tree.root)
    starting, _ = starting_guest(Settings(), LibvirtFiles(tree.root), topology, uuid, definition, tree.root)
    assert (one_busy_second(tree)[1].guests[0].memory_fence, starting.memory_fence) == ({0}, {0})


@pytest.mark.parametrize("module", ["damon_stat", "damon_reclaim", "damon_lru_sort"])
def test_damon_is_busy_while_one_of_the_kernels_own_users_is_on(tree, module):
    tree.write(f"{MONITORS[1:]}/nr_kdamonds", "0\n")
    tree.write(f"sys/module/{module}/parameters/enabled", "N\n")
    assert Damon(tree.root).why_busy() is None
    tree.write(f"sys/module/{module}/parameters/enabled", "Y\n")
    assert Damon(tree.root).why_busy() == f"the kernel's {module.upper()} is using it"
