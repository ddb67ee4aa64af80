"""vNUIOA as installed in a lab host, driven through its commands."""

import json
import uuid
from contextlib import contextmanager
from pathlib import Path

from testbed.waiting import wait_for
from vnuioa.host.memory.damon import MONITORS

CONFIG = "/etc/vnuioa/config.toml"
LOG = "/tmp/vnuioa.log"
UNITS = "/run/systemd/system"
UNIT = f"{UNITS}/vnuioa.service"
LESSONS = "/run/vnuioa/lessons.json"
TEMPLATE = Path(__file__).parents[2] / "systemd/vnuioa.service"
# Tests that kill the daemon look at what it left, so nothing may tidy up or start another.
FOR_TESTS = """
[Unit]
CollectMode=inactive-or-failed
[Service]
ExecStart=
ExecStart=@VNUIOA@ run {arguments}
ExecStopPost=
Restart=no
StandardOutput=append:{log}
"""
# What `top` tells the daemon, without all that it would cost here.
VIEWER = """import socket, time
while True:
    with socket.socket(socket.AF_UNIX) as daemon:
        if daemon.connect_ex("/run/vnuioa/engine.sock") == 0:
            daemon.sendall(b'{"type": "Watching"}\\n')
    time.sleep(2)
"""
# The threshold is low because netperf makes only a few hundred packets a second under emulation.
LAB_SETTINGS = {"mode": "active", "io_threshold": 50, "settle_s": 0}
# On a slow day a guest spills again and again and returns later each time, and a move's cooldown is two minutes.
PATIENCE_S = 300


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


class Vnuioa:
    def __init__(self, host):
        self.host = host
        self.pid = self.service = None

    def __call__(self, arguments, **options):
        return self.host.run(f"vnuioa {arguments}", **options)

    def json(self, arguments, **options):
        return json.loads(self(f"{arguments} --json", **options).stdout)

    def status_of(self, guest):
        return next(vm for vm in self.json("status")["vms"] if vm["name"] == guest.name)

    def configure(self, **settings):
        lines = (f"{key} = {toml(value)}\n" for key, value in (LAB_SETTINGS | settings).items())
        self.host.put(CONFIG, "".join(lines))

    def start(self, arguments="", *, afresh=True, overrides=""):
        """Under a copy of the real unit, so that every test tries its sandbox. A new name needs no daemon-reload."""
        self.service = f"vnuioa-lab-{uuid.uuid4().hex[:8]}.service"
        unit = TEMPLATE.read_text() + FOR_TESTS.format(arguments=arguments, log=LOG) + overrides
        script = f"""rm -f {LOG} {LESSONS * afresh}; cat >{UNITS}/{self.service}
            systemctl start {self.service} || {{ cat {LOG}; exit 1; }}; systemctl show -P MainPID {self.service}"""
        self.pid = int(self.host.out(script, stdin=unit.replace("@VNUIOA@", "/opt/vnuioa/bin/vnuioa")))
        assert self.pid, self.log()

    @contextmanager
    def unit(self):
        """The unit that `setup` installs, without the hook and the reloads, which are slow here."""
        script = "from vnuioa.install.installer import unit_file; print(unit_file(''))"
        self.host.run(f'/opt/vnuioa/bin/python -c "{script}" >{UNIT}')
        since = self.host.out("date +@%s")
        try:
            yield
        finally:
            self.host.run(f"systemctl stop vnuioa; rm {UNIT}; systemctl reset-failed")
            print(self.host.out(f"journalctl -u vnuioa --since {since} -o cat"))

    def log(self):
        return self.host.out(f"cat {LOG} 2>/dev/null || true")

    def lines_about_placing(self, guest):
        """Leaves out spills. The emulator is so slow that the daemon's own work, or a test's, can cause one."""
        return [line for line in self.log().splitlines() if f"{guest.name}:" in line and "spilled" not in line]

    def wait_for_log(self, text, seconds=PATIENCE_S):
        wait_for(lambda: text in self.log(), lambda: f"{text!r} in the log:\n{self.log()}", seconds, 0.5)

    def wait_for(self, condition, what, seconds=PATIENCE_S):
        return wait_for(condition, lambda: f"{what}\n{self.log()}\n{self('status', check=False).stdout}", seconds, 1)

    def wait_ticks(self, count):
        """Each tick replaces the state file. It is watched meanwhile, so that it does not rest."""
        seen = set()

        def ticked():
            seen.add(self.host.out("stat -c %y /run/vnuioa/state.json || true"))
            return len(seen - {""}) > count

        with self.viewer():
            wait_for(ticked, lambda: f"{count} ticks:\n{self.log()}", 60 + 3 * count, 0.5)

    @contextmanager
    def viewer(self):
        """Has someone watch the daemon, which then makes full ticks and samples with perf."""
        self.host.put("/tmp/viewer.py", VIEWER)
        pid = self.host.spawn("/opt/vnuioa/bin/python -I -S /tmp/viewer.py", "/dev/null")
        try:
            yield
        finally:
            self.host.run(f"kill {pid}", check=False)

    def is_moving_pages(self):
        return self.host.succeeds("pgrep -f '[p]age_mover'")

    def stop(self):
        if self.pid:
            self.host.run(f"kill {self.pid}", check=False)
            wait_for(lambda: not self.host.alive(self.pid), "the daemon to exit", 20)
            self.pid = None

    def kill(self):
        """Kills the daemon together with its guardians.

        A guardian sometimes outlasts the SIGTERM that systemd sends when only the daemon dies. It then tidies up what
        the test wanted to look at, or writes to the runtime directory while the next test runs.
        """

        def has_ended():
            return self.host.out(f"systemctl show -P ActiveState {self.service}") in ("inactive", "failed")

        if self.service:
            self.host.run(f"systemctl kill --signal KILL {self.service}", check=False)  # it may have ended already
            wait_for(has_ended, "the daemon and its guardians to exit", PATIENCE_S)
            self.pid = self.service = None

    def reset(self):
        self.kill()
        self.host.run(f"rm -rf /var/lib/vnuioa /run/vnuioa {LOG} {UNITS}/vnuioa-lab-*")
        # A daemon that was killed while it measured has left its monitor, and the record of that is now gone.
        self.host.run(f"echo off >{MONITORS}/0/state || true; echo 0 >{MONITORS}/nr_kdamonds", check=False)
        self.configure()
