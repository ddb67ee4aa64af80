"""The daemon under systemd, also from its packages, and `setup` on a host that resists it.

Every other test's daemon tries the sandbox.
"""

import json
import re
import subprocess

from testbed.lab.product import CONFIG, LESSONS
from testbed.packages import debs, rpms  # noqa: F401
from testbed.waiting import wait_for

PROFILE = "/etc/apparmor.d/usr.sbin.libvirtd"
POLICY = "/usr/sbin/policy-rc.d"
STATE_DIR = "/root/vnuioa-state"


def show(lab, unit, name):
    return lab.out(f"systemctl show -P {name} {unit}")


def test_a_reload_takes_effect_and_a_restart_in_a_lull_moves_nothing(lab, vnuioa, web, no_balancing):
    settings = {"io_threshold": 5, "state_dir": STATE_DIR}
    vnuioa.configure(**settings, mode="off")
    try:
        vnuioa.start()
        assert "The mode is off" in show(lab, vnuioa.service, "StatusText")
        assert len(set(lab.out(f"readlink /proc/1/ns/mnt /proc/{vnuioa.pid}/ns/mnt").split())) == 1
        with web.pings():
            vnuioa.configure(**settings)
            lab.run(f"systemctl reload {vnuioa.service}")
            vnuioa.wait_for_log("web: moved")
            lab.run(f"echo 'mdoe = 1' >>{CONFIG}")
            assert not lab.succeeds(f"systemctl reload {vnuioa.service}")
        assert "unknown key `mdoe`" in show(lab, vnuioa.service, "StatusText")
        assert show(lab, vnuioa.service, "MainPID") == str(vnuioa.pid)
        vnuioa.wait_for(lambda: web.is_on(1), "web to be at home")

        vnuioa.stop()
        vnuioa.configure(**settings)
        vnuioa.start(afresh=False)
        vnuioa.wait_ticks(4)
        (planned,) = json.loads(lab.out("cat /run/vnuioa/state.json"))["plan"]["vms"]
        assert (planned["io_intensive"], vnuioa.lines_about_placing(web)) == (True, [])
        vnuioa.wait_for(lambda: web.is_on(1), "web to be at home")
        assert "move_cooldown" in lab.out(f"cat {LESSONS}")
    finally:
        vnuioa.stop()
        lab.run(f"rm -rf {STATE_DIR}")


def test_the_unit_is_rated_ok_and_its_watchdog_ends_a_loop_that_is_stuck(lab, vnuioa):
    vnuioa.configure(mode="observe")
    vnuioa.start(overrides="WatchdogSec=12")
    lab.run(f"systemd-analyze security --threshold=49 {vnuioa.service}")
    vnuioa.wait_ticks(1)
    # Each tick opens this file, and a pipe that nobody writes to never opens.
    lab.run("mkdir -p /var/lib/vnuioa; mkfifo /var/lib/vnuioa/pauses.json")
    wait_for(lambda: not lab.alive(vnuioa.pid), vnuioa.log)
    assert "pauses.py" in vnuioa.log()


