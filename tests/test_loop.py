"""The real loop on a simulated host."""

import pytest

from tests.hosts import GIB, host, vm
from vnuioa.daemon import once
from vnuioa.daemon.loop import Daemon
from vnuioa.model.plan import CpuTarget, Outcome
from vnuioa.model.settings import Settings
from vnuioa.planner.planning import make_plan
from vnuioa.sim.host import SimHost

BUSY = 100_000


class Run:
    def __init__(self, snapshot, host_type=SimHost, **settings):
        self.settings = Settings(**{"settle_s": 0} | settings)
        self.host = host_type(snapshot, self.settings)
        self.daemon = Daemon(self.host, self.settings)
        self.outcomes = []

    def __getitem__(self, name):
        return next(guest for guest in self.host.guests.values() if guest.guest.name == name)

    def seconds(self, count, each=lambda: None):
        for _ in range(count):
            each()
            self.host.sleep(1)
            self.daemon.tick()
            self.outcomes += self.daemon.recent
            self.daemon.recent.clear()
        return [(outcome.kind, outcome.vm, outcome.ok) for outcome in self.outcomes if outcome.kind != "check"]


def test_moves_go_one_at_a_time_and_then_the_host_rests():
    run = Run(host(vm("a", io=2 * BUSY), vm("b", io=BUSY)))
    done = [(kind, name, True) for name in "ab" for kind in ("pin", "migrate_memory")]
    assert run.seconds(120) == done
    assert run.seconds(600) == done
    assert run["a"].resident == run["b"].resident == {1: 8 * GIB}


@pytest.mark.parametrize("mode", ["observe", "start-only"])
def test_other_modes_plan_but_do_not_act(mode):
    run = Run(host(vm("a", io=BUSY)), mode=mode)
    assert run.seconds(60) == []
    assert len(run.daemon.plan.actions) == 2


def test_drifted_affinity_is_repaired_but_not_for_ever():
    run = Run(host(vm("a", 1, io=BUSY)))
    run.seconds(60)

    def float_again():
        run.host.set_cpus(run["a"], CpuTarget(run.host.topology.cpus))

    float_again()
    assert run.seconds(2) == [("pin", "a", True)]
    assert len(run.seconds(300, float_again)) == 6
    assert "another program" in run.daemon.plan.vms[0].reason


def test_a_move_that_moves_nothing_is_reported_taken_back_and_given_up():
    class StuckPages(SimHost):
        def move(self, guest, target, *, partly):
            return Outcome("migrate_memory", guest.name, guest.uuid, False, "moved 0 MiB")

    run = Run(host(vm("a", io=BUSY)), StuckPages)
    assert run.seconds(3000) == [("pin", "a", True), ("migrate_memory", "a", False), ("pin", "a", True)] * 2
    assert run["a"].cpu_nodes == (0,)
    assert "did not move (moved 0 MiB); restart the guest" in run.daemon.plan.vms[0].reason


def test_one_guests_failure_does_not_hold_up_another():
    class OneRefuses(SimHost):
        def pin(self, guest, target):
            refused = Outcome("pin", guest.name, guest.uuid, False, "refused")
            return refused if guest.name == "a" else super().pin(guest, target)

    run = Run(host(vm("a", io=2 * BUSY), vm("b", io=BUSY)), OneRefuses)
    run.seconds(120)
    assert (run["a"].resident, run["b"].resident) == ({0: 8 * GIB}, {1: 8 * GIB})


def crossed():
    guests = vm("a", 0, io=BUSY, mib=40 * GIB), vm("b", 1, io=BUSY, mib=40 * GIB, nic="eth1")
    return host(*guests, nics={"eth0": 1, "eth1": 0})


def test_two_guests_too_large_to_share_a_node_swap_in_turns():
    run = Run(crossed())
    run.seconds(400)
    assert (run["a"].resident, run["b"].resident) == ({1: 40 * GIB}, {0: 40 * GIB})


def test_apply_swaps_them_too():
    settings = Settings()
    simulated = SimHost(crossed(), settings)
    outcomes = list(once.carry_out(simulated, settings, make_plan(once.sample(simulated, settings), settings)))
    assert all(outcome.ok or outcome.partial for outcome in outcomes)
    assert [guest.resident for guest in simulated.guests.values()] == [{1: 40 * GIB}, {0: 40 * GIB}]
