"""What the benchmark changes outside its guests, journalled first so that it can be put back after kill -9."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from vnuioa.errors import Failure
from vnuioa.files import open_lock, try_lock
from vnuioa.host.cpu.processes import read_boot_id
from vnuioa.host.irq.affinity import function_irqs, read_affinity, write_affinity
from vnuioa.host.net import forwarding
from vnuioa.model.cpusets import CpuSet
from vnuioa.model.plan import Outcome
from vnuioa.model.settings import Settings
from vnuioa.store.lasting import LastingFile

VERSION = 1
OWNER = "vnuioa bench"


class Mask(Struct):
    function: str  # a number can pass to another device
    before: CpuSet
    ours: list[CpuSet]  # what we wrote, or were about to


class Record(Struct):
    boot_id: str
    version: int = VERSION
    masks: dict[int, Mask] = {}
    forwarding: list[tuple[str, str]] = []  # NICs, and the addresses that they were told to accept


class Busy(Failure):
    pass


class HostChanges:
    """There is one at a time. The kernel drops its lock when the process ends, however it ends."""

    def __init__(self, settings: Settings, root: str = "") -> None:
        self._root, self._file = root, _record_file(settings)
        self._path = self._file.path
        self.scratch = _scratch(settings)
        self._lock = open_lock(f"{settings.runtime_dir}/bench.lock")
        try:
            if not try_lock(self._lock):
                raise Busy("another `vnuioa bench` is running on this host")
            self.record = self._load()
        except Failure:
            self.unlock()
            raise

    def unlock(self) -> None:
        os.close(self._lock)

    def _load(self) -> Record:
        blank = Record(read_boot_id(self._root))
        try:
            fields = msgspec.json.decode(Path(self._path).read_bytes(), type=dict)
            if fields.get("boot_id") != blank.boot_id:
                return blank
            if fields.get("version") != VERSION:
                raise Failure(f"{self._path} is from a newer vNUIOA; use that release")
            return msgspec.convert(fields, Record, str_keys=True)
        except FileNotFoundError:
            return blank
        except msgspec.DecodeError as error:
            raise Failure(f"{self._path} is damaged; check the NICs' IRQ masks, then delete it") from error

    def steer(self, targets: Mapping[str, CpuSet]) -> None:
        """Gives these functions' interrupts these CPUs, and all others their own back."""
        self._restore_masks()
        wanted = {}
        for function, cpus in targets.items():
            for irq in function_irqs(self._root, function):
                if (now := read_affinity(self._root, irq)) and now != cpus:
                    self.record.masks.setdefault(irq, Mask(function, now, [])).ours.append(cpus)
                    wanted[irq] = cpus
        self._file.store(self.record)
        for irq, cpus in wanted.items():
            with suppress(OSError):  # the kernel manages it, which the read-back will show
                write_affinity(self._root, irq, cpus)

    def accept(self, nic: str, mac: str) -> None:
        if not forwarding.is_accepted(nic, mac):
            self.record.forwarding.append((nic, mac))
            self._file.store(self.record)
        forwarding.accept(nic, mac)

    def restore(self) -> int:
        """Returns how many masks were put back. The record stays if one could not be."""
        restored = self._restore_masks()
        while self.record.forwarding:
            forwarding.stop_accepting(*self.record.forwarding.pop())
        shutil.rmtree(self.scratch, ignore_errors=True)
        if self.record.masks:
            self._file.store(self.record, anyhow=True)
            raise Failure(f"the mask of IRQ {min(self.record.masks)} could not be restored; `vnuioa undo` tries again")
        self._file.remove()
        return restored

    def _restore_masks(self) -> int:
        restored = 0
        for irq, mask in list(self.record.masks.items()):
            if irq in function_irqs(self._root, mask.function) and read_affinity(self._root, irq) in mask.ours:
                try:
                    write_affinity(self._root, irq, mask.before)
                except OSError:
                    continue
                restored += 1
            del self.record.masks[irq]
        return restored


def _record_file(settings: Settings) -> LastingFile:
    return LastingFile(f"{settings.state_dir}/bench.json", f"{settings.runtime_dir}/unwritten/bench.json")


def _scratch(settings: Settings) -> str:
    return f"{settings.state_dir}/bench"


def restore_abandoned(settings: Settings, *, dry_run: bool = False, root: str = "") -> list[Outcome]:
    """Puts back what a benchmark that was killed left behind. One that still runs is left alone."""
    if not any(map(os.path.exists, (_record_file(settings).path, _scratch(settings)))):
        return []
    try:
        changes = HostChanges(settings, root)
        try:
            count = len(changes.record.masks) if dry_run else changes.restore()
        finally:
            changes.unlock()
    except Busy:
        return []
    except (Failure, OSError) as error:
        return [Outcome("release", OWNER, "", False, str(error))]
    detail = f"would restore up to {count} IRQ masks" if dry_run else f"restored {count} IRQ masks"
    return [Outcome("release", OWNER, "", True, f"{detail} after a run that was killed")]
