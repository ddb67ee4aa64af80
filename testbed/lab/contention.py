"""Two batch guests and a protected one on the lab's slow drive, through a file, LVM and RAID."""

import math
import re
from contextlib import contextmanager
from typing import NamedTuple

from testbed.lab.guests import Guest
from testbed.waiting import wait_for

STACK = """
mdadm --quiet --create /dev/md7 --run --force --level=0 --raid-devices=1 /dev/{drive}
lvm <<END
vgcreate -qy lab /dev/md7
lvcreate -qy -Zn -L 256M -n one lab
lvcreate -qy -Zn -L 256M -n two lab
lvcreate -qy -Zn -L 32M -n files lab
lvcreate -qy -Zn -L 64M -n swap lab
END
mkswap -q /dev/lab/swap; mkdir -p /srv/files; busybox mke2fs /dev/lab/files; mount /dev/lab/files /srv/files
dd if=/dev/zero of=/srv/files/db bs=1M count=8 oflag=direct status=none
"""
UNSTACK = "swapoff -a; umount /srv/files; vgremove -qf lab; mdadm --stop /dev/md7; mdadm --zero-superblock /dev/{drive}"
DISK = "<disk type='{}'><driver name='qemu' type='raw' cache='none' io='native'/><source {}/><target dev='vda'/></disk>"
BATCH = "<metadata><v:guest xmlns:v='urn:vnuioa:guest:1' batch='yes'/></metadata>"
SHELL = "nc -ll -p 23 -e sh"
READER = "while :; do dd if=/dev/vda of=/dev/null bs=512k iflag=direct skip=$((n * 100)); done"
FLOOD = f"for n in 0 1 2 3; do ({READER}) </dev/null >/dev/null 2>&1 & done"
_MS = {"us": 1e-3, "ms": 1, "s": 1e3}


class Figures(NamedTuple):
    p99_ms: float
    median_ms: float
    reads: int
    mib_per_s: float


class Contention:
    def __init__(self, lab):
        self.lab, self.drive = lab, lab.drive("slow")
        self.protected = self._guest("db", 0, DISK.format("file", "file='/srv/files/db'"))
        self.batch = [
            self._guest("batch-one", 1, DISK.format("block", "dev='/dev/lab/one'")),
            self._guest("two", 2, DISK.format("block", "dev='/dev/lab/two'"), BATCH),
        ]

    def _guest(self, name, slot, disk, extra=""):
        return Guest(self.lab, name, "virtio", node=0, slot=slot, devices=disk, extra=extra, script=SHELL)

    def run_in(self, guest, command):
        return self.lab.out(f"ip netns exec peer nc -w 60 {guest.address} 23", stdin=f"{command}\nexit\n")

    def flood(self):
        for guest in self.batch:
            self.run_in(guest, FLOOD)

    def measure(self, seconds):
        """The protected guest reads 4 KiB at a time, 20 times a second if it can."""
        began, before = self._carried()
        output = self.run_in(self.protected, f"ioping -D -i 50ms -S 8m -w {seconds} /dev/vda")
        ended, after = self._carried()
        times = sorted(float(time) * _MS[unit] for time, unit in re.findall(r"request=\d+ time=([\d.]+) (\w+)", output))
        p99 = times[math.ceil(0.99 * len(times)) - 1]
        return Figures(p99, times[len(times) // 2], len(times), (after - before) / (ended - began) / (1 << 20))

    def _carried(self):
        uptime, stat = self.lab.out(f"cat /proc/uptime /sys/block/{self.drive}/stat").splitlines()
        return float(uptime.split()[0]), 512 * (int(stat.split()[2]) + int(stat.split()[6]))

    def cgroup(self, guest):
        path = self.lab.out(f"cut -d: -f3 /proc/{guest.pid}/cgroup").removesuffix("/libvirt/emulator")
        return f"'/sys/fs/cgroup{path}'"


@contextmanager
def contention(lab):
    rig = Contention(lab)
    try:
        lab.run(STACK.format(drive=rig.drive))
        for guest in rig.batch:
            guest.start().hold_bridge_port()
        rig.batch[0].wait_until_booted()
        rig.protected.start().hold_bridge_port()
        for guest in (*rig.batch, rig.protected):
            guest.wait_until_up()
            wait_for(lambda guest=guest: lab.succeeds(f"ip netns exec peer nc -z {guest.address} 23"), "its shell")
        yield rig
    finally:
        for guest in (*rig.batch, rig.protected):
            guest.remove()
        lab.run(f"set +e; {UNSTACK.format(drive=rig.drive)}", check=False)
