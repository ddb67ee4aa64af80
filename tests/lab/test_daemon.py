"""The daemon and `apply` on running guests."""

import json
import re

import pytest

from testbed.waiting import wait_for

EVERYWHERE = {0, 1, 2, 3}


@pytest.mark.core
def test_busy_virtio_guest_moves_to_its_nic_then_rests_and_is_undone_after_a_crash(lab, vnuioa, web, no_balancing):
    # On nodes this small the move itself makes the guest spill, and the kernel's balancing would take pages back.
    definition = lab.out("sha256sum /etc/libvirt/qemu/web.xml; virsh dumpxml --inactive web")
    web.set_cpus({0, 1})
    before = web.threads()
    assert web.share_on(0) >= 0.95
    assert {"CPU 0/KVM", "IO iothread1", f"vhost-{web.pid}"} <= {name for name, _ in before.values()}
    with web.traffic():
        vnuioa.start()
        vnuioa.wait_for(lambda: web.is_on(1), "web to reach node 1")
        vnuioa.wait_for_log("web: the move is kept")
        settled = vnuioa.lines_about_placing(web)
        vnuioa.wait_ticks(8)
        assert vnuioa.lines_about_placing(web) == settled
        assert vnuioa.json("status")["actions"] == []
    assert "<vcpupin" not in web.live_xml()
    assert "already running" in vnuioa("run", check=False).stderr

    vnuioa.wait_for(lambda: web.runs_on({2, 3}), "web to be at home")
    vnuioa.kill()
    vnuioa("undo")
    assert web.masks() == {frozenset({0, 1})}
    assert lab.out("sha256sum /etc/libvirt/qemu/web.xml; virsh dumpxml --inactive web") == definition
    assert "Taint" not in web.virsh("dominfo").stdout
    assert "nothing to undo" in vnuioa("undo").stdout

    pin, move, check, undo = (each for each in vnuioa.json("history web")["actions"] if each["kind"] != "spill")
    assert [action["kind"] for action in (pin, move, check, undo)] == ["pin", "migrate_memory", "check", "undo"]
    assert (move["reason_code"], check["before"]["a_b"] < 0.95 <= check["after"]["a_b"]) == ("beside_device", True)
    (used,) = vnuioa.json("report")["vms"]
    assert 0 < used["remote_events"] < used["events"]


def test_vf_guest_is_seen_by_its_interrupts_and_pinned_to_its_memory_through_libvirt(lab, vnuioa, guests):
    firewall = guests("firewall", "vf", mib=160, extra="<iothreads>1</iothreads>").start_with_ram_on(0).wait_until_up()
    assert firewall.share_on(0) >= 0.99
    with firewall.traffic():
        vnuioa.start()
        vnuioa.wait_for(lambda: firewall.runs_on({0, 1}), "the vCPUs to join their memory")
        vnuioa.wait_for(lambda: vnuioa.status_of(firewall)["io_intensive"], "the guest to count as I/O-intensive")
        status, explanation = vnuioa.status_of(firewall), vnuioa.json("explain firewall")
    assert ("remote" in explanation["verdict"], explanation["remedy"]["command"]) == (True, "vnuioa setup")
    (link,) = status["vior"]["links"]
    assert (link["device"], link["source"]) == ("pf1", "VF interrupts")
    assert "pins its RAM" in status["reason"]
    assert re.findall(r"<(\w+pin) .*cpuset='(.*)'", firewall.live_xml()) == [
        ("vcpupin", "0-1"),
        ("emulatorpin", "0-1"),
        ("iothreadpin", "0-1"),
    ]
    assert firewall.share_on(0) >= 0.99
    assert "migrate_memory" not in vnuioa.log()
    assert lab.out("sysctl -n kernel.numa_balancing") == "1"

    vnuioa.kill()
    vnuioa("undo")
    assert firewall.runs_on(EVERYWHERE)
    # The widened pins stay in the live XML, and must not pass for the operator's.
    lab.put("/tmp/live.xml", firewall.live_xml())
    assert vnuioa.json("inspect /tmp/live.xml")["operator_pinned"] is False


