"""Tells the host how much each NIC carries, for when the host's own counters are blind."""

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping

from vnuioa.guest.feature import log
from vnuioa.guest.interfaces import NET, has_device, interface_irqs, interface_names, lowers, uppers
from vnuioa.host.kernel_files import entries, read_int, read_text
from vnuioa.model.agent_report import CHANNEL_NAME, MAX_NICS, VERSION

CHANNEL = f"/dev/virtio-ports/{CHANNEL_NAME}"
SURVEY_S = 10.0


class Reporter:
    def __init__(
        self, channel: str, chosen: tuple[str, ...] | None, requests: Callable[[], Mapping[str, int]], root: str = ""
    ) -> None:
        self._channel, self._chosen, self._requests, self._root = channel, chosen, requests, root
        self._descriptor: int | None = None
        self._nics: dict[str, tuple[str, list[int], list[str]]] = {}
        self._surveyed: float | None = None
        self._counted: tuple[float, dict[str, Counter[str]]] = (0.0, {})

    def tick(self, now: float) -> None:
        if self._surveyed is None or now - self._surveyed >= SURVEY_S:
            self._open(quietly=self._surveyed is not None)
            self._surveyed = now
            self._nics = self._survey() if self._descriptor is not None else {}
        if self._descriptor is None:
            return
        try:
            os.write(self._descriptor, self._report(now))
        except BlockingIOError:  # nobody on the host is listening
            pass
        except OSError:
            self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self, *, quietly: bool) -> None:
        if self._descriptor is None:
            try:
                self._descriptor = os.open(self._port(), os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
            except OSError as error:
                if not quietly:
                    log.info("Nothing is reported to the host until %s opens: %s", self._channel, error.strerror)

    def _port(self) -> str:
        """The named link is udev's, which not every guest has."""
        ports = "/sys/class/virtio-ports"
        named = (port for port in entries(ports) if read_text(f"{ports}/{port}/name") == f"{CHANNEL_NAME}\n")
        return next((f"/dev/{port}" for port in named), CHANNEL) if self._channel == CHANNEL else self._channel

    def _survey(self) -> dict[str, tuple[str, list[int], list[str]]]:
        """Each NIC's address as the host gave it, its interrupts, and the interfaces whose requests it may carry."""
        nics = {}
        for name in interface_names(self._chosen, self._root):
            directory = f"{self._root}{NET}/{name}"
            # A failover's master shares its standby's device, and a bond overwrites its slaves' addresses.
            if has_device(name, self._root) and not lowers(name, self._root):
                mac = read_text(f"{directory}/bonding_slave/perm_hwaddr") or read_text(f"{directory}/address") or ""
                nics[name] = mac.strip(), interface_irqs(name, self._root), self._uppers(name)
        return nics

    def _uppers(self, name: str) -> list[str]:
        return [name, *(step for upper in uppers(name, self._root) for step in self._uppers(upper))]

    def _report(self, now: float) -> bytes:
        (then, before), counts = self._counted, self._count()
        self._counted = now, counts
        rates = {
            mac: {key: round(max(count - before[mac][key], 0) / (now - then)) for key, count in nic.items()}
            for mac, nic in counts.items()
            if mac in before
        }
        busiest = sorted(rates, key=lambda mac: -rates[mac]["packets"])[:MAX_NICS]
        report = {"version": VERSION, "nics": [{"mac": mac, **rates[mac]} for mac in busiest]}
        return json.dumps(report, separators=(",", ":")).encode() + b"\n"

    def _count(self) -> dict[str, Counter[str]]:
        """By MAC address, which the two halves of a failover share."""
        totals = (read_text(f"{self._root}/proc/stat") or "").partition("\nintr ")[2].partition("\n")[0].split()[1:]
        requests, counts = dict(self._requests()), dict[str, Counter[str]]()
        for name, (mac, irqs, carriers) in self._nics.items():
            nic = counts.setdefault(mac, Counter())
            for unit in ("packets", "bytes"):
                paths = (f"{self._root}{NET}/{name}/statistics/{way}_{unit}" for way in ("rx", "tx"))
                nic[unit] += sum(read_int(path) or 0 for path in paths)
            nic["interrupts"] += sum(int(totals[irq]) for irq in irqs if irq < len(totals))
            nic["requests"] += sum(requests.pop(upper, 0) for upper in carriers)
        return counts
