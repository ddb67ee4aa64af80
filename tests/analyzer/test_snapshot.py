import shutil

import pytest
from msgspec.structs import replace

from testbed.fake_tree import FakeTree
from vnuioa.analyzer.accesses import vna_of
from vnuioa.analyzer.latency import describe_nic
from vnuioa.analyzer.links import links_of
from vnuioa.analyzer.snapshot import analyze
from vnuioa.host.cpu.topology import read_topology
from vnuioa.host.sampler import Sampler
from vnuioa.model.affinity import affinities
from vnuioa.model.definition import Definition
from vnuioa.model.reading import Fault, GuestReading, InterfaceReading, IoCounter, Residency, VcpuReading
from vnuioa.model.settings import Settings
from vnuioa.model.topology import Nic
from vnuioa.sources.libvirt.files import LibvirtFiles


@pytest.fixture
def tree(tmp_path):
    return FakeTree(tmp_path)


def test_tables_from_two_readings(tree):
    tree.add_guest("web", 1000, resident={0: 3072, 1: 1024})
    tree.add_task(70, 70, "backup", cpus={4, 5})
    tree.add_task(71, 71, "floating")
    sampler = Sampler(tree.root, LibvirtFiles(tree.root))
    before = sampler.read(10, tree.domains)
    tree.run_guest(1000, 1.5, cpu=1, waited=0.25)
    tree.set_packets({"vnet1000": 4000})
    tree.add_task(70, 70, "backup", cpus={4, 5}, ticks=100)
    tree.add_task(71, 71, "floating", ticks=200)
    tree.set_cpu_times({0: (150, 0), 1: (150, 0), 4: (100, 50), 5: (200, 0)})
    snapshot = analyze(before, sampler.read(12, tree.domains), Settings())

    (web,) = snapshot.guests
    (link,) = web.links
    assert (web.cpu_load, web.cpu_share, web.resident_mib) == (1.5 + 0.25, {0: 1}, {0: 3072, 1: 1024})
    assert (link.device, link.events_per_s, link.bytes_per_s, link.source) == ("pf1", 2000, 200000, "tap counters")
    assert (web.vna.source, web.vna.measured) == ("residency", False)
    assert [(node.cpu_busy, node.host_cpu) for node in snapshot.nodes.values()] == [(1.5, 0), (1.75, 0.75)]
    assert snapshot.nodes[0].memory_share == 0.5
    now = affinities(web, snapshot.devices)
    assert (now.a_m, now.a_n, now.a_b) == (0.75, 0.4762, 0.25)
    assert any("kvm_page_fault" in note for note in snapshot.notes)


def test_a_guest_that_vanishes_or_cannot_be_read_costs_the_others_nothing(tree):
    for pid, name in ((1000, "gone"), (2000, "garbled"), (3000, "fine")):
        tree.add_guest(name, pid)
    sampler = Sampler(tree.root, LibvirtFiles(tree.root))
    sampler.read(0, tree.domains)
    shutil.rmtree(f"{tree.root}/proc/1000")
    tree.write("proc/2000/task/2002/schedstat", "x y z")
    reading = sampler.read(1, tree.domains)
    assert [guest.definition.name for guest in reading.guests] == ["fine"]
    assert "garbled cannot be read" in reading.notes[0]


@pytest.mark.parametrize(
    ("statistics", "interrupts", "expected"),
    [
        ((100, 400), (5, 25), (300, "VF counters")),
        ((0, 0), (5, 25), (20, "VF interrupts")),
        ((100, 100), (0, 0), (0, "VF counters")),
        ((0, 0), (5, 5), (None, None)),
        ((900, 3), (5, 25), (20, "VF interrupts")),
    ],
    ids=["best first", "driver reports zeros", "really idle", "posted interrupts", "counter reset"],
)
def test_vior_sources(statistics, interrupts, expected):
    before, after = (
        InterfaceReading(
            "vf", (Nic("pf", None, 0),), (), (IoCounter("VF counters", packets), IoCounter("VF interrupts", irqs))
        )
        for packets, irqs in zip(statistics, interrupts, strict=True)
    )
    (link,) = links_of(before, after, 1)
    assert (link.events_per_s, link.source) == expected


def test_vna_degrades_through_its_sources():
    def flows(before, after):
        vna = vna_of(before, after, {0: 1}, {0: 0})
        return vna.source, {(a.region.node, a.region.start_mib): a.count for a in vna.accesses}

    old = VcpuReading(0, 0, 0, 0, node_loads=(100, 100))
    new = VcpuReading(0, 1, 0, 0, node_loads=(400, 200), numa_faults={0: 50, 1: 150})
    resident = Residency({0: 200, 1: 600, 2: 200}, "test")
    before = GuestReading("u", Definition("g", None, 1, 1600), "running", vcpus=(old,), residency=resident)
    after = replace(before, vcpus=(new,), faults=(Fault(0, 0, 150, 1),) * 20 + (Fault(0, 0, 5, 0),))
    assert flows(before, after) == ("perf kvm_page_fault", {(0, 0): 1, (1, 100): 20})
    after = replace(after, faults=after.faults[:3])
    assert flows(before, after) == ("perf node-loads", {(0, None): 300, (1, None): 75, (2, None): 25})
    assert flows(None, after) == ("numa_faults", {(0, None): 50, (1, None): 150})
    assert flows(None, before) == ("residency", {(0, None): 0.2, (1, None): 0.6, (2, None): 0.2})


def test_acl_is_configured_or_else_scaled_from_distances(tree):
    topology = read_topology(tree.root)
    assert describe_nic(Nic("a", None, 1), topology, Settings()).acl == {0: 2.1, 1: 1}
    assert describe_nic(Nic("a", None, 1), topology, Settings(acl={"a": {1: 500}})).acl == {0: 1050, 1: 500}
    unknown = describe_nic(Nic("a", None, None), topology, Settings(acl={"a": {0: 400, 1: 700}}))
    assert (unknown.node, unknown.acl_source) == (0, "configured")


@pytest.mark.parametrize(("nodes", "expected"), [(1, 0), (2, None)])
def test_a_nic_that_the_firmware_gives_no_node_is_on_a_hosts_only_one(tmp_path, nodes, expected):
    topology = read_topology(FakeTree(tmp_path, nodes=nodes).root)
    assert describe_nic(Nic("a", None, None), topology, Settings()).node == expected


def test_a_floating_osd_counts_evenly_wherever_it_ran(tree):
    tree.add_task(70, 70, "ceph-osd")
    sampler = Sampler(tree.root, LibvirtFiles(tree.root))
    before = sampler.read(10, tree.domains)
    tree.add_task(70, 70, "ceph-osd", ticks=200)
    tree.set_cpu_times({0: (200, 0), 1: (200, 0), 4: (200, 0)})
    snapshot = analyze(before, sampler.read(12, tree.domains), Settings())
    assert [node.host_cpu for node in snapshot.nodes.values()] == [0.5, 0.5]
