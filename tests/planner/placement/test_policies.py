import pytest
from msgspec.structs import replace

from testbed.hosts import GIB, Planned, host, vm, with_guest
from testbed.random_hosts import random_scenario
from testbed.reasons import arguments, codes
from vnuioa.model.cpusets import parse_list
from vnuioa.model.plan import Constraints
from vnuioa.model.reading import Thread
from vnuioa.model.reasons import Reason, ReasonCode
from vnuioa.model.settings import Settings
from vnuioa.planner.placement import default_policy
from vnuioa.planner.placement.tally import Tally
from vnuioa.planner.placement.view import HostView
from vnuioa.planner.request import PlanRequest
from vnuioa.tools.sim.scenario import snapshot_of

BUSY = 100_000


@pytest.mark.parametrize("policy", ["default", "paper"])
def test_a_busy_guest_moves_to_its_nic_and_a_quiet_one_stays(policy):
    planned = Planned(host(vm("busy", io=501), vm("quiet", io=500)), policy=policy)
    assert planned.actions == [("pin", "busy"), ("migrate_memory", "busy")]
    assert planned["busy"].cpus.default == parse_list("16-31")
    assert codes(planned["busy"].reasons) == [ReasonCode.BESIDE_DEVICE, ReasonCode.MOVES, ReasonCode.MEASURED_TRAFFIC]
    assert arguments(planned["busy"].reasons, ReasonCode.MEASURED_TRAFFIC) == {"events_per_s": 501}


@pytest.mark.parametrize("policy", ["default", "paper"])
def test_the_heaviest_guests_get_the_nics_node_up_to_the_overload_mark(policy):
    planned = Planned(host(*(vm(f"g{n}", load=3, io=BUSY * n, mib=GIB) for n in range(1, 8))), policy=policy)
    assert [name for name in "1234567" if planned.where(f"g{name}") == ([1], [1])] == list("4567")
    crowded = arguments(planned["g1"].reasons, ReasonCode.NODE_WOULD_BE_CROWDED)
    assert (crowded["resource"], round(crowded["share"], 2)) == ("cpu", 0.94)


def test_memory_past_the_overload_mark_keeps_a_guest_out_too():
    planned = Planned(host(vm("g", io=BUSY), node_keys={1: {"used_mib": 50 * GIB}}))
    assert planned.actions == []
    crowded = arguments(planned["g"].reasons, ReasonCode.NODE_WOULD_BE_CROWDED)
    assert (crowded["resource"], round(crowded["share"], 2)) == ("memory", 0.91)


def test_page_cache_is_room():
    snapshot = host(vm("g", io=BUSY))
    snapshot.nodes[1].pools[0] = replace(snapshot.nodes[1].pools[0], free_mib=100, cache_mib=60 * GIB)
    assert Planned(snapshot).where("g") == ([1], [1])


def test_a_guest_without_io_makes_room_first():
    planned = Planned(host(vm("batch", 1, load=10), vm("web", load=5, io=BUSY)))
    assert [name for _, name in planned.actions] == ["batch", "batch", "web", "web"]
    assert planned["batch"].reasons == (
        Reason.of(ReasonCode.MAKES_ROOM, change=Reason.of(ReasonCode.MOVES, nodes=(0,)), nodes=(1,)),
    )


def test_the_paper_leaves_pinned_memory_behind_and_the_default_stays_with_it():
    snapshot = host(vm("fw", io=BUSY, attach="vf", cpu_nodes=[0, 1]))
    assert Planned(snapshot, policy="paper").where("fw") == ([1], [0])
    assert Planned(snapshot).where("fw") == ([0], [0])


def test_qemus_own_memory_does_not_spread_a_pinned_guest():
    snapshot = host(vm("fw", io=BUSY, attach="vf", mib=300, cpu_nodes=None, resident_mib={0: 260, 1: 40}))
    assert Planned(with_guest(snapshot, "fw", stray_mib=45))["fw"].cpu_nodes == (0,)


