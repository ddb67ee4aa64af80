"""What real hosts have: SMT, L3 domains, guests with cells of their own, overcommitment."""

import pytest
from msgspec.structs import replace

from testbed.hosts import GIB, Planned, host, vm, with_guest
from vnuioa.model.cpusets import parse_list
from vnuioa.model.reading import Thread

BUSY = 100_000
TWO_L3 = {1: {"l3_domains": ["16-23", "24-31"]}}


def test_siblings_are_not_whole_cores():
    guests = [vm(name, load=5, io=BUSY) for name in "ab"]
    assert len(Planned(host(*guests)).actions) == 4
    assert len(Planned(host(*guests, node_keys={1: {"threads_per_core": 2}})).actions) == 2


def test_guests_that_fit_an_l3_domain_are_kept_in_one_each():
    guests = vm("a", 1, load=4, vcpus=6), vm("b", 1, load=3, vcpus=6), vm("wide", 1, vcpus=12), vm("idle", 1, load=0)
    planned = Planned(host(*guests, node_keys=TWO_L3))
    assert [planned[name].cpus.default for name in ("a", "b")] == [parse_list("16-23"), parse_list("24-31")]
    assert planned.actions == [("pin", "a"), ("pin", "b")]


def with_cells(first, second, **keys):
    cells = [{"vcpus": "0-3", "memory_mib": 4 * GIB}, {"vcpus": "4-7", "memory_mib": 4 * GIB}]
    if first is None:
        return vm("g", None, cells=cells, **keys)
    resident = {node: first.get(node, 0) + second.get(node, 0) for node in {*first, *second}}
    cells = [cell | {"resident_mib": memory} for cell, memory in zip(cells, (first, second), strict=True)]
    return vm("g", cells=cells, resident_mib=resident, cpu_nodes=None, **keys)


def test_a_guest_with_cells_gets_a_node_for_each_starting_with_its_nics():
    for guest in (with_cells(None, None), with_cells({3: 4 * GIB}, {3: 4 * GIB}, io=BUSY)):
        target = Planned(host(guest, nodes=4))["g"]
        assert 1 in target.cell_nodes
        assert target.memory_mib == dict.fromkeys(target.cell_nodes, 4 * GIB)
        assert [min(target.cpus.of(f"vcpu{n}")) // 16 for n in (0, 3, 4, 7)] == [
            target.cell_nodes[n] for n in (0, 0, 1, 1)
        ]


def test_cells_that_are_mixed_are_sorted_out_even_though_each_nodes_total_stays():
    planned = Planned(host(with_cells({0: GIB, 1: 3 * GIB}, {0: 3 * GIB, 1: GIB})))
    assert (planned.actions, planned["g"].cell_nodes) == ([("migrate_memory", "g")], (1, 0))


def test_the_vcpus_of_a_pinned_cell_join_it_and_whole_cells_rest():
    snapshot = host(with_cells({1: 4 * GIB}, {0: 4 * GIB}, attach="vf"))
    assert (Planned(snapshot).actions, Planned(snapshot)["g"].cell_nodes) == ([], (1, 0))
    floating = with_guest(snapshot, "g", threads=host(vm("g", cpu_nodes=None)).guests[0].threads)
    assert Planned(floating).actions == [("pin", "g")]


@pytest.mark.parametrize("cell_nodes", [(1, 0), (1, 1)])
def test_a_vcpu_that_is_added_to_an_idle_guest_joins_its_cell_and_no_memory_moves(cell_nodes):
    snapshot = host(with_cells(*({node: 4 * GIB} for node in cell_nodes), load=0.01))
    topology = snapshot.topology
    at_home = [topology.cpus_of([node]) for node in cell_nodes for _ in range(4)]
    masks = [*at_home[:-1], topology.cpus]
    threads = tuple(Thread(tid=100 + n, role="vcpu", group=f"vcpu{n}", cpus=cpus) for n, cpus in enumerate(masks))
    grown = replace(with_guest(snapshot, "g", threads=threads), placed=frozenset({snapshot.guests[0].uuid}))

    planned = Planned(grown)
    assert planned.actions == [("pin", "g")]
    assert [planned["g"].cpus.of(thread.group) for thread in threads] == at_home


def test_an_overcommitted_host_is_evened_out_with_its_io_guests_beside_the_nic():
    guests = [vm(f"io{n}", load=4, io=BUSY, mib=GIB) for n in range(4)] + [
        vm(f"cpu{n}", n % 2, load=4, mib=GIB) for n in range(6)
    ]
    planned = Planned(host(*guests))
    assert {planned[f"io{n}"].cpu_nodes for n in range(4)} == {(1,)}
    assert sum(target.cpu_nodes == (1,) for target in planned.plan.vms) == 5
