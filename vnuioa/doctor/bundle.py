"""The support bundle: what goes into it, and the host's topology and plan out of it again."""

import json
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from vnuioa import __version__
from vnuioa.doctor.facts import HostFacts, Look
from vnuioa.doctor.findings import Report
from vnuioa.doctor.secrets import public_uri
from vnuioa.doctor.sysfs_copy import copy_tree
from vnuioa.model.cpusets import ID_LIMIT
from vnuioa.model.plan import Plan
from vnuioa.model.settings import PolicyName, Settings
from vnuioa.model.topology import Topology
from vnuioa.planner.irqs import IrqLimits, after_pins, plan_irqs, with_irqs
from vnuioa.planner.placement.guests import make_plan
from vnuioa.store.archive import read_archive, unusable, write_archive

T = TypeVar("T")
FORMAT = 1
# A new setting stays out of bundles until it is named here, as it might be a secret.
PUBLIC_SETTINGS = (
    *("version", "mode", "policy", "io_threshold", "pin_via", "reserved_cpus", "include", "exclude", "rehome"),
    *("manage_irqs", "free_cache_s", "overload_percent", "memory_reserve_percent", "interval_s", "perf"),
    *("move_mib_per_s", "move_gib_per_hour", "settle_s", "single_call_max_mib", "history_mib"),
    *("metrics_file", "metrics_port", "acl", "uplinks", "nic_nodes", "state_dir", "runtime_dir"),
    *("regulate_disks", "batch", "disk_bounds", "disk_wait_ms", "hold_floor_mib_per_s", "hold_max_s"),
    "manage_l3",
)


class Manifest(Struct, frozen=True):
    format: int
    release: str = ""
    python: str = ""
    taken: float = 0.0  # seconds since the epoch


def write_bundle(path: str, facts: HostFacts, report: Report) -> None:
    """Without look.json if the guests could not be read: a host in that state needs support most."""
    settings = {key: getattr(facts.settings, key) for key in PUBLIC_SETTINGS}
    documents: dict[str, object] = {
        "manifest.json": Manifest(FORMAT, __version__, platform.python_version(), time.time()),
        "findings.json": report,
        "settings.json": settings | {"libvirt_uri": public_uri(facts.settings.libvirt_uri)},
        "topology.json": facts.topology,
    }
    if isinstance(facts.look, Look):
        documents["look.json"] = facts.look
    write_archive(path, copy_tree(facts.root) | {name: _encode(value) for name, value in documents.items()})


def _encode(value: object) -> bytes:
    # The standard encoder escapes all that is not ASCII, so these files are safe to print.
    return json.dumps(msgspec.to_builtins(value), indent=1).encode() + b"\n"


class Bundle:
    def __init__(self, path: str) -> None:
        self._path, self._files = path, read_archive(path)
        self.manifest = self._decode("manifest.json", Manifest)
        if self.manifest.format != FORMAT:
            raise unusable(path, f"it has format {self.manifest.format}, and this release reads format {FORMAT}")

    def topology(self) -> Topology:
        return self._decode("topology.json", Topology)

    def look(self) -> Look:
        look = self._decode("look.json", Look)
        if not all(0 < guest.definition.vcpus <= ID_LIMIT for guest in look.snapshot.guests):
            raise unusable(self._path, "a guest in it has an impossible number of vCPUs")
        return look

    def plan(self, policy: PolicyName | None = None) -> Plan:
        """Planned anew, by this release, from the bundled snapshot and settings."""
        look, settings = self.look(), self._decode("settings.json", Settings)
        settings = replace(settings, policy=policy or settings.policy)
        with self.distrusted():
            plan = make_plan(look.snapshot, settings, look.constraints)
            # The host's own targets also heed irqbalance and the journal, which are not bundled.
            if plan.vms == look.plan.vms or not settings.manage_irqs:
                return with_irqs(plan, look.plan.irqs)
            limits = IrqLimits(hands_off=look.constraints.hands_off)
            return with_irqs(plan, plan_irqs(after_pins(look.snapshot, plan), settings, limits))

    @contextmanager
    def distrusted(self) -> Iterator[None]:
        """A snapshot can have the right shape and still name a node or a NIC that it lacks."""
        try:
            yield
        except (LookupError, ValueError, TypeError, ArithmeticError, StopIteration) as error:
            raise unusable(self._path, f"its snapshot contradicts itself ({error!r})") from error

    def _decode(self, name: str, shape: type[T]) -> T:
        if name not in self._files:
            raise unusable(self._path, f"it has no {name}")
        try:
            return msgspec.json.decode(self._files[name], type=shape)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise unusable(self._path, f"{name}: {error}") from error
