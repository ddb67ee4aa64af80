"""One emulated hypervisor: two sockets, nested KVM, an IOMMU and an SR-IOV NIC on each node.

Node n has the NIC pf<n> and the bridge br<n>. All NICs share a hub with the traffic peer, 192.0.2.1 in the network
namespace `peer`. lan<n>a and lan<n>b are spare NICs, which are down. Node 1 has two NVMe drives, `slow` and `fast`.
The only port outside the emulator is SSH on loopback.
"""

import os
import shlex
import signal
import socket
import subprocess
import time
import warnings
from contextlib import suppress
from pathlib import Path

from testbed.lab.image import LabUnavailable, image_directory
from testbed.waiting import wait_for

BOOTS, BOOT_SECONDS = 10, 240
NODE_MIB = 2048
UNAUDITED = "audit=0"
DRIVES = {"slow": 8 << 20, "fast": 0}  # bytes a second; 0 is no limit
DRIVE_GIB = 2
STEADY_KVM = Path(__file__).with_name("steady_kvm.py")
# libvirt probes QEMU once, slowly. With this capability it would then ask each starting guest for its CPU's 460
# properties one by one, which is four fifths of a start here.
PROBE_QEMU = """
virsh domcapabilities >/dev/null
cd /var/cache/libvirt/qemu/capabilities
if grep -q cpu-unavailable-features *.xml; then
    sed -i /cpu-unavailable-features/d *.xml
    systemctl restart libvirtd
fi
"""


class EmulatorDied(Exception):
    pass


def pf_bus(node):
    return 0x41 + 0x40 * node


def spare_nics(node):
    return f"lan{node}a", f"lan{node}b"


