"""`vnuioa bench` against the lab's peer. The figures mean nothing here; where things ended up does."""

import json

import pytest

from testbed.lab.machine import pf_bus
from testbed.waiting import wait_for

OUT, LOG = "/tmp/bench-test", "/tmp/bench-test.log"
SMALL = f"--peer 192.0.2.1 --duration 1 --vcpus 1 --memory 256 --output {OUT}"
VF = f"--rail 0000:{pf_bus(1):02x}:11.0=192.0.2.201/24"
BRIDGE = "--rail br0=192.0.2.200/24"
MASKS = "for irq in $(ls /sys/class/net/pf0/device/msi_irqs); do cat /proc/irq/$irq/smp_affinity_list; done"
TRACES = f"virsh list --all --name; bridge fdb show dev pf0 | grep 'self perm' | sort; {MASKS}"
# The history rightly keeps what the engine did to the benchmark's guest.
RECORDS = "find /var/lib/vnuioa -type f -not -path '*/last-good/*' -not -path '*/history/*'"


@pytest.fixture
def servers(lab):
    commands = ("netserver -D -4", "memcached -u nobody -t 1 -m 32")
    pids = [lab.spawn(f"ip netns exec peer {command}", "/dev/null") for command in commands]
    try:
        wait_for(lambda: all(f":{port}" in lab.out("ip netns exec peer ss -Hltn") for port in (12865, 11211)), "both")
        yield
    finally:
        lab.run(f"kill {' '.join(map(str, pids))}", check=False)
        # memcached keeps its port while it winds down, and the next test's would then end at once.
        wait_for(lambda: not any(map(lab.alive, pids)), "the servers to end")


@pytest.fixture
def assert_untouched(lab, vnuioa, servers):
    """Checks that the guests, the forwarding entries and the IRQ masks are as they were before the test."""
    before = lab.out(TRACES)

    def check():
        assert lab.out(TRACES) == before
        assert lab.out(RECORDS) == ""

    yield check
    lab.run(f"rm -f {OUT}.*")


def test_every_experiment_completes_and_is_placed_as_asked(lab, vnuioa, assert_untouched):
    results = vnuioa.json(f"bench {VF} {BRIDGE} {SMALL} --repeats 1 --workload tcp_rr")
    samples = {(sample["experiment"], sample["case"]): sample for sample in results["samples"]}
    assert results["stopped_early"] is None
    assert len(samples) == 4 + 8 + 3 + 3
    assert [sample for sample in samples.values() if sample["misplaced"] or sample["value"] <= 0] == []

    def where(*case):
        found = samples[case]["achieved"][0]
        return found["irq_nodes"], found["thread_nodes"], int(max(found["memory_mib"], key=found["memory_mib"].get))

    assert where("nodes", "vCPUs on 1, memory on 0") == ([1], [1], 0)
    assert where("affinity", "none") == ([0], [1], 0)
    assert where("placement", "default")[1] == [0, 1]
    _, thread_nodes, memory_node = where("placement", "vNUIOA")
    # Under load, a guest can be short of a node's two CPUs for as long as the command watches it. It then stays wide.
    assert (memory_node, thread_nodes in ([1], [0, 1])) == (1, True)
    assert [found["thread_nodes"] for found in samples["rails", "2 rails together"]["achieved"]] == [[1], [0]]
    assert "parallel efficiency" in lab.out(f"cat {OUT}.html")
    assert_untouched()


def test_a_lost_boot_is_repeated_and_ctrl_c_restores_the_host_and_keeps_what_was_measured(lab, assert_untouched):
    masks = lab.out(MASKS)
    pid = lab.spawn(f"vnuioa bench {BRIDGE} {SMALL} --experiment affinity", LOG)
    try:
        wait_for(lambda: lab.succeeds(f"ls -l /proc/{pid}/fd | grep -q /dev/pts/"), "the guest's console to be open")
        lab.run("pkill -9 -f '[g]uest=vnuioa-bench-'")
        wait_for(lambda: "[4/" in lab.out(f"cat {LOG}") or not lab.alive(pid), "four measurements", 180, 1)
        # The cases are shuffled, and only two of a boot's four take the IRQs off their NIC's node.
        wait_for(lambda: lab.out(MASKS) != masks, lambda: f"the masks to change:\n{lab.out(f'cat {LOG}')}", 180, 1)
        assert "vnuioa-bench-" in lab.out("virsh list --name")
    finally:
        lab.run(f"kill -INT {pid}", check=False)
        wait_for(lambda: not lab.alive(pid), "the benchmark to exit", 60, 0.5)
    assert_untouched()
    assert "is started again" in lab.out(f"cat {LOG}")
    results = json.loads(lab.out(f"cat {OUT}.json"))
    assert results["stopped_early"] == "it was interrupted"
    measured = {sample["workload"] for sample in results["samples"] if sample["value"] > 0}
    assert measured == {"tcp_stream", "tcp_rr", "udp", "memcached"}
    assert "it was interrupted" in lab.out(f"cat {OUT}.html")
