"""What the first release's own code changed and journalled, today's `undo` takes back."""

import json
import os
import subprocess
import sys

import pytest

from testbed.fake_tree import FakeTree
from testbed.released import released_source
from vnuioa.managers.irq.masks import IrqManager
from vnuioa.store.journal import Journal

UUID = "11111111-2222-4333-8444-555555555555"
ALL = frozenset(os.sched_getaffinity(0))
RELEASED = """
import sys
from vnuioa.config import load_settings
from vnuioa.host.processes import identify
from vnuioa.host.topology import read_topology
from vnuioa.managers.irqs import IrqManager
from vnuioa.managers.threads import ThreadManager
from vnuioa.model.definition import Definition
from vnuioa.model.irqs import Irq
from vnuioa.model.plan import CpuTarget, IrqTarget
from vnuioa.model.snapshot import Snapshot

config, root, uuid, pid, cpu = sys.argv[1:]
settings, topology = load_settings(config), read_topology(devices=False)
guest, target = Definition("web", uuid, 1, 64), CpuTarget(frozenset({int(cpu)}))
ThreadManager(settings, None).pin(uuid, guest, identify("", int(pid)), target, topology)
snapshot = Snapshot(0, topology, {}, {}, (), irqs=(Irq(40, "pf1-TxRx-0", "0000:02:00.0", "queue", "pf1", "0-7"),))
IrqManager(settings, root).hold(snapshot, [IrqTarget("pf1", "", allowed="4-7", cpus={40: "4"}, moves=(40,))])
"""


@pytest.mark.skipif(len(ALL) < 2, reason="a pin changes nothing on one CPU")
def test_its_pins_and_interrupt_masks_are_undone(tmp_path, settings, cli, monkeypatch):
    subprocess.run(["tar", "x"], input=released_source(), cwd=tmp_path, check=True)
    tree = FakeTree(tmp_path / "host")
    tree.add_irqs("0000:02:00.0", 40, ["pf1-TxRx-0"])
    keys = {"state_dir": settings.state_dir, "runtime_dir": settings.runtime_dir, "libvirt_uri": "test:///default"}
    (config := tmp_path / "config").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    monkeypatch.setattr("vnuioa.cli.switches.require_root", lambda _: None)
    monkeypatch.setattr("vnuioa.managers.undoing.IrqManager", lambda found: IrqManager(found, tree.root))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as qemu:
        arguments = map(str, (config, tree.root, UUID, qemu.pid, min(ALL)))
        subprocess.run([sys.executable, "-c", RELEASED, *arguments], cwd=tmp_path, check=True)
        assert (os.sched_getaffinity(qemu.pid), tree.irq_cpus(40)) == ({min(ALL)}, "4")
        assert cli("undo", "--config", config).status == 0
        assert (os.sched_getaffinity(qemu.pid), tree.irq_cpus(40)) == (ALL, "0-7")
    assert Journal(settings).uuids() == []