def test_pinned_guests_reach_further_only_past_capacity():
    def guests(load):
        return Planned(host(*(vm(name, 1, load=load, io=BUSY, attach="vf") for name in "abc")))

    assert guests(5).actions == []
    assert [guests(7).where(name) for name in "abc"] == [([0, 1], [1]), ([1], [1]), ([1], [1])]
    assert arguments(guests(7)["a"].reasons, ReasonCode.BORROWS_CPUS) == {"nodes": (0,)}


def test_a_guest_that_outgrows_its_node_spans_two():
    planned = Planned(host(vm("wide", 1, load=22, vcpus=32, io=BUSY), nodes=4))
    assert planned.where("wide") in (([0, 1], [0, 1]), ([1, 2], [1, 2]))


def test_an_idle_floating_guest_is_not_touched_and_a_busy_one_is_gathered():
    split = {"cpu_nodes": None, "resident_mib": {0: 6 * GIB, 1: 2 * GIB}}
    planned = Planned(host(vm("idle", load=0.01, **split), vm("busy", load=4, **split)))
    assert planned.actions == [("pin", "busy"), ("migrate_memory", "busy")]
    assert planned.where("busy") == ([0], [0])


def test_a_vcpu_that_is_added_to_an_idle_guest_joins_the_others_if_we_placed_them():
    snapshot = host(vm("idle", 1, load=0.01, vcpus=2))
    (guest,) = snapshot.guests
    at_home = Thread(tid=101, role="vcpu", group="vcpu0", cpus=parse_list("16-31"))
    added = Thread(tid=102, role="vcpu", group="vcpu1", cpus=snapshot.topology.cpus)
    grown = with_guest(snapshot, "idle", threads=(at_home, added))

    planned = Planned(replace(grown, placed=frozenset({guest.uuid})))
    assert (planned.actions, planned.where("idle")) == ([("pin", "idle")], ([1], [1]))
    assert Planned(grown).actions == []  # somebody else's masks are no reason to touch an idle guest


def test_reserved_isolated_and_dedicated_cores_are_kept_free():
    settings = Settings(reserved_cpus="16-17")
    snapshot = host(vm("web", io=BUSY), vm("db", 1, load=1), settings=settings, node_keys={1: {"threads_per_core": 2}})
    snapshot = with_guest(snapshot, "db", definition={"operator_pins": {"vcpu0": frozenset({20})}})
    snapshot = replace(snapshot, topology=replace(snapshot.topology, isolated=frozenset({30, 31})))
    assert Planned(snapshot)["web"].cpus.default == parse_list("18-19,22-29")


def test_a_cpuset_is_placed_within_and_never_left():
    snapshot = host(vm("nova", io=BUSY), vm("other"))
    assert Planned(with_guest(snapshot, "nova", fence=parse_list("4-23")))["nova"].cpus.default == parse_list("16-23")
    outside = Planned(with_guest(snapshot, "nova", fence=parse_list("0-15")))
    assert (outside.actions, ReasonCode.CPUSET_EXCLUDES_NODE in codes(outside["nova"].reasons)) == ([], True)


@pytest.mark.parametrize("policy", ["default", "paper"])
@pytest.mark.parametrize("keys", [{"operator_pinned": True}, {"state": "migrating"}])
def test_guests_that_are_left_alone_still_count_as_load(policy, keys):
    planned = Planned(
        host(vm("theirs", 1, load=12, **keys), vm("far", io=BUSY, **keys), vm("web", io=BUSY)), policy=policy
    )
    assert planned.actions == []


def test_history_holds_a_guest_or_only_its_memory():
    snapshot = host(vm("g", io=BUSY, cpu_nodes=[1]))
    uuid = snapshot.guests[0].uuid
    assert Planned(snapshot, Constraints(hands_off={uuid: Reason(ReasonCode.PINS_CONTESTED)})).actions == []
    assert Planned(snapshot, Constraints(keep_memory={uuid: Reason.of(ReasonCode.MOVE_COOLDOWN, seconds=120)})).where(
        "g"
    ) == ([0], [0])


