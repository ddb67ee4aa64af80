"""A sharded GlusterFS volume of four bricks on the rig's server, and fio on its client."""

import json
import shutil
import subprocess
from typing import NamedTuple

from tests.sais.rig import SERVER, RigUnavailable

BRICKS = 4
FILE_MIB = 192
# These mounts exist only in the mount namespace that `ip netns exec` makes.
START = f"""
mkdir lib log run
mount --bind lib /var/lib/glusterd; mount --bind log /var/log; mount --bind run /run
mkdir /var/log/glusterfs
glusterd
gluster="gluster --mode=script"
$gluster volume create sais $(seq -f "{SERVER}:$PWD/brick%g" {BRICKS}) force
$gluster volume set sais features.shard on features.shard-block-size 4MB
$gluster volume start sais
"""


class Reading(NamedTuple):
    share: float
    mib_per_s: float
    cpu_s_per_gib: float


def busy_seconds():
    with open("/proc/stat") as file:
        user, nice, system, _idle, _iowait, irq, softirq = map(int, file.readline().split()[1:8])
    return (user + nice + system + irq + softirq) / 100


class Volume:
    def __init__(self, rig):
        self.rig = rig

    def fio(self, cpu, *options):
        """Every block carries its checksum, and a read fails if that does not match."""
        job = ["--name=sais", "--ioengine=gfapi", "--volume=sais", f"--brick={SERVER}", "--filename=data", "--bs=1M"]
        job += [f"--size={FILE_MIB}M", "--verify=crc32c", "--verify_state_save=0", "--thread", "--output-format=json"]
        # The engine insists on a log in /tmp.
        private = ("sh", "-ec", 'mount -t tmpfs none /tmp; cd /tmp; exec "$@"', "sh")
        command = self.rig.client.command(*private, "taskset", "-c", cpu, "fio", *job, *options)
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout[done.stdout.index("{") :])["jobs"][0]

    def write(self):
        self.fio(self.rig.other_cpu, "--rw=write", "--do_verify=0", "--end_fsync=1")

    def read(self, loops=1):
        """From the NIC's CPU, and then from another."""
        jobs, started = [], busy_seconds()
        counts = [
            self.rig.witnessed(cpu, lambda cpu=cpu: jobs.append(self.fio(cpu, "--rw=read", f"--loops={loops}")["read"]))
            for cpu in (self.rig.nic_cpu, self.rig.other_cpu)
        ]
        mib = sum(job["io_bytes"] for job in jobs) / 2**20
        assert mib == 2 * loops * FILE_MIB
        there, total = map(sum, zip(*counts, strict=True))
        seconds = sum(job["runtime"] for job in jobs) / 1000
        return Reading(there / total, mib / seconds, (busy_seconds() - started) / mib * 1024)

    def shards(self):
        return [sorted((self.rig.work / f"brick{brick + 1}/.shard").glob("*.*[0-9]")) for brick in range(BRICKS)]


def start_volume(rig):
    """Its daemons end with the rig's cgroups."""
    if not (shutil.which("glusterd") and shutil.which("fio")):
        raise RigUnavailable("glusterfs-server and fio are not installed (make pfs-packages)")
    rig.server.sh(f"cd {rig.work}; exec >start.log\n{START}")
    return Volume(rig)
