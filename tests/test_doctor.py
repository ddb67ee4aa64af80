import io
import json
import os
import tarfile
import threading
import time

import pytest

from tests.fake_tree import FakeTree
from vnuioa.doctor import checkup, patient
from vnuioa.host.inventory import Inventory
from vnuioa.managers.installation import HOOK

VF = "<interface type='hostdev'><source><address type='pci' bus='2' slot='0x10' function='0'/></source></interface>"
HUGEPAGES = "sys/devices/system/node/node{}/hugepages/hugepages-2048kB/nr_hugepages"
KSM = "sys/kernel/mm/ksm"
HOSTILE = "a\x9b2J[red]'\n$(id)"


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A healthy host, whose libvirt lists the tree's guests."""
    tree = FakeTree(tmp_path / "root")
    tree.write("sys/fs/cgroup/cgroup.controllers", "cpuset cpu memory\n")
    tree.write("usr/lib/systemd/systemd-machined", "")
    tree.write("config", f'state_dir = "{tmp_path}/state"\nruntime_dir = "{tmp_path}/run"\n')
    monkeypatch.setattr(Inventory, "rescan", lambda self: setattr(self, "domains", tree.domains))
    monkeypatch.setattr("vnuioa.daemon.once.SAMPLE_S", 0.01)
    return tree


@pytest.fixture
def doctor(cli, tree):
    return lambda *arguments: cli("doctor", "--root", tree.root, "--config", f"{tree.root}/config", *arguments)


def findings(doctor):
    return {finding["id"]: finding["severity"] for finding in json.loads(doctor("--json").out)["findings"]}


def test_a_healthy_host_passes_unless_info_is_to_fail(doctor):
    assert (doctor().status, doctor().out[:24]) == (0, "OK: 0 errors, 0 warnings")
    assert doctor("--fail-on", "info").status == 1


def audit(line):
    return {"var/log/audit/audit.log": f"type=AVC msg=audit({time.time():.3f}:7): {line}\n"}


@pytest.mark.parametrize(
    ("files", "finding", "severity"),
    [
        ({"proc/sys/kernel/numa_balancing": "1"}, "kernel-balancing", "info"),
        ({f"{KSM}/run": "1", f"{KSM}/merge_across_nodes": "1"}, "ksm-across-nodes", "info"),
        ({f"{KSM}/pages_sharing": "9000000", f"{KSM}/merge_across_nodes": "1"}, "ksm-across-nodes", "warning"),
        ({"proc/9/comm": "numad\n"}, "numad-running", "warning"),
        ({"proc/9/comm": "irqbalance\n"}, "irqbalance-in-charge", "info"),
        (
            {"proc/9/comm": "tuned", "etc/tuned/active_profile": "p", "etc/tuned/p/tuned.conf": "isolated_cores=2-3"},
            "tuned-isolation",
            "warning",
        ),
        ({"sys/fs/cgroup/cgroup.controllers": None}, "cgroup-v1", "info"),
        ({"sys/devices/pci0000:00/0000:01:00.0/numa_node": "-1"}, "nic-node-unknown", "info"),
        ({HUGEPAGES.format(0): "1000", HUGEPAGES.format(1): "10"}, "hugepages-skewed", "info"),
        ({HOOK[1:]: "#!/bin/sh\n"}, "hook-broken", "error"),
        ({"config": "mod = 1"}, "config-invalid", "error"),
        (
            {"sys/module/apparmor/parameters/enabled": "Y"} | audit('apparmor="DENIED" name="/opt/vnuioa/bin/python"'),
            "apparmor-denial",
            "warning",
        ),
        (
            {"sys/fs/selinux/enforce": "1"} | audit('avc:  denied  { execute } name="vnuioa" permissive=0'),
            "selinux-denial",
            "warning",
        ),
    ],
)
def test_each_fault_is_found(doctor, tree, files, finding, severity):
    assert finding not in findings(doctor)
    for path, text in files.items():
        os.unlink(f"{tree.root}/{path}") if text is None else tree.write(path, text)
    assert findings(doctor)[finding] == severity
    assert doctor().status == (severity != "info")


