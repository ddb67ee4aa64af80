"""An imitated Proxmox guest's disks, which no cgroup counts, and its first start with a VF."""

import json

import pytest

from testbed.lab.contention import SHELL
from testbed.lab.other_guests import ProxmoxGuest
from testbed.waiting import wait_for

VOLUME = "/dev/mapper/pve-vm--106--disk--0"
IMAGE = "/srv/images/vm-106-disk-1.raw"
# The lab has no Ceph. NBD on an OSD's port stands in for it: QEMU's own connection to a server beyond a NIC.
# Its disk must not read as zeroes, which NBD would send as holes of a few bytes.
SERVER = "nbd://203.0.113.1:6800/disk"
MAKE_STORAGE = """
dmsetup create pve-vm--106--disk--0 --table '0 524288 linear /dev/{slow} 0'; udevadm settle
busybox mke2fs /dev/{fast} 65536 >/dev/null; mkdir -p /srv/images; mount /dev/{fast} /srv/images
dd if=/dev/zero of=/srv/images/vm-106-disk-1.raw bs=1M count=8 oflag=direct status=none
ip address add 203.0.113.2/25 dev lan0b; ip link set lan0b up; ip -n peer address add 203.0.113.1/25 dev peer0
cp /usr/bin/qemu-system-x86_64 /tmp/osd; ip netns exec peer /tmp/osd -M none -nodefaults -display none -daemonize \
    -pidfile /tmp/osd.pid -drive if=none,id=disk,driver=null-co -monitor unix:/tmp/osd.sock,server,nowait
printf 'nbd_server_start 203.0.113.1:6800\\nnbd_server_add -w disk\\n' | nc -U -q 2 /tmp/osd.sock
"""
REMOVE_STORAGE = """set +e
kill $(cat /tmp/osd.pid); rm -f /tmp/osd /tmp/osd.pid /tmp/osd.sock
ip -n peer address del 203.0.113.1/25 dev peer0; ip link set lan0b down; ip address flush dev lan0b
umount /srv/images; rmdir /srv/images; wipefs -qa /dev/{fast}; dmsetup remove --retry pve-vm--106--disk--0
"""


@pytest.fixture
def drives(lab):
    """Makes a volume on the slow drive, an image on the fast one, and a server beyond lan0b."""
    names = {name: lab.drive(name) for name in ("slow", "fast")}
    try:
        lab.run(MAKE_STORAGE.format(**names))
        yield names
    finally:
        lab.run(REMOVE_STORAGE.format(**names), check=False)


def test_disk_traffic_is_seen_with_nothing_changed_and_a_throttle_leaves_nothing(lab, vnuioa, drives, make):
    guest = make(ProxmoxGuest, "db", slot=4, vmid=106, disks=(VOLUME, IMAGE, SERVER), script=SHELL).write().start()
    guest.wait_until_up()
    wait_for(lambda: lab.succeeds(f"ip netns exec peer nc -z {guest.address} 23"), "its shell")

    def read_from(*disks):
        readers = (f"ioping -q -D -s 16k -S 4m -i 0 /dev/{disk} </dev/null >/dev/null 2>&1 &" for disk in disks)
        lab.run(f"ip netns exec peer nc -w 60 {guest.address} 23", stdin=f"killall ioping; {' '.join(readers)}\nexit\n")

    def seen():
        guests = json.loads(lab.out("cat /run/vnuioa/state.json"))["snapshot"]["guests"]
        return next(each for each in guests if each["definition"]["name"] == guest.name)

    def busy_links():
        links = [link for link in seen()["links"] if link["storage"] and (link["events_per_s"] or 0) > 5]
        print([(link["device"], link["source"], link["events_per_s"], link["bytes_per_s"]) for link in links])
        return {link["device"]: link for link in links}

    read_from("vda", "vdb", "vdc")
    vnuioa.configure(mode="observe", io_threshold=5)
    vnuioa.start()
    vnuioa.wait_ticks(3)
    expected = {drives["slow"], drives["fast"], "lan0b"}
    vnuioa.wait_for(lambda: busy_links().keys() == expected, "traffic to all three disks")
    vnuioa.wait_ticks(6)
    request_kib = {use["drive"]: use["read_bytes_per_s"] / use["requests_per_s"] / 1024 for use in seen()["disks"]}
    assert request_kib == pytest.approx(dict.fromkeys(drives.values(), 16), rel=0.3)
    assert busy_links()["lan0b"]["bytes_per_s"] > 5 * (16 << 10)
    assert not guest.has_io_controller()
    assert "disk-requests-estimated" in vnuioa("doctor --json", check=False).stdout

    def limit():
        return lab.out(f"cat {guest.cgroup}/io.max 2>/dev/null || true")

    # Regulation holds nobody back on a drive with one user, so a second guest reads from the drive itself.
    read_from("vda")
    other = make(ProxmoxGuest, "other", slot=3, vmid=107, disks=(f"/dev/{drives['slow']},file.locking=off",))
    other.script = "ioping -q -D -S 4m -i 50ms /dev/vda"
    other.write().start().wait_until_up()

    regulating = {"regulate_disks": "throttle", "batch": ["106"], "disk_bounds": {drives["slow"]: 0.2}}
    vnuioa.configure(manage_platforms=["proxmox"], io_threshold=1e9, hold_floor_mib_per_s=0.05, **regulating)
    lab.run(f"systemctl reload {vnuioa.service}")
    vnuioa.wait_for(lambda: "rbps=" in limit(), "a throttle")
    print(limit())
    vnuioa.kill()
    vnuioa("release-holds")
    wait_for(lambda: not guest.has_io_controller(), "the io controller to go", 20)
    assert lab.out("systemctl show -P IOAccounting 106.scope") == "no"


def test_a_first_start_with_a_vf_is_steered_when_it_is_pending_recovered_or_new(lab, vnuioa, make):
    """No daemon runs, so nothing can notice the guests between `setup` and their starts."""
    pending = make(ProxmoxGuest, "pending", "vf", node=1, slot=2, vmid=305).write(pending=True)
    recovered = make(ProxmoxGuest, "recovered", "vf", node=0, slot=2, vmid=306).write(on="there")
    plain = make(ProxmoxGuest, "plain", slot=4, vmid=307).write()
    vnuioa.configure(manage_platforms=["proxmox"])
    assert "saw it limit a scope" in vnuioa("setup").stdout

    # The clone's mapping has a VF on each node. Proxmox has reserved the second.
    clone = make(ProxmoxGuest, "clone", "vf", node=1, slot=3, vmid=100).write(mapping="either")
    host = lab.out("hostname -s")
    maps = "".join(f"\tmap node={host},path={guest.function}\n" for guest in (recovered, clone))
    lab.run("mkdir -p /etc/pve/mapping; cat >/etc/pve/mapping/pci.cfg", stdin=f"either\n{maps}")

    for guest in (pending, recovered, clone):
        guest.start(paused=True)
        wait_for(lambda: not lab.out("systemctl list-units --no-legend 'vnuioa-start@*'"), "the unit to end")
        print(guest.name, guest.ram(), guest.masks(), lab.out("journalctl -t vnuioa-hook -n 1 -o cat"))
        assert guest.share_on(guest.node) >= 0.99
        assert guest.runs_on(lab.cpus(guest.node))
        guest.stop()

    assert plain.start(paused=True).runs_on(lab.cpus(0) | lab.cpus(1))
    assert "Skipped due to 'exec-condition'" in lab.out("journalctl -u vnuioa-start@307 -o cat")
    assert "vnuioa-start@" not in lab.out("systemctl list-units --failed")
