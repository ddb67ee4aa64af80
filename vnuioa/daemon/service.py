"""Runs the loop as a process: one at most, logging a line per action, and quick to leave."""

import logging
import os
import resource
import signal
import sys
import time
from contextlib import suppress

from msgspec.structs import replace

from vnuioa.daemon.live import LiveHost
from vnuioa.daemon.loop import Daemon, log
from vnuioa.errors import Failure
from vnuioa.files import open_lock, remove_file, store_json, try_lock
from vnuioa.host.inventory import Inventory
from vnuioa.managers.published import IrqTable, State, irq_table_path, state_path
from vnuioa.model.settings import Settings
from vnuioa.text import plain


class Stop(BaseException):
    """Raised by a signal, wherever the tick is. The journal makes any point as safe as a crash."""


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


def stop_on_signals() -> None:
    def stop(*_: object) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        raise Stop

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)


def become_the_only_one(settings: Settings) -> None:
    """The kernel drops the lock when this process ends, however it ends."""
    descriptor = open_lock(f"{settings.runtime_dir}/daemon.lock")
    if not try_lock(descriptor):
        holder = os.read(descriptor, 32).decode().strip()
        raise Failure(f"vNUIOA is already running on this host{f' as process {holder}' if holder else ''}")
    with suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.write(descriptor, str(os.getpid()).encode())


def connect(settings: Settings, config: str | None = None) -> LiveHost:
    # perf takes up to three descriptors, and schedstat one, for each vCPU on the host.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 16), hard))
    inventory = Inventory(settings.libvirt_uri)
    inventory.rescan()
    inventory.watch()
    return LiveHost(settings, inventory, config)


class Publisher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._failing = False
        self._table: IrqTable | None = None

    def __call__(self, daemon: Daemon) -> bool:
        settings = self._settings
        state = State(
            pid=os.getpid(),
            written=time.time(),
            interval_s=settings.interval_s,
            mode=settings.mode,
            snapshot=replace(daemon.snapshot, irqs=()),
            plan=replace(daemon.plan, irqs=()),
            recent=tuple(daemon.recent),
        )
        table = IrqTable(pid=state.pid, irqs=daemon.snapshot.irqs, targets=daemon.plan.irqs)
        try:
            if table != self._table:
                store_json(irq_table_path(settings), table)
            self._table = table
            store_json(state_path(settings), state)
            self._failing = False
        except Failure as error:
            if not self._failing:
                log.warning("%s", error)
            self._failing = True
        return True


def serve(settings: Settings, config: str | None, *, dry_run: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    # journald adds the time itself.
    handler.setFormatter(_OneLine("%(message)s" if "JOURNAL_STREAM" in os.environ else "%(asctime)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if not dry_run:
        become_the_only_one(settings)
    stop_on_signals()
    try:
        if settings.mode == "off":
            log.info("The mode is off, so nothing is watched or changed")
            while True:
                signal.pause()
        daemon = Daemon(connect(settings, config), settings, dry_run=dry_run)
        mode = "dry run" if dry_run else f"mode {settings.mode}"
        log.info("Watching %d guests (%s, policy %s)", len(daemon.snapshot.guests), mode, settings.policy)
        daemon.run((lambda _: True) if dry_run else Publisher(settings))
    except Stop:
        log.info("Stopped. Pins stay until `vnuioa undo`")
    finally:
        if not dry_run:
            remove_file(state_path(settings))
            remove_file(irq_table_path(settings))
