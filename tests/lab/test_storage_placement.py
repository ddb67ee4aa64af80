"""Drives and network storage draw guests as NICs do."""

import pytest

from tests.waiting import wait_for

SERVER = "192.0.2.1"
ON_BR0 = "192.0.2.2/24 dev br0"
# The image has no qemu-nbd, but QEMU's monitor can serve a disk too.
NBD_SERVER = "qemu-system-x86_64 -M none -display none -monitor stdio -drive if=none,id=d,driver=null-co,read-zeroes=on"


def test_a_guest_busy_on_an_nvme_drive_moves_to_its_node(lab, vnuioa, guests, no_balancing):
    drive = lab.drive("fast")
    disk = "<disk type='{}'><driver name='qemu' type='raw' cache='none'/>{}<target dev='{}' bus='virtio'/></disk>"
    local = disk.format("block", f"<source dev='/dev/{drive}'/>", "vda")
    remote = disk.format("network", f"<source protocol='nbd' name='d'><host name='{SERVER}'/></source>", "vdb")
    lab.run(f"ip address replace {ON_BR0}; echo nbd_server_start -a -w {SERVER}:10809 >/tmp/nbd.in")
    server = lab.spawn(f"ip netns exec peer sh -c 'exec {NBD_SERVER} </tmp/nbd.in'", "/tmp/nbd.log")
    try:
        wait_for(lambda: lab.out("ip netns exec peer ss -Hlt sport 10809"), lambda: lab.out("cat /tmp/nbd.log"), 20)
        script = "while true; do dd if=/dev/vda of=/dev/null bs=4k iflag=direct; done"
        guest = guests("reader", "none", slot=5, mib=160, devices=local + remote, script=script).start(paused=True)
        guest.drag_to(0, then_float=False)
        guest.virsh("resume")
        guest.wait_until_booted()
        assert guest.is_on(0)
        guest.let_float()
        vnuioa.start()
        vnuioa.wait_for(lambda: guest.is_on(1), "the guest to join its drive")
        assert f"beside drive {drive}" in vnuioa.log()
        links = {link["path"][0]: link for link in vnuioa.status_of(guest)["vior"]["links"]}
        assert links[drive]["events_per_s"] > 50
        assert links["vdb"]["path"] == ["vdb", "br0", "pf0"]
        assert (links["vdb"]["source"], links["vdb"]["events_per_s"]) == ("libvirt block statistics", 0)
        guest.remove()
    finally:
        lab.run(f"ip address del {ON_BR0}; rm /tmp/nbd.in; kill {server}", check=False)


@pytest.fixture
def address(lab):
    """Of the drive `fast`. VFIO takes only a whole IOMMU group."""
    found = lab.out(f"cat /sys/block/{lab.drive('fast')}/device/address")
    if lab.out(f"ls /sys/bus/pci/devices/{found}/iommu_group/devices") != found:
        pytest.skip("the drive shares its IOMMU group, so it cannot be passed through alone")
    return found


@pytest.fixture
def hook(lab, vnuioa):
    installed = lab.succeeds("test -e /etc/libvirt/hooks/qemu.d/vnuioa")
    vnuioa("setup")
    yield
    if not installed:
        vnuioa("setup --remove")


def test_a_guest_starts_beside_its_passed_through_drive(lab, address, vnuioa, hook, guests):
    bus, slot, function = address[5:7], address[8:10], address[11]
    source = f"<source><address bus='0x{bus}' slot='0x{slot}' function='{function}'/></source>"
    # Its NIC is on the other node, and would draw it there.
    guest = guests("owner", node=0, slot=5, devices=f"<hostdev type='pci' managed='yes'>{source}</hostdev>")
    try:
        guest.start(paused=True)
        assert guest.share_on(1) >= 0.99, guest.ram()
        assert guest.runs_on(lab.cpus(1))
        refusal = vnuioa("rehome owner --force", check=False)
        assert refusal.returncode == 1
        assert "not a VF" in refusal.stderr
    finally:
        guest.remove()
        wait_for(lambda: lab.succeeds("test -e /dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_fast"), "the drive to come back")
