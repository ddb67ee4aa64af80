"""Steering by an XDP program on each interface, which hands a reply to its CPU."""

import errno
import re

from vnuioa.guest.feature import Scope, log
from vnuioa.guest.interfaces import NET
from vnuioa.guest.sais.cpumap import CpuMap
from vnuioa.guest.sais.journal import SettingsJournal, read_setting
from vnuioa.guest.sais.libbpf import BpfObject
from vnuioa.guest.sais.receivers import Receivers, receive_queues
from vnuioa.host.kernel_files import read_int
from vnuioa.text import plain

RETRY_S = 10.0
_ARPHRD_ETHER = 1
# Generic XDP turns these off, and the kernel leaves them so when it is detached.
_LOST_OFFLOADS = ("rx-lro", "rx-gro-hw")


class Xdp:
    def __init__(self, scope: Scope, journal: SettingsJournal, bpf: BpfObject, program: str) -> None:
        self._receivers, self._journal, self._bpf, self._program = Receivers(scope.interfaces), journal, bpf, program
        self._cpus = CpuMap(bpf.map("cpus"))
        self._links: dict[int, int] = {}
        self.refusals: dict[int, str] = {}
        self._retried = 0.0

    @property
    def is_attached(self) -> bool:
        return bool(self._links)

    def refresh(self, now: float) -> None:
        self._cpus.refresh()
        present = self._receivers.present()
        for index in self._links.keys() - present.keys():
            self._bpf.detach(self._links.pop(index))
        self.refusals = {index: why for index, why in self.refusals.items() if index in present}
        if again := now - self._retried >= RETRY_S:
            self._retried = now
        for index, name in present.items():
            fresh = index not in self._links and (again or index not in self.refusals)
            if fresh:
                self._attach(index, name)
            if index in self._links and (fresh or again):
                self._suspend_rps(name)

    def _attach(self, index: int, name: str) -> None:
        if read_int(f"{NET}/{name}/type") != _ARPHRD_ETHER:
            self._refuse(index, name, "it is not Ethernet")
            return
        offloads = [f"{name}/{offload}" for offload in _LOST_OFFLOADS]
        for offload in offloads:
            self._journal.expect(offload, "off")
        try:
            self._links[index] = self._bpf.attach_to_interface(self._program, index)
        except OSError as error:
            self._journal.restore(offloads)
            taken = error.errno in (errno.EBUSY, errno.EEXIST)
            self._refuse(index, name, "it has another XDP program" if taken else f"XDP failed: {error.strerror}")
        else:
            self.refusals.pop(index, None)
            log.info("Steering the replies that arrive on %s", plain(name))

    def _refuse(self, index: int, name: str, why: str) -> None:
        if self.refusals.get(index) != why:
            log.warning("Not steering on %s: %s", plain(name), why)
        self.refusals[index] = why

    def _suspend_rps(self, name: str) -> None:
        """RPS and RFS run after the cpumap, and would move the packet again."""
        changed = False
        for queue in receive_queues(name):
            no_cpus = re.sub("[0-9a-f]", "0", read_setting(f"{queue}/rps_cpus") or "0")
            changed |= self._journal.change(f"{queue}/rps_cpus", no_cpus)
            changed |= self._journal.change(f"{queue}/rps_flow_cnt", "0")
        if changed:
            log.warning("RPS and RFS would undo the steering, so they are off on %s until the agent ends", plain(name))
