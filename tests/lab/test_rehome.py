import pytest

from testbed.lab.guests import Guest
from testbed.waiting import wait_for


def failover_guest(lab):
    return Guest(lab, "astray", "failover", slot=5, mib=160)


def boot(lab):
    guest = failover_guest(lab).start_with_ram_on(0).wait_until_up()
    wait_for(guest.has_vf, "the guest to take its VF")
    return guest


@pytest.fixture(scope="module")
def removed_at_the_end(emulator):
    yield
    failover_guest(emulator).remove()


@pytest.fixture
def astray(removed_at_the_end, lab):
    """A failover guest whose VF has pinned its RAM on the far node."""
    booted = lab.once(boot)
    if booted.share_on(0) < 0.5:
        booted.pin_ram_on(0)
    wait_for(booted.answers, "the guest to answer")
    return booted


def leftovers(guest):
    fdb = f"bridge fdb show dev pf1 | grep '{guest.mac} self'"
    return guest.host.out(f"{fdb} || true; pgrep -af '[r]elease-holds' || true; ls /var/lib/vnuioa/unplugged")


@pytest.mark.core
def test_rehome_under_ping(vnuioa, astray):
    said = []
    lost = astray.pings_lost(lambda: said.extend(vnuioa("rehome astray").stdout.splitlines()))
    steps = [line.split()[0] for line in said if line[0] != " "]
    assert steps == ["Unplugging", "Pinning:", "Moving", "Plugging", "astray:"]
    assert (astray.is_on(1), astray.share_on(1) >= 0.99, astray.has_vf(), leftovers(astray)) == (True, True, True, "")
    # The benchmark holds this to its target. Here it shows that the standby carried the traffic.
    assert lost <= 10
    assert "pin " not in astray.live_xml()


def test_only_the_forwarding_entry_that_is_missing_counts_as_ours(lab):
    ask = "from vnuioa.host.net.forwarding import is_accepted\n"
    ask += "print(*(is_accepted(pf, '52:54:00:AB:00:01') for pf in ('pf1', 'pf0')))"
    try:
        lab.run("bridge fdb add 52:54:00:ab:00:01 dev pf1 self")
        assert lab.out(f'/opt/vnuioa/bin/python -c "{ask}"') == "True False"
    finally:
        lab.run("bridge fdb del 52:54:00:ab:00:01 dev pf1 self")


def test_the_vf_comes_back_when_rehome_is_killed_halfway(lab, vnuioa, astray):
    vnuioa.configure(single_call_max_mib=0, move_mib_per_s=1)
    pid = lab.spawn("vnuioa rehome astray", "/tmp/rehome.log")
    wait_for(vnuioa.is_moving_pages, "the move to begin")
    assert not astray.has_vf()
    lab.run(f"kill -9 {pid}")
    wait_for(astray.has_vf, "the VF to come back")
    wait_for(lambda: not leftovers(astray), lambda: leftovers(astray))
    assert astray.answers()


def test_a_daemon_that_is_switched_off_still_carries_out_a_rehome_that_is_asked_for(vnuioa, astray):
    vnuioa.configure(mode="off")
    vnuioa.start()
    assert vnuioa.json("rehome astray")["ok"]
    assert (astray.is_on(1), astray.has_vf(), "astray: moved" in vnuioa.log()) == (True, True, True)


def test_the_daemon_rehomes_only_where_the_configuration_allows(vnuioa, astray):
    with astray.pings():
        vnuioa.configure(io_threshold=5, rehome=["other*"])
        vnuioa.start()
        vnuioa.wait_ticks(6)
        assert (astray.has_vf(), astray.share_on(0) > 0.5) == (True, True)
        vnuioa.stop()
        vnuioa.configure(io_threshold=5, rehome=["astr*"])
        vnuioa.start()
        vnuioa.wait_for_log("astray: moved")
    assert astray.has_vf()
    vnuioa.wait_for(lambda: astray.is_on(1), "it to be at home")


@pytest.mark.usefixtures("no_balancing")
def test_a_guest_without_a_standby_is_refused_and_one_that_ignores_the_unplug_keeps_its_vf(lab, vnuioa, guests):
    deaf = guests("deaf", "vf", mib=32).start_with_ram_on(0, boots=False)  # too small, so nothing answers the request
    refused = vnuioa("rehome deaf", check=False)
    assert (refused.returncode, "no virtio standby" in refused.stderr) == (1, True)
    forced = vnuioa("rehome deaf --force --timeout 2", check=False)
    assert (forced.returncode, "did not release its VF" in forced.stderr) == (1, True)
    assert (deaf.has_vf(), deaf.share_on(0) >= 0.99) == (True, True)
    assert leftovers(deaf)  # it is watched, in case the guest obeys after all
    deaf.remove()
    wait_for(lambda: not leftovers(deaf), lambda: leftovers(deaf))
