"""The commands' requests, to the daemon's engine over its socket or to one that the command hosts."""

import json
import os
import socket
import stat

import pytest

from testbed.commands import apply_once, outcomes_of
from testbed.fake_hypervisor import Hypervisor
from testbed.hosts import GIB, host, vm, with_guest
from testbed.reasons import codes
from tests.engine.test_loop import BUSY, Run
from vnuioa.engine.connection import OTHER_RELEASE, SOCKET_NAME, RequestServer
from vnuioa.engine.harm import GRACE_S, WINDOW_S
from vnuioa.engine.homes import CALM_S
from vnuioa.engine.hosting import HostedEngine, engine_link, try_engine_lock
from vnuioa.engine.jobs import RETURN_WAIT_S
from vnuioa.engine.requests import FollowPlan, PlaceGuest, SetTargets
from vnuioa.errors import Failure
from vnuioa.model.outcome import Status
from vnuioa.model.plan import CpuTarget, Placement
from vnuioa.model.reasons import Reason, ReasonCode
from vnuioa.model.rules import Orders
from vnuioa.model.settings import Settings
from vnuioa.planner.request import ExplicitTarget
from vnuioa.store.checkpoint import CheckpointFile
from vnuioa.store.orders import GuestOrder, OrderFile
from vnuioa.tools.sim.host import SimHost

ACTIVE = Settings(mode="active")
NODES = [frozenset(range(8)), frozenset(range(8, 16))]


class Commands:
    """Commands that run one after another with no daemon, and so share only the checkpoint."""

    def __init__(self, snapshot, **keys):
        self.settings = Settings(mode="active", **keys)
        self.host = SimHost(snapshot, self.settings)
        self.guest = next(iter(self.host.guests.values()))
        self.stored = [None]

    def run(self, request):
        engine = HostedEngine(self.host, self.settings, checkpoint=self.stored[-1], store=self.stored.append)
        return outcomes_of(engine, request) + engine.close()


def moved_gib(outcomes):
    return sum(outcome.moved_mib for outcome in outcomes) / GIB


@pytest.mark.parametrize("command", ["apply", "place"])
def test_a_command_remembers_that_an_earlier_ones_move_did_harm(command):
    commands = Commands(host(vm("a", io=BUSY), vm("neighbour", 1)))
    commands.host.unseen_load = {1: 20}
    request = FollowPlan()
    if command == "place":
        uuid = commands.guest.guest.uuid
        commands.host.orders, request = Orders({uuid: 1}), FollowPlan(guests=frozenset({uuid}))
    assert [moved_gib(commands.run(request)) for _ in range(3)] == [16, 0, 0]  # there and back, once
    assert commands.guest.resident == {0: 8 * GIB}


class CrowdedAfterTheMove(SimHost):
    """A host whose own work fills node 1 in the seconds after a guest's memory has arrived that `is_crowded` picks."""

    def __init__(self, is_crowded):
        super().__init__(host(vm("a", io=BUSY)), ACTIVE)
        (self.guest,) = self.guests.values()
        self.is_crowded = is_crowded
        self.since_the_move_s = 0

    def sleep(self, seconds):
        if 0 not in self.guest.resident:
            self.unseen_load = {1: 40 if self.is_crowded(self.since_the_move_s) else 0}
            self.since_the_move_s += seconds
        super().sleep(seconds)


def test_apply_waits_for_a_guest_that_spilled_for_a_moment_and_leaves_it_at_home():
    crowded = CrowdedAfterTheMove(lambda seconds: 8 <= seconds < 10)
    assert "spill" in [outcome.kind for outcome in apply_once(crowded, ACTIVE)]
    assert crowded.guest.cpus == crowded.topology.cpus_of([1])


@pytest.mark.parametrize(
    ("is_crowded", "most_wait_s"),
    [(lambda seconds: seconds >= 10, CALM_S), (lambda seconds: seconds % 10 >= 8, RETURN_WAIT_S)],
    ids=["for good", "again and again"],
)
def test_apply_ends_soon_and_leaves_a_guest_wide_whose_home_stays_crowded(is_crowded, most_wait_s):
    crowded = CrowdedAfterTheMove(is_crowded)
    apply_once(crowded, ACTIVE)
    assert crowded.guest.cpus == crowded.topology.cpus
    assert most_wait_s < crowded.since_the_move_s < GRACE_S + WINDOW_S + most_wait_s + 3 * ACTIVE.interval_s


def test_a_new_order_ends_the_back_off_although_no_daemon_saw_it_come():
    commands = Commands(host(vm("a", io=BUSY)))
    commands.run(FollowPlan())
    commands.host.orders = Orders({commands.guest.guest.uuid: 0})
    commands.run(FollowPlan())
    assert commands.guest.resident == {0: 8 * GIB}


