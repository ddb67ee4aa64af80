"""Changes to a guest for which libvirt sends no event."""

from pathlib import Path

from msgspec.structs import replace

from testbed.fake_tree import FakeTree
from testbed.waiting import wait_for
from vnuioa.sources.libvirt import source as libvirt_source


class SilentLibvirt:
    """Answers from a fake tree, and notes which guests it was asked about."""

    def __init__(self, tree):
        self.tree, self.asked = tree, []

    def describe(self, uuid):
        self.asked.append(uuid)
        return self.tree.domains[uuid]

    def close(self):
        pass


def test_a_hot_added_vcpu_is_noticed_without_asking_about_other_guests(tmp_path, monkeypatch):
    tree = FakeTree(tmp_path)
    growing, other = tree.add_guest("growing", 1000), tree.add_guest("other", 2000)
    libvirt = SilentLibvirt(tree)
    monkeypatch.setattr(libvirt_source, "Hypervisor", lambda *_: libvirt)
    monkeypatch.setattr(libvirt_source, "CHECK_FILES_S", 0.05)
    source = libvirt_source.LibvirtSource("fake", tree.root)
    source.guests = dict(tree.domains)
    source.watch()
    try:
        wait_for(lambda: len(libvirt.asked) == 2, "the first look at both guests", 5, 0.01)
        tree.domains[growing] = replace(tree.domains[growing][0], vcpus=3), "running"
        status = Path(tree.root, "run/libvirt/qemu/growing.xml")
        status.with_suffix(".new").write_text(status.read_text())
        status.with_suffix(".new").rename(status)
        wait_for(lambda: source.guests[growing][0].vcpus == 3, "the third vCPU", 5, 0.01)
    finally:
        source.close()
    assert libvirt.asked.count(other) == 1
