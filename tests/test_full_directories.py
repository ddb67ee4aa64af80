"""`undo` when neither the state directory nor the runtime directory takes another file."""

import errno
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from testbed.fake_hypervisor import Hypervisor
from vnuioa.errors import Failure
from vnuioa.files import locked
from vnuioa.host.cpu.processes import identify
from vnuioa.host.cpu.topology import read_topology
from vnuioa.managers.cpu.threads import ThreadManager
from vnuioa.model.definition import Definition
from vnuioa.model.homes import Home
from vnuioa.model.plan import CpuTarget
from vnuioa.store.pauses import PauseFile

ALL = frozenset(os.sched_getaffinity(0))


@pytest.fixture(params=["affinity", "libvirt"])
def machine(request, tmp_path, monkeypatch):
    """A host whose two `guests` a daemon has placed. The daemon has stopped, and its lock files are gone."""
    machine = Hypervisor(tmp_path, monkeypatch, pin_via=request.param)
    machine.guests = [machine.start_astray(name, vcpus=1) for name in "ab"]
    machine.ticks(8)
    machine.stop_daemon()
    for lock in Path(machine.settings.runtime_dir).glob("*.lock"):
        lock.unlink()
    return machine


def refuse_new_files(monkeypatch, directories, while_=lambda: True):
    """Has these directories answer ENOSPC for whatever does not exist yet."""

    def refusing(real, path_index):
        def call(*arguments, **options):
            path = str(arguments[path_index])
            if path.startswith(directories) and not os.path.lexists(path) and while_():
                raise OSError(errno.ENOSPC, "No space left on device", path)
            return real(*arguments, **options)

        return call

    for name, path_index in (("open", 0), ("mkdir", 0), ("symlink", 1)):
        monkeypatch.setattr(os, name, refusing(getattr(os, name), path_index))


@pytest.mark.parametrize("read_only", [False, True])
def test_undo_frees_every_guest_and_says_what_it_could_not_record(machine, monkeypatch, capsys, read_only):
    refuse_new_files(monkeypatch, (machine.settings.state_dir, machine.settings.runtime_dir))
    machine.kernel.read_only = read_only
    assert (machine.vnuioa("undo"), [guest.floats() for guest in machine.guests]) == (1, [True, True])
    out, err = capsys.readouterr()
    assert "could not record that a and b must be left alone" in err
    assert "No space left on device" in err
    assert "leaves these alone" not in out
    assert err.count("its journal entry could not be removed") == (2 if read_only else 0)


def test_so_it_does_for_one_guest(machine, monkeypatch, capsys):
    refuse_new_files(monkeypatch, (machine.settings.state_dir, machine.settings.runtime_dir))
    assert (machine.vnuioa("undo", "a"), [guest.floats() for guest in machine.guests]) == (1, [True, False])
    assert capsys.readouterr().err.count("could not record that a must be left alone") == 1


def test_the_room_that_the_journal_gives_up_is_used_to_keep_the_daemon_away(machine, monkeypatch):
    refuse_new_files(monkeypatch, (machine.settings.state_dir, machine.settings.runtime_dir), machine.journalled)
    assert machine.vnuioa("undo") == 0
    machine.ticks(8)
    assert (len(PauseFile(machine.settings).read().paused), [g.floats() for g in machine.guests]) == (2, [True, True])


def test_a_lock_whose_file_cannot_be_made_still_excludes(tmp_path, monkeypatch):
    refuse_new_files(monkeypatch, (str(tmp_path),))
    lock = str(tmp_path / "absent" / "journal.lock")
    with locked(lock), pytest.raises(Failure, match="another process has held"), locked(lock, wait_s=0):
        pass


# Uses up the bytes and the inodes of both directories. The hard links keep a removed entry from freeing its page.
ON_FULL_TMPFS = """
set -e
for directory in "$STATE" "$RUNTIME"; do mount -t tmpfs -o size=64k,nr_inodes=32 full "$directory"; done
cp -r "$SAVED/journal" "$STATE"
ln "$STATE"/journal/*.json "$STATE"
for directory in "$STATE" "$RUNTIME"; do
    cat /dev/zero >"$directory/bytes" 2>/dev/null || true
    count=0
    while touch "$directory/inode$count" 2>/dev/null; do count=$((count + 1)); done
done
exec "$@"
"""


@pytest.mark.skipif(len(ALL) < 2, reason="a pin changes nothing on one CPU")
def test_undo_frees_real_processes_on_a_really_full_tmpfs(tmp_path, settings):
    in_private_mounts = ["unshare", "--mount", "--propagation", "private"]
    if subprocess.run([*in_private_mounts, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    keys = {"state_dir": settings.state_dir, "runtime_dir": settings.runtime_dir, "libvirt_uri": "test:///default"}
    (config := tmp_path / "config").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    with ExitStack() as stack:
        pids = [stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE)).pid for _ in range(2)]
        for number, pid in enumerate(pids):
            uuid = f"11111111-2222-4333-8444-55555555555{number}"
            guest, home = Definition(f"guest{number}", uuid, 1, 64), Home(CpuTarget(frozenset({min(ALL)})))
            ThreadManager(settings, None).pin(uuid, guest, identify("", pid), home, read_topology(devices=False))
        assert [os.sched_getaffinity(pid) for pid in pids] == [{min(ALL)}] * 2
        os.rename(settings.state_dir, tmp_path / "saved")
        os.mkdir(settings.state_dir)
        places = {"STATE": settings.state_dir, "RUNTIME": settings.runtime_dir, "SAVED": str(tmp_path / "saved")}
        undo = [sys.executable, "-m", "vnuioa", "undo", "--config", config]
        command = [*in_private_mounts, "sh", "-c", ON_FULL_TMPFS, "sh", *undo]
        ran = subprocess.run(command, env=os.environ | places, capture_output=True, text=True)
        print(ran.stdout, ran.stderr)
        assert [os.sched_getaffinity(pid) for pid in pids] == [ALL, ALL]
    assert (ran.returncode, ran.stdout.count("their CPUs back")) == (1, 2)
    assert "could not record that guest0 and guest1 must be left alone" in ran.stderr