def test_a_hook_that_libvirt_cannot_run_is_taken_away_and_under_apparmor_it_places_a_guest(lab, vnuioa, guests):
    hooks = "/etc/libvirt/hooks/qemu.d"
    lab.run(f"mkdir -p {hooks}; mount -t tmpfs -o noexec none /etc/libvirt/hooks")
    try:
        done = vnuioa("setup", check=False)
        assert done.returncode == 1
        assert re.search("the hook is not installed: .*Permission denied", done.stderr)
        assert lab.out(f"ls -A {hooks}; virsh list --all --name | grep probe || true") == ""
    finally:
        lab.run("umount /etc/libvirt/hooks")
    try:
        lab.run("systemctl start vnuioa")
        vnuioa.wait_ticks(1)
        assert "guests are not placed as they start" in lab.out("journalctl -u vnuioa -o cat")

        lab.run(f"apparmor_parser --skip-cache -O no-expr-simplify --replace {PROFILE}; systemctl restart libvirtd")
        assert lab.out(f"cat /proc/{show(lab, 'libvirtd', 'MainPID')}/attr/current") == "libvirtd (enforce)"
        vnuioa("setup")
        guest = guests("confined", "vf", mib=32).start(paused=True)
        assert (guest.share_on(1) >= 0.99, guest.runs_on(lab.cpus(1))) == (True, True)
        assert lab.out("find /run/systemd/system -name 'machine-qemu*'") == ""
        wait_for(lambda: "confined" in lab.out("cat /run/vnuioa/state.json"), "the daemon to find libvirt again")
    finally:
        # Removing a profile leaves its processes unconfined.
        lab.run(f"apparmor_parser --remove {PROFILE} || true; vnuioa setup --remove")
    assert not lab.succeeds("systemctl is-active vnuioa")


def test_a_daemon_that_policy_keeps_running_outlives_its_package_and_leaves_guests_alone(lab, vnuioa, web, debs):  # noqa: F811
    floating = web.masks()
    vnuioa.configure(io_threshold=5)
    lab.put("/tmp/vnuioa.deb", debs.host.read_bytes())
    try:
        lab.run("dpkg --install /tmp/vnuioa.deb; systemctl start vnuioa")
        pid = show(lab, "vnuioa", "MainPID")
        lab.run(f"printf '#!/bin/sh\\nexit 101\\n' >{POLICY}; chmod +x {POLICY}")
        with web.pings():
            wait_for(lambda: web.masks() != floating, lambda: lab.out("journalctl -u vnuioa -o cat"), 90, 1)
            # This is what dpkg runs at the end of an upgrade.
            assert "forbids a restart" in lab.run("/var/lib/dpkg/info/vnuioa.postinst configure 0.0.1").stderr
            removal = lab.run("dpkg --purge vnuioa").stderr
            print(removal)
            assert ("the daemon is paused" in removal, "not everything was undone" in removal) == (True, False)
            vnuioa.wait_ticks(3)
            assert (show(lab, "vnuioa", "MainPID"), web.masks()) == (pid, floating)
        lab.run("systemctl stop vnuioa")
        assert (lab.alive(pid), web.masks()) == (False, floating)
    finally:
        print(lab.out("journalctl -u vnuioa -o cat -n 30"))
        lab.run(f"rm -f {POLICY} /tmp/vnuioa.deb; systemctl stop vnuioa || true")
        lab.run("dpkg --purge vnuioa; systemctl reset-failed")


def test_the_rpms_binding_drives_a_real_libvirt(lab, vnuioa, web, no_balancing, rpms):  # noqa: F811
    # The environment's own directory comes before the system's, which has Debian's binding.
    site = lab.out("echo /opt/vnuioa/lib/python3*/site-packages")
    names = ("libvirt.py", "libvirtmod.abi3.so")
    payload = subprocess.check_output(["rpm2cpio", rpms.host])
    floating = web.masks()
    try:
        for name in names:
            unpack = ["cpio", "--quiet", "--extract", "--to-stdout", f"*/site-packages/{name}"]
            lab.put(f"{site}/{name}", subprocess.check_output(unpack, input=payload))
        vnuioa.configure(io_threshold=5)
        vnuioa.start()
        with web.pings():
            vnuioa.wait_for_log("web: moved")
        assert f"{site}/libvirtmod.abi3.so" in lab.out(f"cat /proc/{vnuioa.pid}/maps")
        # Its masks are no proof, since it spills if the machine under the lab is busy.
        assert re.search(r"web: pinned \d+ threads to CPUs 2-3", vnuioa.log())
        assert web.share_on(1) >= 0.95
    finally:
        vnuioa.stop()
        vnuioa("undo", check=False)
        lab.run(f"cd {site}; rm -f {' '.join(names)} __pycache__/libvirt.*")
    assert web.masks() == floating
