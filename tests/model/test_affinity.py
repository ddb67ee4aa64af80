"""The equations, against values worked out by hand."""

import pytest

from testbed.hosts import host, vm
from vnuioa.model import affinity
from vnuioa.model.snapshot import Access, Region, Vna


def vna(*rows):
    return Vna(tuple(Access(vcpu, cpu, Region(node), count) for vcpu, cpu, node, count in rows), "test", True)


@pytest.mark.parametrize(
    ("table", "a_m", "local"),
    [
        (vna((0, 0, 0, 30), (0, 0, 1, 10)), 0.75, 0.75),
        (vna(*((0, 0, node, 5) for node in range(4))), 0.25, 0.25),
        (vna((0, 0, 1, 40)), 1.0, 0.0),
        (vna((0, 0, 0, 90), (0, 0, 1, 10), (1, 1, 0, 20), (1, 1, 1, 80)), (90 + 80) / 200, (90 + 80) / 200),
        (vna(), None, None),
    ],
    ids=["mostly local", "even is 1/N", "concentrated but remote", "per vCPU", "no accesses"],
)
def test_a_m_and_the_local_share(table, a_m, local):
    assert (affinity.memory_affinity(table), affinity.local_share(table)) == (a_m, local)


@pytest.mark.parametrize(
    ("share", "expected"), [({0: 1}, 1), ({1: 1}, 10 / 21), ({0: 0.5, 2: 0.5}, 10 / 20.5), ({}, None)]
)
def test_a_n(share, expected):
    assert affinity.nic_affinity(share, {0: 10, 1: 21, 2: 31}) == expected


def test_a_b():
    assert affinity.buffer_affinity({0: 3072, 1: 1024}, 1) == 0.25
    assert affinity.buffer_affinity({}, 1) is None


def test_aff_thr_prefers_the_nearer_of_two_equal_nodes():
    assert affinity.thread_affinity({1: 50, 2: 50}, {0: 1, 1: 2, 2: 4}) == {0: 0, 1: 0.25, 2: 0.125}


@pytest.mark.parametrize(("remote", "expected"), [(20, None), (21, 1)])
def test_eq_9_needs_more_than_twice_the_local_accesses(remote, expected):
    assert affinity.node_to_migrate_from(vna((0, 0, 0, 10), (0, 0, 1, remote), (0, 0, 2, 15)), {0}) == expected


def test_several_nics_are_weighted_by_their_io():
    links = [{"name": "a", "attach": "virtio", "io_per_s": 3000}, {"name": "b", "attach": "virtio", "io_per_s": 1000}]
    snapshot = host(vm("g", 0, nics=links), nics={"a": 0, "b": 1})
    now = affinity.affinities(snapshot.guests[0], snapshot.devices)
    assert (now.a_n, now.a_b) == (pytest.approx(0.75 + 0.25 * 10 / 21, abs=1e-4), 0.75)


@pytest.mark.parametrize("nic", [None, "eth0"], ids=["no NIC", "unknown node"])
def test_no_a_n_or_a_b_without_a_known_nic(nic):
    snapshot = host(vm("g", nic=nic), nics={"eth0": None})
    assert affinity.affinities(snapshot.guests[0], snapshot.devices) == affinity.Affinities(1, None, None, 1)