class LabHost:
    def __init__(self, image, work, index=0, cpus_per_node=2, kernel_options=UNAUDITED):
        self.image, self.work, self.index, self.cpus_per_node = image, Path(work), index, cpus_per_node
        self.kernel_options = kernel_options
        self.name = f"lab{index}"
        self.console = self.work / f"{self.name}.console"
        self.pidfile = self.work / f"{self.name}.pid"
        self.ssh_config = self.work / f"{self.name}.ssh"
        self.wheel = None
        self._made = {}

    def cpus(self, node):
        return set(range(node * self.cpus_per_node, (node + 1) * self.cpus_per_node))

    def drive(self, name):
        """The kernel's name for an NVMe drive, which depends on the order of probing."""
        return os.path.basename(self.out(f"readlink -e /dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_{name}"))

    def run(self, script, *, stdin=b"", check=True, timeout=240):
        """Runs a shell script as root in the lab host."""
        done = subprocess.run(
            ["ssh", "-F", self.ssh_config, self.name, f"export LC_ALL=C.UTF-8; set -e; {script}"],
            input=stdin.encode() if isinstance(stdin, str) else stdin,
            capture_output=True,
            timeout=timeout,
            check=False,
        )
        if done.returncode == 255 and self._has_died():
            raise EmulatorDied(f"{self.name}: {self.console.read_text(errors='replace')[-3000:]}")
        done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
        assert not (check and done.returncode), f"{script}\nexit {done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def out(self, script, **options):
        return self.run(script, **options).stdout.strip()

    def succeeds(self, script):
        return self.run(script, check=False).returncode == 0

    def put(self, path, content):
        self.run(f"mkdir -p {shlex.quote(os.path.dirname(path))}; cat > {shlex.quote(path)}", stdin=content)

    def spawn(self, command, log):
        """Starts a command that outlives the SSH session, and returns its pid."""
        return int(self.out(f"setsid {command} >{log} 2>&1 </dev/null & echo $!"))

    def alive(self, pid):
        return self.succeeds(f"grep -q '^State:.[^Z]' /proc/{pid}/status")

    def out_of_memory_kills(self):
        """Counts them since the boot. Some tests cause one on purpose."""
        return int(self.out("grep oom_kill /proc/vmstat").split()[1])

    def once(self, make):
        """What `make` gave for this host since it last booted."""
        if make not in self._made:
            self._made[make] = make(self)
        return self._made[make]

    def is_running(self):
        return self._pid() is not None

    def revive(self):
        if not self.is_running():
            self.start()
            self.install(self.wheel)

    def install(self, wheel):
        self.wheel = wheel
        self.put(f"/root/{wheel.name}", wheel.read_bytes())
        self.run(
            f"({PROBE_QEMU}) & "
            f"/opt/vnuioa/bin/pip install --quiet --no-index --no-deps --force-reinstall /root/{wheel.name}; wait"
        )

    def start(self):
        # Now and then the emulated kernel loses a timer interrupt while booting. Only the boot is retried.
        for _ in range(BOOTS):
            self.stop()
            self._launch()
            self._made.clear()
            with suppress(EmulatorDied):
                if self._reach():
                    self.run("python3 -I -S -", stdin=STEADY_KVM.read_text())
                    self._wire()
                    return
            warnings.warn(f"{self.name} stalled while booting: {self.console.read_bytes()[-2000:]}", stacklevel=1)
        self.stop()
        raise LabUnavailable(f"{self.name} did not boot: {self.console.read_text(errors='replace')[-1000:]}")

    def stop(self):
        if pid := self._pid():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            wait_for(lambda: not self._pid(), "the emulator to exit")

    def _has_died(self):
        """It drops the connection a moment before its process ends."""
        with suppress(AssertionError):
            return wait_for(lambda: not self._pid(), "the emulator to exit", 1)
        return False

    def _pid(self):
        with suppress(FileNotFoundError, ProcessLookupError):
            pid = int(self.pidfile.read_text())
            return pid if str(self.pidfile).encode() in Path(f"/proc/{pid}/cmdline").read_bytes() else None
        return None

    def _reach(self):
        deadline = time.monotonic() + BOOT_SECONDS
        while time.monotonic() < deadline and b"detected stalls" not in self.console.read_bytes():
            if self.succeeds("true"):
                return True
            time.sleep(1)
        return False

    def _mac(self, port):
        return f"52:54:00:fe:{self.index:02x}:{port:02x}"

    def _launch(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.ssh_config.write_text(
            f'HostName 127.0.0.1\nPort {port}\nUser root\nIdentityFile "{self.image}/key"\nBatchMode yes\n'
            "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\nConnectTimeout 15\n"
            f'ControlMaster auto\nControlPersist 600\nControlPath "{self.work}/{port}"\n'
        )
        root = image_directory() / "rootfs"
        libraries = root / "usr/lib/x86_64-linux-gnu"
        # The current image's own QEMU is the emulator, since igb VFs pass no traffic in older ones.
        emulator = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
        emulator += [root.parent / "emulator", "-nodefaults", "-no-reboot", "-daemonize"]
        options = [word for name, value in self._options(root, port) for word in (f"-{name}", value)]
        environment = os.environ | {"QEMU_MODULE_DIR": str(libraries / "qemu")}
        with open(self.work / f"{self.name}.log", "w+") as log:
            if subprocess.run(emulator + options, env=environment, stdout=log, stderr=log, check=False).returncode:
                log.seek(0)
                raise LabUnavailable(f"the emulator did not start: {log.read()}")

    def _options(self, root, ssh_port):
        yield from (("L", root / "usr/share" / name) for name in ("qemu", "seabios"))
        yield from {
            "machine": "q35,kernel-irqchip=split",
            "accel": "tcg,thread=multi",
            # Five-level paging, protection keys, byte-wise string copies and AVX are all slow to emulate.
            "cpu": "max,la57=off,pku=off,pks=off,smap=off,erms=off,fsrm=off,fsrs=off,fzrm=off,avx=off,avx2=off",
            "smp": f"sockets=2,cores={self.cpus_per_node}",
            "m": f"{2 * NODE_MIB}M",
            "uuid": f"1ab00000-0000-4000-8000-00000000ab0{self.index}",
            "device": "intel-iommu,intremap=on,caching-mode=on",
            "kernel": self.image / "kernel",
            "initrd": self.image / "initrd",
            "append": "root=/dev/vda rw quiet console=ttyS0 net.ifnames=0 mitigations=off intel_iommu=on iommu=pt "
            # Without tsc=reliable, each look at the clock is an emulated device access.
            "tsc=reliable init_on_alloc=0 norandmaps nowatchdog cryptomgr.notests kvm.halt_poll_ns=0 "
            # udev may load it after libvirtd has probed QEMU, and then no KVM guest starts.
            "modules_load=kvm_amd "
            f"systemd.hostname={self.name} systemd.firstboot=off {self.kernel_options}",
            "drive": f"if=none,id=root,format=raw,snapshot=on,file={self.image}/disk.img",
            "display": "none",
            "serial": f"file:{self.console}",
            "pidfile": self.pidfile,
        }.items()
        yield "device", "virtio-blk-pci,bus=pcie.0,drive=root"
        for node in (0, 1):
            cpus = self.cpus(node)
            yield "object", f"memory-backend-ram,id=ram{node},size={NODE_MIB}M"
            yield "numa", f"node,nodeid={node},memdev=ram{node},cpus={min(cpus)}-{max(cpus)}"
            yield "device", f"pxb-pcie,id=socket{node},bus=pcie.0,numa_node={node},bus_nr={pf_bus(node) - 1}"
            yield "device", f"pcie-root-port,id=slot{node},bus=socket{node},chassis={node + 1}"
            yield "netdev", f"hubport,id=pf{node},hubid=0"
            yield "device", f"igb,bus=slot{node},netdev=pf{node},mac={self._mac(node)}"
            yield "device", f"pcie-root-port,id=spares{node},bus=socket{node},chassis={node + 3}"
            for function, name in enumerate(spare_nics(node)):
                yield "netdev", f"hubport,id={name},hubid=0"
                place = f"bus=spares{node},addr=0.{function},multifunction=on"
                yield (
                    "device",
                    f"virtio-net-pci,{place},romfile=,netdev={name},mac={self._mac(16 + 2 * node + function)}",
                )
        for index, (name, limit) in enumerate(DRIVES.items()):
            with open(file := self.work / f"{self.name}.{name}", "wb") as empty:
                empty.truncate(DRIVE_GIB << 30)
            yield "drive", f"if=none,id={name},format=raw,cache=unsafe,throttling.bps-total={limit},file={file}"
            # A port each, or they would share an IOMMU group.
            yield "device", f"pcie-root-port,id={name}-port,bus=socket1,chassis={5 + index}"
            yield "device", f"nvme,bus={name}-port,serial={name},drive={name}"
        yield "numa", "dist,src=0,dst=1,val=21"
        role = "server=on" if self.index == 0 else "server=off,reconnect-ms=1000"
        for name, mac, backend in (
            ("peer", self._mac(2), "hubport,hubid=0"),
            ("link", self._mac(3), f"stream,{role},addr.type=unix,addr.path={self.work}/link"),
            ("control", "52:54:00:ff:00:01", f"user,restrict=on,hostfwd=tcp:127.0.0.1:{ssh_port}-:22"),
        ):
            yield "netdev", f"{backend},id={name}"
            yield "device", f"virtio-net-pci,bus=pcie.0,romfile=,netdev={name},mac={mac}"

    def _wire(self):
        addresses = self.out("cd /sys/class/net; grep . */address").splitlines()
        names = {mac: name for name, mac in (line.split("/address:") for line in addresses)}
        script = []
        for node in (0, 1):
            device = f"/sys/class/net/pf{node}/device"
            script += [
                f"ip link add br{node} up type bridge",
                f"ip link set {names[self._mac(node)]} name pf{node} master br{node} up",
                # The host's driver stays off the VFs, but vfio-pci must be able to probe them later.
                f"echo 0 >{device}/sriov_drivers_autoprobe; echo 6 >{device}/sriov_numvfs",
                f"echo 1 >{device}/sriov_drivers_autoprobe",
            ]
            for function, name in enumerate(spare_nics(node)):
                script.append(f"ip link set {names[self._mac(16 + 2 * node + function)]} name {name}")
        script += [
            f"ip netns add peer; ip link set {names[self._mac(2)]} netns peer name peer0",
            "ip -n peer address add 192.0.2.1/24 dev peer0; ip -n peer link set peer0 up",
            f"ip link set {names[self._mac(3)]} name link0 up; ip address add 198.51.100.1{self.index}/24 dev link0",
        ]
        self.run("\n".join(script))