def test_commands_share_one_budget_and_say_when_it_holds_a_move_back():
    commands = Commands(host(*(vm(f"g{n}", load=1, io=BUSY) for n in range(3))), move_gib_per_hour=20)
    first, second = commands.run(FollowPlan()), commands.run(FollowPlan())
    assert (moved_gib(first), moved_gib(second)) == (16, 0)
    (refusal,) = (outcome for outcome in second if not outcome.ok)
    assert "4 GiB is left" in refusal.detail
    commands.host.sleep(3600)
    assert moved_gib(commands.run(FollowPlan())) == 8


def large_guest():
    return host(
        vm("big", io=5 * BUSY, vcpus=16, load=8, mib=600 * GIB),
        node_keys={n: {"memory_mib": 1024 * GIB} for n in (0, 1)},
    )


def test_a_guest_larger_than_the_budget_moves_in_instalments():
    run = Run(large_guest(), mode="observe")
    run.seconds(5)
    assert ReasonCode.MOVES_IN_INSTALMENTS in codes(run.daemon.plan.vms[0].reasons)
    run = Run(large_guest())
    run.seconds(1800)
    assert (run["big"].resident, run["big"].cpu_nodes) == ({0: 88 * GIB, 1: 512 * GIB}, (1,))
    assert ReasonCode.WAITS_FOR_BUDGET in codes(run.daemon.plan.vms[0].reasons)
    run.seconds(3200)
    assert run["big"].resident == {1: 600 * GIB}
    assert [outcome.status for outcome in run.outcomes if outcome.kind == "migrate_memory"] == [
        Status.PARTIAL,
        Status.DONE,
    ]


def test_the_vcpus_go_over_with_the_instalment_that_moves_most_of_the_memory():
    run = Run(host(vm("a", io=BUSY)), move_gib_per_hour=3)
    stages = []
    for _ in range(3):
        run.seconds(60)
        stages.append((run["a"].resident.get(1) / GIB, run["a"].cpu_nodes))
        run.host.sleep(3560)
    assert stages == [(3, (0,)), (6, (1,)), (8, (1,))]


def test_with_no_budget_the_vcpus_come_to_the_memory():
    run = Run(host(vm("a", io=BUSY, cpu_nodes=[0, 1])), move_gib_per_hour=0)
    assert run.seconds(60) == [("pin", "a", True)]
    assert (run["a"].cpu_nodes, run["a"].resident) == ((0,), {0: 8 * GIB})
    assert (run.daemon.plan.actions, ReasonCode.NO_MOVE_BUDGET in codes(run.daemon.plan.vms[0].reasons)) == ((), True)


def test_a_guest_that_is_first_seen_as_a_rest_ends_is_measured_before_it_is_moved():
    run = Run(host(vm("a", 1, io=BUSY), vm("late", io=BUSY, cpu_nodes=[0, 1])))
    uuid = run["late"].guest.uuid
    late = run.host.guests.pop(uuid)
    run.seconds(30)
    run.host.sleep(59)
    run.host.guests[uuid] = late
    assert run.seconds(3) == []
    assert ReasonCode.BEING_MEASURED in codes(run.daemon.plan.reasons_for(uuid))
    assert ("pin", "late", True) in run.seconds(2)


def on_node(simulated, node, **keys):
    placement = Placement((node,), {node: 8 * GIB}, cpus=CpuTarget(simulated.topology.cpus_of([node])))
    target = ExplicitTarget(
        placement=placement, reason=Reason(ReasonCode.EXPERIMENT_PLACED), reach=simulated.topology.cpus, **keys
    )
    return {next(iter(simulated.guests)): target}


def test_an_experiments_switches_count_against_the_budget_but_its_way_back_does_not():
    commands = Commands(host(vm("a", io=BUSY)), move_gib_per_hour=10)
    there, back = on_node(commands.host, 1), on_node(commands.host, 0, is_way_back=True)
    requests = SetTargets(targets=there), SetTargets(targets=back), SetTargets(targets=back, restores=True)
    assert [moved_gib(commands.run(request)) for request in requests] == [8, 0, 8]


def test_an_experiments_target_that_does_harm_is_reverted_and_refused_from_then_on():
    simulated = SimHost(host(vm("a", io=BUSY), vm("neighbour", 1)), ACTIVE)
    simulated.unseen_load = {1: 20}
    engine = HostedEngine(simulated, Settings(mode="observe"))
    engine.wait(4)
    request = SetTargets(targets=on_node(simulated, 1))
    assert moved_gib(outcomes_of(engine, request)) == 8
    assert [outcome.reverted for outcome in engine.wait(60) if outcome.kind == "check"] == [True]
    (finished,) = engine.request(request)
    assert [codes(reasons)[0] for reasons in finished.left_alone.values()] == [ReasonCode.MOVE_DID_HARM]
    assert next(iter(simulated.guests.values())).resident == {0: 8 * GIB}


