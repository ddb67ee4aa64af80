"""From a cgroup's counters, through the layers, to the drives."""

import pytest

from testbed.fake_disks import FakeDisks
from testbed.fake_tree import FakeTree
from vnuioa.analyzer.snapshot import analyze
from vnuioa.host.block.devices import BlockDevices
from vnuioa.host.sampler import Sampler
from vnuioa.model.settings import Settings
from vnuioa.sources.libvirt.files import LibvirtFiles

MIB = 1 << 20


@pytest.fixture
def disks(tmp_path):
    """dm0 is on a partition of md0, which mirrors a partition of sda on node 0 and sdb on node 1."""
    made = FakeDisks(FakeTree(tmp_path))
    made.add_drive("sda", "8:0", 0)
    made.add_partition("sda", "sda1", "8:1")
    made.add_drive("sdb", "8:16", 1)
    made.add("md0", "9:0", slaves=["sda1", "sdb"])
    made.add_partition("md0", "md0p1", "259:9")
    made.tree.write(f"{made.add('dm0', '253:0', slaves=['md0p1'])}/dm/name", "vg-data\n")
    made.tree.add_guest("db", 100)
    return made


def after_a_second(disks, change):
    sampler = Sampler(disks.tree.root, LibvirtFiles(disks.tree.root), perf=False)
    before = sampler.read(0, disks.tree.domains)
    change()
    return analyze(before, sampler.read(1, disks.tree.domains), Settings())


def traffic(snapshot):
    return {(use.volume, use.drive): use.bytes_per_s / MIB for use in snapshot.guests[0].disks}


@pytest.mark.parametrize(
    ("charged", "expected"),
    [
        ({"dm0": 8, "md0": 8, "sda": 6, "sdb": 2}, {("vg-data", "sda"): 6, ("vg-data", "sdb"): 2}),
        ({"dm0": 8, "md0": 8, "sda": 8, "sdb": 8}, {("vg-data", "sda"): 8, ("vg-data", "sdb"): 8}),
        ({"dm0": 8}, {("vg-data", "sda"): 4, ("vg-data", "sdb"): 4}),
        ({"sdb": 3}, {("sdb", "sdb"): 3}),
    ],
    ids=["every layer is charged", "mirrored", "only the top layer is", "no layers"],
)
def test_each_request_counts_once_on_the_drive_that_served_it(disks, charged, expected):
    disks.charge(100, **dict.fromkeys(charged, 1))
    snapshot = after_a_second(disks, lambda: disks.charge(100, **{name: 1 + mib for name, mib in charged.items()}))
    assert traffic(snapshot) == expected
    assert snapshot.guests[0].disk_bytes_per_s == max(charged.values()) * MIB


def test_a_drives_throughput_wait_and_pressure(disks):
    pressure = "some avg10=0.00 avg60=0.00 avg300=0.00 total={}\nfull avg10=0.00 avg60=0.00 avg300=0.00 total=1\n"
    disks.charge(100, sdb=1)
    disks.tree.write(f"{disks.scope(100)}/io.pressure", pressure.format(0))

    def change():
        disks.charge(100, sdb=5)
        disks.count("sdb", requests=50, mib=10, wait_ms=400, busy_ms=900)
        disks.tree.write(f"{disks.scope(100)}/io.pressure", pressure.format(250_000))

    (load,) = after_a_second(disks, change).drives.values()
    assert (load.drive.node, load.bytes_per_s, load.wait_ms, load.busy, load.pressure) == (1, 10 * MIB, 8, 0.9, 0.25)


def test_without_an_io_controller_traffic_is_unknown(disks):
    assert after_a_second(disks, lambda: None).guests[0].disk_bytes_per_s is None


def test_cgroup_v1_is_measured_too(disks):
    disks.tree.write("proc/100/cgroup", "4:blkio:/machine/db.libvirt-qemu\n")

    def charge(mib):
        for name, count in (("io_service_bytes", mib * MIB), ("io_serviced", mib * 256)):
            rows = f"8:0 Read {count}\n8:0 Write {count}\n8:0 Total {2 * count}\nTotal {2 * count}\n"
            disks.tree.write(f"sys/fs/cgroup/blkio/machine/db.libvirt-qemu/blkio.throttle.{name}_recursive", rows)

    charge(1)
    assert traffic(after_a_second(disks, lambda: charge(3))) == {("sda", "sda"): 4}


def test_a_loop_device_leads_to_the_drives_under_its_file(disks):
    disks.tree.write(f"{disks.add('loop0', '7:0')}/loop/backing_file", "/srv/my images/a.raw\n")
    mounts = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:44 / /srv/my\\040images rw shared:2 - btrfs /dev/sdb rw\n"
    disks.tree.write("proc/self/mountinfo", mounts)
    disks.add("zram0", "252:0")
    devices = BlockDevices(disks.tree.root)
    assert [drive.name for drive in devices.volume("7:0").drives] == ["sdb"]
    assert [drive.name for drive in devices.drives()] == ["sda", "sdb"]


def test_a_multipath_namespace_has_the_node_and_the_counters_of_its_paths(disks):
    disks.add("nvme3n1", "259:0", "virtual/nvme-subsystem/nvme-subsys3")
    for path in (4, 5):
        disks.add_drive(f"nvme3c{path}n1", f"259:{path}", 1)
        disks.count(f"nvme3c{path}n1", requests=7)
    devices = BlockDevices(disks.tree.root)
    (drive,) = devices.volume("259:0").drives
    assert (drive.name, drive.node, devices.counters(drive).requests) == ("nvme3n1", 1, 14)
