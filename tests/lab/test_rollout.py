"""The life of a rollout, with real ansible-playbook over SSH to both hosts."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from testbed.lab.guests import Guest
from testbed.lab.product import CONFIG
from testbed.packages import debs  # noqa: F401
from testbed.playbooks import Controller

HOSTILE = "{{ 6*7 }}|<b>"
HOOK = "/etc/libvirt/hooks/qemu.d/vnuioa"
TOGETHER = ["100%"]  # quicker, where the order is not under test
# Everything that bears our name, outside the lab's own installation.
OURS = """
find /etc /run /usr/bin /usr/lib /usr/share /var/cache /var/lib /var/log /root/.ansible -maxdepth 5 \
    -iname '*vnuioa*' -print -o -path /usr/lib/modules -prune -o -path '/usr/lib/python3*' -prune 2>/dev/null || true
ls -A /root/.ansible/tmp 2>/dev/null || true
pgrep -af '[/]usr/lib/vnuioa|[/]usr/bin/vnuioa' || true
"""
CLEAN = """
if dpkg -s vnuioa >/dev/null 2>&1; then dpkg --purge vnuioa; fi
rm -rf /etc/vnuioa /var/lib/vnuioa /run/vnuioa /var/cache/vnuioa-packages /root/.ansible
"""


@contextmanager
def phase(name):
    began = time.monotonic()
    yield
    print(f"PHASE {name}: {time.monotonic() - began:.0f} s")


def on_each(hosts, script):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda host: host.out(script), hosts))


def traces(hosts):
    return {(index, line) for index, found in enumerate(on_each(hosts, OURS)) for line in found.splitlines()}


def daemon_pid(host):
    return host.out("systemctl show --value --property=MainPID vnuioa")


def mode_of(host):
    return json.loads(host.out("cat /run/vnuioa/state.json"))["mode"]


@pytest.fixture
def cloud(debs, lab, small_host, web):  # noqa: F811
    """Both hosts without vNUIOA, and a guest on each."""
    hosts = [lab, small_host()]
    on_each(hosts, CLEAN)
    # Paused, it costs the emulator nothing. Its process is what must survive.
    idle = Guest(hosts[1], HOSTILE, slot=3)
    try:
        yield hosts, [web, idle.start(paused=True)]
    finally:
        idle.remove()
        on_each(hosts, CLEAN)


def test_survey_roll_out_repeat_stop_at_the_canary_and_remove(cloud, debs, tmp_path):  # noqa: F811
    hosts, guests = cloud
    canary, other = hosts
    controller = Controller(
        tmp_path,
        {host.name: {"ansible_ssh_args": f"-F {host.ssh_config}"} for host in hosts},
        ansible_user="root",
        ansible_python_interpreter="/usr/bin/python3",
        vnuioa_hypervisor_package=str(debs.host),
        vnuioa_hypervisor_settings={"io_threshold": 5, "interval_s": 3},
        vnuioa_hypervisor_soak_s=1,
        vnuioa_hypervisor_health_timeout_s=240,
    )

    def bystanders():
        libvirt = on_each(hosts, "systemctl show --value --property=MainPID libvirtd")
        return libvirt, [(guest.pid, guest.state(), guest.masks()) for guest in guests]

    before, leftovers = bystanders(), traces(hosts)

    with phase("survey"), guests[0].pings():
        assert controller.play("survey").status == 0
    survey = json.loads(controller.survey_file("survey.json"))
    assert ([host["host"] for host in survey["hosts"]], survey["left_out"]) == (["lab0", "lab1"], [])
    assert survey["guests"][0]["name"] == "web"
    assert survey["guests"][0]["remote_events_per_s"] > 0
    assert ("lab1", HOSTILE) in [(guest["host"], guest["name"]) for guest in survey["guests"]]
    assert "\n| web | lab0 |" in controller.survey_file("survey.md")
    assert traces(hosts) - leftovers == set()

    with phase("rollout"):
        assert controller.play("rollout", vnuioa_batches=TOGETHER).status == 0
    on_each(hosts, f"test -x {HOOK}; systemctl is-enabled vnuioa")
    assert [mode_of(host) for host in hosts] == ["observe", "observe"]
    daemons, configs = [daemon_pid(host) for host in hosts], on_each(hosts, f"cat {CONFIG}")

    with phase("second run"):
        again = controller.play("rollout", vnuioa_batches=TOGETHER)
    assert (again.status, again.count("changed")) == (0, {"lab0": 0, "lab1": 0})
    assert [daemon_pid(host) for host in hosts] == daemons

    # A valid configuration that cuts the daemon off from libvirt, which only the health check can see.
    written = other.out(f"stat -c %z {CONFIG}")
    with phase("failing canary"):
        cut_off = {"libvirt_uri": "qemu:///system?socket=/run/libvirt/absent"}
        stopped = controller.play("rollout", vnuioa_hypervisor_settings=cut_off)
    assert (stopped.status, stopped.count("failed")) == (2, {"lab0": 1, "lab1": 0})
    assert "Stopped, and rolled lab0 back" in stopped.out
    assert "libvirt-unreachable" in stopped.out
    assert on_each(hosts, f"cat {CONFIG}") == configs
    assert daemon_pid(canary) not in ("0", daemons[0])
    assert (daemon_pid(other), other.out(f"stat -c %z {CONFIG}")) == (daemons[1], written)
    assert stopped.count("changed")["lab1"] == 0

    with phase("remove"):
        assert controller.play("remove").status == 0
    assert traces(hosts) - leftovers == set()
    assert bystanders() == before