def test_a_benchmarks_own_guest_is_placed_whatever_the_configuration_and_no_other_is():
    snapshot = with_guest(host(vm("bench", io=BUSY), vm("tenant", io=BUSY)), "bench", definition={"manage": False})
    settings = Settings(mode="off", exclude=("*",))
    simulated = SimHost(snapshot, settings)
    outcomes_of(HostedEngine(simulated, settings), PlaceGuest(guest=snapshot.guests[0].uuid, is_own=True))
    assert [(guest.cpu_nodes, *guest.resident) for guest in simulated.guests.values()] == [((1,), 1), ((0,), 0)]


def test_a_second_apply_finds_nothing_to_do():
    simulated = SimHost(host(*(vm(f"g{n}", load=1, vcpus=8, io=BUSY) for n in range(4))), ACTIVE)
    assert "widen" in {outcome.kind for outcome in apply_once(simulated, ACTIVE)}
    assert apply_once(simulated, ACTIVE) == []


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Hypervisor(tmp_path, monkeypatch, cpus=8)


def test_apply_beside_the_daemon_is_carried_out_by_the_daemon(tmp_path, monkeypatch, capsys):
    machine = Hypervisor(tmp_path, monkeypatch, cpus=8, settle_s=1000)
    guest = machine.start_astray()
    machine.ticks(1)
    assert machine.vnuioa("apply", "--json") == 0
    told = [outcome["kind"] for outcome in json.loads(capsys.readouterr().out)["outcomes"]]
    assert told == [outcome.kind for outcome in machine.outcomes] == ["pin", "migrate_memory", "check"]
    assert (guest.vcpu_cpus[0], guest.resident.keys()) == (NODES[1], {1})


def test_the_daemon_refuses_what_its_own_mode_or_policy_forbids(machine, capsys):
    guest = machine.start_astray()
    machine.ticks(1)
    assert (machine.vnuioa("apply", "--policy", "paper"), "policy default" in capsys.readouterr().err) == (1, True)
    machine.set_mode("observe")
    machine.config.write_text(machine.config.read_text().replace("observe", "active"))
    assert (machine.vnuioa("apply"), "runs in mode observe" in capsys.readouterr().err) == (1, True)
    assert guest.floats()


@pytest.mark.parametrize(("other_is_about", "status"), [("db", 0), ("web", 1)])
def test_another_order_meanwhile_does_not_make_place_wait_out_its_timeout(machine, capsys, other_is_about, status):
    guests = {name: machine.start(name) for name in ("web", "db")}
    machine.ticks(5)
    other = machine.daemon.snapshot.guest(guests[other_is_about].uuid)

    def give_another_order():
        with OrderFile(machine.settings).changing() as stored:
            if stored.guests:
                stored.guests[other.uuid] = GuestOrder(other.name, 1, other.process)

    machine.meanwhile, began = give_another_order, machine.time
    assert machine.vnuioa("place", "web", "--node", "0") == status
    assert machine.time - began < 60
    assert guests["web"].resident.keys() == {status}


def test_a_command_stores_its_moves_for_the_daemon_and_resume_ends_their_cooldown(machine):
    machine.start_astray()
    assert machine.vnuioa("apply") == 0
    checkpoint = CheckpointFile(machine.settings).load()
    assert (len(checkpoint.spent), checkpoint.records[0][1].keep_memory.why.code) == (1, ReasonCode.MOVE_COOLDOWN)
    assert [machine.vnuioa(switch, "web") for switch in ("pause", "resume")] == [0, 0]
    checkpoint = CheckpointFile(machine.settings).load()
    assert (len(checkpoint.spent), list(checkpoint.records)) == (1, [])


def test_only_its_owner_can_open_the_socket_and_a_request_of_another_release_is_refused(settings, monkeypatch):
    server = RequestServer(settings)
    server.listen()
    monkeypatch.chdir(settings.runtime_dir)
    assert stat.S_IMODE(os.stat(SOCKET_NAME).st_mode) == 0o600
    with socket.socket(socket.AF_UNIX) as command:
        command.connect(SOCKET_NAME)
        command.sendall(b'{"type": "FollowPlan", "new": 1}\n\xff\n')
        assert server.wait(5) + server.wait(5) == []
        assert [json.loads(line)["error"] for line in command.recv(4096).splitlines()] == [OTHER_RELEASE] * 2
    server.wait(5)
    assert len(server.take_closed()) == 1
    server.close()
    assert not os.path.exists(SOCKET_NAME)


def test_two_commands_do_not_host_two_engines(settings, monkeypatch):
    monkeypatch.setattr("vnuioa.engine.hosting.HANDOVER_S", 0)
    lock = try_engine_lock(settings)
    with pytest.raises(Failure, match=f"as process {os.getpid()}"), engine_link(settings, None, "apply"):
        pass
    os.close(lock)