def test_a_dead_daemon_is_an_error(doctor, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/state.json").write_text(json.dumps({"pid": 9, "written": 1, "interval_s": 1, "mode": "active"}))
    assert findings(doctor)["daemon-dead"] == "error"


def test_a_vf_guest_on_the_wrong_node_is_named_in_plain_text_and_commanded_by_uuid(doctor, tree):
    tree.add_function("0000:02:10.0", 1, physfn="0000:02:00.0")
    uuid = tree.add_guest(HOSTILE, 1000, resident={0: 4096}, devices=VF)
    out = doctor().out
    assert "a\\x9b2J[red]'\\n$(id) has 4 GiB pinned on node 0, but its VF is on node 1" in out
    assert f"rehome --force {uuid}\n" in out


def test_a_hung_check_and_a_hung_libvirt_stop_nothing_else(doctor, tree, monkeypatch):
    released = threading.Event()

    def hang(_):
        released.wait()
        yield from ()

    tree.write("proc/9/comm", "numad")
    monkeypatch.setitem(checkup.CHECKS, "perf", hang)
    monkeypatch.setattr(Inventory, "rescan", lambda _: released.wait())
    monkeypatch.setattr(checkup, "CHECK_DEADLINE_S", 0.5)
    monkeypatch.setattr(patient, "LIBVIRT_DEADLINE_S", 0.1)
    try:
        assert {"check-incomplete", "libvirt-hung", "numad-running"} <= findings(doctor).keys()
    finally:
        released.set()


def test_a_bundle_reproduces_the_host_and_holds_no_secret(cli, doctor, tree, tmp_path):
    secrets = "<graphics type='vnc' passwd='s3cret'/><disk><auth><secret uuid='s3cret'/></auth></disk>"
    uuid = tree.add_guest("split", 1000, resident={0: 3000, 1: 1000}, devices=secrets, cpus=[0, 1])
    tree.write("proc/1000/cmdline", f"qemu\0-uuid\0{uuid}\0-object\0secret,data=s3cret\0")
    tree.write("proc/cmdline", 'isolcpus=7 rd.iscsi.password=s3cret x="s3cret s3cret"')
    with open(f"{tree.root}/config", "a") as config:
        config.write('libvirt_uri = "qemu+tcp://me:s3cret@localhost/system?pkipath=s3cret"\n')
    bundle = tmp_path / "bundle.tar.gz"
    assert (doctor("--bundle", bundle).status, doctor("--bundle", bundle).status) == (0, 2)
    with tarfile.open(bundle) as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar if member.isreg()}
    assert [name for name, data in files.items() if b"s3cret" in data] == []
    assert cli("topology", "--bundle", bundle, "--json") == cli("topology", "--root", tree.root, "--json")
    (planned,) = json.loads(cli("plan", "--bundle", bundle, "--json").out)["vms"]
    (recorded,) = json.loads(files["vnuioa-bundle/look.json"])["plan"]["vms"]
    assert (planned["name"], planned["reason"], planned["now"]) == ("split", recorded["reason"], recorded["now"])


@pytest.mark.parametrize(
    ("name", "link", "content", "cause"),
    [
        ("vnuioa-bundle/../x", "", b"", "not a path within"),
        ("vnuioa-bundle/sys", "../../etc", b"", "leads outside"),
        ("vnuioa-bundle/manifest.json", "", b'{"format": 2}', "format 2"),
        ("vnuioa-bundle/manifest.json", "", b'{"form', "manifest.json"),
    ],
)
def test_an_unusable_bundle_gets_one_message(cli, tmp_path, name, link, content, cause):
    header = tarfile.TarInfo(name)
    header.size, header.linkname, header.type = len(content), link, tarfile.SYMTYPE if link else tarfile.REGTYPE
    with tarfile.open(tmp_path / "b", "w:gz") as tar:
        tar.addfile(header, io.BytesIO(content))
    ran = cli("plan", "--bundle", tmp_path / "b")
    assert (ran.status, ran.err.count("\n"), cause in ran.err) == (2, 1, True)
    (tmp_path / "b").write_bytes((tmp_path / "b").read_bytes()[:30])
    assert "damaged" in cli("topology", "--bundle", tmp_path / "b").err