def test_operator_pins_are_kept_and_avoided_and_a_cpuset_is_a_fence(lab, vnuioa, guests, no_balancing):
    # Its RAM is allocated at once and lies away from its vCPU and its NIC, so there would be reason to touch it.
    pin = (
        "<cputune><vcpupin vcpu='0' cpuset='2'/></cputune><memoryBacking><allocation mode='immediate'/></memoryBacking>"
    )
    pinned = guests("pinned", slot=1, mib=64, extra=pin).start(paused=True)
    pinned.host.run(f"migratepages {pinned.pid} 1 0")
    fenced = guests("fenced", "macvtap", slot=2, mib=160, vcpu="<vcpu cpuset='1-3'>1</vcpu>").start().wait_until_up()
    fenced.drag_to(0, then_float=False)
    fenced.set_cpus({1})
    before, ram = pinned.threads(), pinned.ram()
    # One CPU is left on each node, and this keeps the guest well below one CPU of load.
    ping = lab.spawn(f"ip netns exec peer ping -q -i 0.05 {fenced.address}", "/dev/null")
    try:
        vnuioa.configure(io_threshold=10, overload_percent=100)
        vnuioa.start()
        vnuioa.wait_for(lambda: fenced.runs_on({3}) and fenced.share_on(1) >= 0.95, "the fenced guest to reach CPU 3")
        assert vnuioa.status_of(fenced)["vior"]["links"][0]["source"] == "macvtap counters"
    finally:
        lab.run(f"kill {ping}")
    assert "operator" in vnuioa.status_of(pinned)["reason"]
    after = pinned.threads()
    assert all(after[tid] == before[tid] for tid in after.keys() & before.keys())
    assert pinned.ram() == ram


def test_observing_modes_and_dry_runs_change_nothing_and_apply_does(lab, vnuioa, web, no_balancing):
    with web.pings():
        for mode, arguments in (("observe", ""), ("start-only", ""), ("active", "--dry-run")):
            vnuioa.configure(io_threshold=5, mode=mode)
            vnuioa.start(arguments)
            vnuioa.wait_for_log("web: would pin and move")
            vnuioa.stop()
        assert "migrate memory" in vnuioa("apply --dry-run").stdout
        assert web.runs_on(EVERYWHERE)
        assert not lab.succeeds("ls /var/lib/vnuioa/journal/*")
        vnuioa.configure(io_threshold=5, policy="paper", overload_percent=100)
        outcomes = vnuioa.json("apply")["outcomes"]
        assert [(outcome["kind"], outcome["ok"]) for outcome in outcomes if outcome["kind"] != "spill"] == [
            (kind, True) for kind in ("pin", "migrate_memory", "check")
        ]
        assert web.is_on(1)


@pytest.mark.usefixtures("no_balancing")
def test_place_reaches_the_daemon_which_moves_no_more_than_the_budget(lab, vnuioa, web):
    vnuioa.configure(settle_s=1000, move_gib_per_hour=1 / 32)  # so that the daemon does nothing unasked
    vnuioa.start()
    assert lab.out("stat -c '%a %U' /run/vnuioa/engine.sock") == "600 root"
    share_before = web.share_on(1)
    ran = vnuioa("place web --node 1 --json", check=False)
    instalment, refusal = (each for each in json.loads(ran.stdout)["outcomes"] if each["kind"] == "migrate_memory")
    assert (instalment["status"], 24 <= instalment["moved_mib"] <= 34) == ("partial", True)
    assert (ran.returncode, "move_gib_per_hour" in refusal["detail"]) == (1, True)
    assert share_before < web.share_on(1) < 0.5
    assert "web: migrate_memory not completed: moved" in vnuioa.log()
    vnuioa.stop()
    vnuioa.configure()  # a larger budget, and no daemon
    vnuioa("place web --node 1")
    assert web.is_on(1)
    vnuioa("undo")


def test_pause_and_undo_hold_a_running_daemon_off_until_resume(vnuioa, web):
    vnuioa.configure(io_threshold=5)
    vnuioa("pause --for 1h")
    with web.pings():
        vnuioa.start()
        vnuioa.wait_ticks(6)
        assert web.runs_on(EVERYWHERE)
        vnuioa("resume")
        vnuioa.wait_for_log("web: moved")
        vnuioa("undo web")
        vnuioa.wait_ticks(6)
        assert web.runs_on(EVERYWHERE)
        assert "undone" in vnuioa.status_of(web)["reason"]
        vnuioa("resume web")
        vnuioa.wait_for(lambda: web.is_on(1), "web to be pinned again")


def test_paced_move_is_stopped_by_sigterm_and_finished_by_the_next_daemon(lab, vnuioa, web, no_balancing):
    with web.pings():
        vnuioa.configure(io_threshold=5, single_call_max_mib=0, move_mib_per_s=1)
        vnuioa.start()
        vnuioa.wait_for(lambda: web.share_on(1) > 0.05, "the move to begin")
        assert vnuioa.is_moving_pages()
        vnuioa.stop()
        wait_for(lambda: not vnuioa.is_moving_pages(), "the page mover to end", 5)
        assert web.share_on(1) < 0.9
        vnuioa.configure(io_threshold=5, single_call_max_mib=0)
        vnuioa.start()
        vnuioa.wait_for(lambda: web.is_on(1), "the rest to follow")
