"""Lab guests, and what /proc says about them. Nothing here asks vNUIOA."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from shlex import quote
from xml.sax.saxutils import escape

from testbed.lab.machine import LabHost, pf_bus
from testbed.waiting import wait_for

GUEST_KERNEL = "quiet console=ttyS0 mitigations=off init_on_alloc=0 nokaslr cryptomgr.notests nowatchdog audit=0 lsm="


def parse_cpus(text):
    ranges = (part.split("-") for part in text.strip().split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


@dataclass
class Guest:
    host: LabHost
    name: str
    nic: str = "virtio"  # or macvtap, vf, pci, pool, failover or none
    node: int = 1  # whose PF the NIC is on
    slot: int = 0  # picks the VF and the addresses
    mib: int = 256
    vcpu: str = "<vcpu>1</vcpu>"
    extra: str = ""
    cpu: str = ""
    devices: str = ""
    queues: int = 1
    initrd: str = "/srv/initramfs"
    script: str = ""  # run by its shell once it is up; no double quotes

    def __post_init__(self):
        self.mac = f"52:54:00:aa:0{self.node}:0{self.slot}"
        self.address = f"192.0.2.1{self.node}{self.slot}"
        self.console = f"/var/log/libvirt/qemu/console-{self.node}-{self.slot}.log"
        self.file = f"/root/guest-{self.node}-{self.slot}.xml"

    def vf_xml(self):
        function = f"bus='{pf_bus(self.node)}' slot='{0x10 + self.slot // 4}' function='{self.slot % 4 * 2}'"
        if self.nic == "pci":
            source = f"<source><address {function}/></source>"
            return f"<hostdev mode='subsystem' type='pci' managed='yes'>{source}</hostdev>"
        source = f"<source><address type='pci' {function}/></source>"
        teaming = "<teaming type='transient' persistent='ua-standby'/>" if self.nic == "failover" else ""
        return f"<interface type='hostdev' managed='yes'><mac address='{self.mac}'/>{source}{teaming}</interface>"

    def _software_nic(self):
        kind, source = {
            "virtio": ("bridge", f"<source bridge='br{self.node}'/>"),
            "failover": (
                "bridge",
                f"<source bridge='br{self.node}'/><alias name='ua-standby'/><teaming type='persistent'/>",
            ),
            "macvtap": ("direct", f"<source dev='br{self.node}' mode='bridge'/>"),
            "pool": ("network", f"<source network='pool{self.node}'/>"),
        }.get(self.nic, (None, None))
        model = "" if self.nic == "pool" else f"<model type='virtio'/><driver queues='{self.queues}'/>"
        return f"<interface type='{kind}'><mac address='{self.mac}'/>{source}{model}</interface>" if kind else ""

    def xml(self, *, with_vf=True):
        vf = self.vf_xml() if with_vf and self.nic in ("vf", "pci", "failover") else ""
        return f"""<domain type='kvm'>
          <name>{escape(self.name)}</name><memory unit='MiB'>{self.mib}</memory>{self.vcpu}{self.extra}
          <os><type arch='x86_64' machine='q35'>hvm</type><kernel>/srv/kernel</kernel><initrd>{self.initrd}</initrd>
            <cmdline>{GUEST_KERNEL} address={self.address} script="{escape(self.script)}"</cmdline></os>
          <features><acpi/></features><cpu mode='host-passthrough'>{self.cpu}</cpu>
          <devices>
            <controller type='usb' model='none'/><memballoon model='none'/>
            <controller type='pci' model='pcie-root'/>{"<controller type='pci' model='pcie-root-port'/>" * 3}
            <serial type='file'><source path='{self.console}'/></serial>{self._software_nic()}{vf}{self.devices}
          </devices>
        </domain>"""

    def virsh(self, verb, arguments="", **options):
        return self.host.run(f"virsh -q {verb} --domain {quote(self.name)} {arguments}", **options)

    def write(self, **options):
        self.host.put(self.file, self.xml(**options))
        self.host.run(f"rm -f {self.console}")
        if self.nic in ("virtio", "macvtap"):
            # A PF that has VFs drops unicast frames for addresses that it was not told about.
            self.host.run(f"bridge fdb replace {self.mac} dev pf{self.node} self")

    def start(self, *, paused=False, persistent=False):
        self.write()
        flag = "--paused" if paused else ""
        if persistent:
            self.host.run(f"virsh -q define {self.file}")
            self.virsh("start", flag)
        else:
            self.host.run(f"virsh -q create {self.file} {flag}")
        return self

    def hold_bridge_port(self):
        """A PF with VFs can echo the guest's broadcasts, from which the bridge would learn that it lies outside."""
        tap = re.search(r"<target dev='(vnet\d+)'", self.live_xml())[1]
        self.host.run(f"bridge fdb replace {self.mac} dev {tap} master static sticky")
        return self

    def start_with_ram_on(self, node, *, boots=True):
        """Plugs the VF in while the threads are held on a node, so that it pins the RAM there.

        They are held through the boot, in whose first second the kernel's balancer can still take the RAM elsewhere.
        """
        free_kib = int(self.host.out(f"grep MemFree /sys/devices/system/node/node{node}/meminfo").split()[3])
        if free_kib >> 10 < self.mib + 300:  # first touch would spill rather than evict page cache
            self.host.run("sync; echo 1 >/proc/sys/vm/drop_caches")
        self.write(with_vf=False)
        self.host.run(f"virsh -q create {self.file} --paused")
        self.drag_to(node, then_float=False)
        self.virsh("attach-device", "/dev/stdin --live", stdin=self.vf_xml())
        self.virsh("resume")
        if boots:
            self.wait_until_booted()
        self.let_float()
        return self

    def pin_ram_on(self, node):
        """Takes a running guest's VF out, drags its RAM to a node and plugs the VF back."""
        alias = re.search(r"<alias name='(hostdev\d+)'", self.live_xml())[1]
        self.virsh("detach-device-alias", f"{alias} --live")
        wait_for(lambda: not self.has_vf(), "the VF to leave")
        self.drag_to(node, then_float=False)
        self.virsh("attach-device", "/dev/stdin --live", stdin=self.vf_xml())
        self.let_float()

    def has_vf(self):
        """Whether a VF is in the guest and has pinned its RAM."""
        locked_kib = int(self.host.out(f"grep VmLck /proc/{self.pid}/status").split()[1])
        return locked_kib >= self.mib * 1000 and "name='hostdev" in self.live_xml()

    def wait_until_booted(self):
        wait_for(lambda: self.host.succeeds(f"grep -q 'lab guest is up' {self.console}"), f"{self.name}", 240, 1)
        return self

    def wait_until_up(self):
        self.wait_until_booted()
        wait_for(self.answers, f"{self.name} to answer a ping", 60)
        return self

    def answers(self):
        return self.host.succeeds(f"ip netns exec peer ping -c 1 -W 2 {self.address}")

    def remove(self):
        self.virsh("destroy", check=False)
        self.virsh("undefine", f"--managed-save || true; bridge fdb del {self.mac} dev pf{self.node} self", check=False)

    @property
    def pid(self):
        name = escape(self.name, {"'": "&apos;", '"': "&quot;"})
        return int(self.host.out(f"cat /run/libvirt/qemu/{quote(name)}.pid"))

    def state(self):
        return self.virsh("domstate").stdout.strip()

    def live_xml(self):
        return self.virsh("dumpxml").stdout

    def threads(self):
        """{tid: (name, allowed CPUs)}, with the vhost workers that older kernels keep outside the process."""
        pid = self.pid
        files = f"/proc/{pid}/task/*/status $(pgrep -P 2 -x vhost-{pid} | sed 's|.*|/proc/&/status|')"
        text = self.host.out(f"grep -shE '^(Name|Pid|Cpus_allowed_list):' {files} || true")
        found = re.findall(r"Name:\t(.*)\nPid:\t(\d+)\nCpus_allowed_list:\t(.*)", text)
        assert found
        return {int(tid): (name, parse_cpus(cpus)) for name, tid, cpus in found}

    def masks(self):
        return {frozenset(cpus) for _, cpus in self.threads().values()}

    def runs_on(self, cpus):
        return self.masks() == {frozenset(cpus)}

    def mappings(self):
        """(size in bytes, start address, {node: resident bytes}) of each mapping."""
        pid = self.pid
        maps, numa_maps = self.host.out(f"cat /proc/{pid}/maps; echo ==; cat /proc/{pid}/numa_maps").split("\n==\n")
        ends = dict(line.split()[0].split("-") for line in maps.splitlines())
        for line in numa_maps.splitlines():
            start, page = line.split()[0], re.search(r"kernelpagesize_kB=(\d+)", line)
            if page and start in ends:
                pages = {int(node): int(n) * int(page[1]) * 1024 for node, n in re.findall(r" N(\d+)=(\d+)", line)}
                yield int(ends[start], 16) - int(start, 16), int(start, 16), pages

    def ram(self):
        """Resident bytes of guest RAM per node, from the one mapping that has the guest's size."""
        found = [pages for size, _, pages in self.mappings() if size == self.mib << 20]
        assert len(found) <= 1
        return Counter(*found)

    def share_on(self, node):
        ram = self.ram()
        return ram[node] / sum(ram.values())

    def is_on(self, node):
        return self.runs_on(self.host.cpus(node)) and self.share_on(node) >= 0.95

    def drag_to(self, node, *, then_float=True):
        """Puts threads and memory on a node by hand."""
        self.set_cpus(self.host.cpus(node))
        self.host.run(f"migratepages {self.pid} {1 - node} {node}")
        if then_float:
            self.let_float()

    def let_float(self):
        self.set_cpus(self.host.cpus(0) | self.host.cpus(1))

    def set_cpus(self, cpus):
        pid, listing = self.pid, ",".join(map(str, cpus))
        self.host.run(f"(echo {pid}; pgrep -P 2 -x vhost-{pid} || true) | xargs -n 1 taskset -apc {listing}")

    @contextmanager
    def pings(self, interval=0.1):
        """Light traffic. Yields a function that gives the numbers of the pings answered so far."""
        log = f"/tmp/ping-{self.address}"
        pid = self.host.spawn(f"ip netns exec peer ping -i {interval} {self.address}", log)
        try:
            yield lambda: {int(number) for number in re.findall(r"icmp_seq=(\d+) ttl", self.host.out(f"cat {log}"))}
        finally:
            self.host.run(f"kill {pid}", check=False)

    def pings_lost(self, action):
        """Pings ten times a second from before the action until three seconds after it."""
        with self.pings() as answered:
            first = max(wait_for(answered, "the first ping"))
            action()
            last = max(answered()) + 30
            wait_for(lambda: max(answered()) > last, "more pings")
            return len(set(range(first, last)) - answered())

    @contextmanager
    def traffic(self):
        """One netperf connection for the length of the block. It must still be there at the end."""
        log = f"/tmp/netperf-{self.address}"
        # The peer stands for another machine, so the guest must not have to wait for it.
        pid = self.host.spawn(f"chrt --idle 0 ip netns exec peer netperf -H {self.address} -t TCP_RR -l 900", log)
        try:
            wait_for(self._connections, "netperf to connect")
            yield
            before = self._connections()
            wait_for(lambda: self._connections() > before, "netperf's connection to carry more data", 30)
            assert self.host.alive(pid), self.host.out(f"cat {log}")
        finally:
            self.host.run(f"kill {pid}", check=False)

    def _connections(self):
        """Bytes received so far on the peer's open connections to this guest."""
        sockets = self.host.out(f"ip netns exec peer ss -Hti state established dst {self.address}")
        return sum(map(int, re.findall(r"bytes_received:(\d+)", sockets)))


def start_together(starting, **options):
    """Paused. The emulator has more than one core, so this also saves time."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda guest: guest.start(paused=True, **options), starting))