@pytest.mark.parametrize("policy", ["default", "paper"])
@pytest.mark.parametrize(
    ("keys", "mib", "nodes", "said"),
    [
        (
            {1: {"used_mib": 61 * GIB}},
            16 * GIB,
            [0],
            Reason.of(ReasonCode.NO_ROOM, node=1, room_mib=1761, needed_mib=16512, kept_mib=0),
        ),
        ({1: {"memory_mib": 0}}, GIB, [0], Reason.of(ReasonCode.NODE_LACKS_POOL, node=1, hugepages=False)),
        ({1: {"cpus": ""}}, GIB, [0], Reason.of(ReasonCode.NODE_HAS_NO_CPUS, node=1)),
        ({}, 96 * GIB, [0, 1], Reason(ReasonCode.MEMORY_SPANS_NODES)),
        ({}, 200 * GIB, [0, 1], Reason(ReasonCode.MEMORY_SPANS_NODES)),
    ],
    ids=["full", "memoryless", "CPU-less", "larger than a node", "larger than the host"],
)
def test_a_starting_guest_is_always_placed(policy, keys, mib, nodes, said):
    planned = Planned(host(vm("new", None, mib=mib, attach="vf", io=None), node_keys=keys), policy=policy)
    assert (planned.actions, planned.where("new")) == ([("place", "new")], (nodes, nodes))
    assert sum(planned["new"].memory_mib.values()) == mib
    assert arguments(planned["new"].reasons, said.code) == said.args


def test_a_hugepage_shortfall_is_stated():
    pools = {0: {"hugepages": {"2M": 1100}}, 1: {"hugepages": {"2M": 1000, "1G": 9}}}
    planned = Planned(host(vm("new", None, mib=2 * GIB, hugepage="2M", attach="vf"), node_keys=pools))
    assert planned.where("new") == ([0], [0])
    assert arguments(planned["new"].reasons, ReasonCode.TOO_FEW_HUGEPAGES) == {
        "node": 1,
        "free": 1000,
        "needed": 1024,
        "kept_mib": 0,
    }


def test_guests_starting_together_do_not_overfill_a_node():
    planned = Planned(host(*(vm(name, None, mib=20 * GIB, attach="vf") for name in "abcd")))
    assert sorted(planned[name].cpu_nodes for name in "abcd") == [(0,), (0,), (1,), (1,)]


def test_a_vf_outweighs_a_management_port_until_rates_are_known():
    links = [{"name": "mgmt", "attach": "virtio"}, {"name": "data", "attach": "vf"}]
    assert Planned(host(vm("new", None, nics=links), nics={"mgmt": 0, "data": 1})).where("new") == ([1], [1])


def test_one_node_and_unknown_nic_nodes_give_no_action():
    assert ReasonCode.ONE_NODE in codes(Planned(host(vm("g", io=BUSY), nodes=1, nics={"eth0": 0}))["g"].reasons)
    planned = Planned(host(vm("g", io=BUSY), nics={"eth0": None}))
    assert planned.actions == []
    assert planned["g"].reasons[0] == Reason.of(
        ReasonCode.DEVICE_NODE_UNKNOWN, change=Reason.of(ReasonCode.STAYS, nodes=(0,)), device="eth0"
    )


def test_a_tight_packing_that_no_chain_of_single_gains_reaches_is_found(monkeypatch):
    view = HostView(PlanRequest(snapshot_of(random_scenario(1114), Settings()), Settings()))

    def fullest_node():
        return max(map(Tally(view, default_policy.place(view)).cpu_share, view.capacity))

    assert fullest_node() < 0.9
    monkeypatch.setattr("vnuioa.planner.placement.annealing.anneal", lambda _, start: start)
    assert fullest_node() > 1
