"""What each guest is like when it runs, remembered across its starts and the host's reboots."""

import math
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from vnuioa.model.definition import Binding, Definition
from vnuioa.model.snapshot import REMEMBERED, Device, Guest, Link

MEMORY_S = 24 * 3600.0  # the span of the means: a whole day, so that neither the night nor the shutdown decides
STORM_S = 1800.0  # by then, a guest that has not followed the first one after a reboot is not coming


class UsualRate(Struct, frozen=True):
    node: int | None
    events_per_s: float | None  # None if it is passed through, and the host has never seen its traffic

    @property
    def rank(self) -> float:
        return math.inf if self.events_per_s is None else self.events_per_s


class Profile(Struct, frozen=True):
    name: str
    boot_id: str  # in which it last ran
    seen_at: float  # seconds since the epoch
    watched_s: float
    vcpus: int
    memory_mib: int
    hugepage_kib: int | None
    memory_pinned: bool
    cpu_load: float
    traffic: dict[str, UsualRate]  # by device

    def is_busy(self, threshold: float) -> bool:
        return sum(each.rank for each in self.traffic.values()) > threshold

    def as_definition(self, uuid: str) -> Definition:
        return Definition(self.name, uuid, self.vcpus, self.memory_mib, None, self.hugepage_kib, self.memory_pinned)

    def as_bound(self, uuid: str) -> Definition:
        """As if its memory were bound to its busiest device's node."""
        node = max(self.traffic.values(), key=lambda each: each.rank).node
        bindings = () if node is None else (Binding(frozenset({node}), self.memory_mib),)
        return replace(self.as_definition(uuid), bindings=bindings)

    def as_starting(self, uuid: str) -> Guest:
        links = tuple(Link(device, "vf") for device in self.traffic)
        return self.recall(Guest(uuid, self.as_definition(uuid), "starting", links=links))

    def recall(self, guest: Guest) -> Guest:
        """The starting guest with its past load and rates. The rate through a device that is new to it is unknown."""
        devices = [link.device for link in guest.links]

        def recalled(link: Link) -> Link:
            if (usual := self.traffic.get(link.device or "")) is None:
                return link
            rate = usual.events_per_s and usual.events_per_s / devices.count(link.device)
            return replace(link, events_per_s=rate, source=REMEMBERED)

        load = min(self.cpu_load, guest.definition.vcpus)
        return replace(guest, cpu_load=load, links=tuple(map(recalled, guest.links)))


def updated(
    old: Profile | None, guest: Guest, devices: Mapping[str, Device], seconds: float, boot_id: str, now: float
) -> Profile:
    """With a sample that stands for so many seconds."""
    watched_s = min((old.watched_s if old else 0) + seconds, MEMORY_S)

    def mean(before: float | None, sample: float) -> float:
        return round(sample if before is None else before + (sample - before) * min(seconds / watched_s, 1), 8)

    rates: dict[str, float] = {}
    for link in guest.links:
        if link.device and link.events_per_s is not None:
            rates[link.device] = rates.get(link.device, 0) + link.events_per_s
    past = {name: each.events_per_s for name, each in old.traffic.items()} if old else {}
    traffic = {}
    for name, passed in ((link.device, link.attach != "virtio") for link in guest.links if link.device):
        if name in rates or past.get(name) is not None:
            traffic[name] = UsualRate(devices[name].node, mean(past.get(name), rates.get(name, 0)))
        elif passed:
            traffic[name] = UsualRate(devices[name].node, None)
    definition = guest.definition
    return Profile(
        name=guest.name,
        boot_id=boot_id,
        seen_at=now,
        watched_s=watched_s,
        vcpus=definition.vcpus,
        memory_mib=definition.memory_mib,
        hugepage_kib=definition.hugepage_kib,
        memory_pinned=definition.memory_pinned,
        cpu_load=mean(old.cpu_load if old else None, guest.load),
        traffic=traffic,
    )
