"""A missing, empty or damaged configuration changes no guest, and what the operator said outlives a power cut."""

import errno
import os
import stat
from pathlib import Path

import pytest

from testbed.fake_hypervisor import Hypervisor
from vnuioa.store.config import load_settings, settings_or_last_good, store_config
from vnuioa.store.orders import OrderFile
from vnuioa.store.pauses import HOST, Pause, PauseFile


@pytest.fixture
def synced(monkeypatch):
    """The inodes that were given to fsync, in order."""
    inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: inodes.append(os.fstat(descriptor).st_ino))
    return inodes


def inodes_of(*paths):
    return [os.stat(path).st_ino for path in paths]


def test_a_missing_or_empty_configuration_only_observes(tmp_path):
    (tmp_path / "empty").touch()
    assert (load_settings().mode, load_settings(str(tmp_path / "empty")).mode) == ("observe", "observe")


def test_neither_the_hook_nor_the_daemon_acts_without_a_mode(tmp_path, monkeypatch):
    machine = Hypervisor(tmp_path, monkeypatch, mode=None)
    guests = [machine.start("hooked", vcpus=1), machine.start_astray("astray", vcpus=1)]
    machine.ticks(12)
    assert machine.daemon.plan.actions
    assert ([guest.floats() for guest in guests], machine.journalled()) == ([True, True], [])


@pytest.mark.parametrize(("good", "fallback"), [("active", "observe"), ("start-only", "observe"), ("off", "off")])
def test_the_last_good_settings_give_the_directories_but_no_leave_to_act(tmp_path, good, fallback):
    config = tmp_path / "config.toml"
    config.write_text(f'mode = "{good}"\nstate_dir = "/srv/v"')
    load_settings(str(config), keep=True)
    config.write_text('mode = "obsreve"')
    settings, _ = settings_or_last_good(str(config))
    assert (settings.mode, settings.state_dir) == (fallback, "/srv/v")


def test_the_configuration_reaches_the_disk_with_its_new_directory(tmp_path, synced):
    config = tmp_path / "etc" / "config.toml"
    store_config(str(config), 'mode = "off"\n')
    assert synced == inodes_of(config, config.parent, tmp_path)


def test_a_pause_and_its_end_reach_the_disk(settings, synced):
    os.mkdir(settings.state_dir)
    PauseFile(settings).pause(HOST, Pause("all guests"))
    assert synced == inodes_of(f"{settings.state_dir}/pauses.json", settings.state_dir)
    synced.clear()
    PauseFile(settings).resume(lambda *_: True)
    assert synced == inodes_of(settings.state_dir)


def test_a_drain_and_its_end_reach_the_disk(settings, synced):
    os.mkdir(settings.state_dir)
    with OrderFile(settings).changing() as orders:
        orders.drained.add(1)
    assert synced == inodes_of(f"{settings.state_dir}/orders.json", settings.state_dir)
    synced.clear()
    with OrderFile(settings).changing() as orders:
        orders.drained.clear()
    assert synced == inodes_of(settings.state_dir)


def test_a_file_system_that_cannot_sync_directories_still_takes_a_pause(settings, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    PauseFile(settings).pause(HOST, Pause("all guests"))
    assert (Path(settings.state_dir, "pauses.json").exists(), PauseFile(settings).outlives_reboot) == (True, True)


def test_placing_a_guest_never_waits_for_the_disk(tmp_path, monkeypatch, synced):
    machine = Hypervisor(tmp_path, monkeypatch)
    machine.start("hooked", vcpus=1)
    machine.start_astray("astray", vcpus=1)
    machine.ticks(12)
    assert (len(machine.journalled()), synced) == (2, [])
