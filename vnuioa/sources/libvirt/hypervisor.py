"""The connection to libvirt. Every call has a deadline, since libvirt can hang without exiting."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

from vnuioa.errors import Failure
from vnuioa.model.cpusets import CpuSet
from vnuioa.model.definition import EMULATOR, Definition, Interface
from vnuioa.model.reading import GuestState
from vnuioa.sources.deadlines import Deadlines, TimedOut
from vnuioa.sources.libvirt.domain_devices import device_xml
from vnuioa.sources.libvirt.domain_xml import PINS_NAMESPACE, parse_domain, pins_metadata
from vnuioa.sources.protocol import GuestGone

T = TypeVar("T")
DEADLINE_S = 10.0
GLANCE_S = 1.0
SLOW_DEADLINE_S = 600.0  # plugging a VF pins all of a guest's RAM
_EVENTS = ("LIFECYCLE", "TUNABLE", "METADATA_CHANGE", "DEVICE_ADDED", "DEVICE_REMOVED", "MIGRATION_ITERATION")


@cache
def bindings() -> Any:
    """libvirt-python, with its event loop running. That must start before any connection is made."""
    try:
        import libvirt
    except ImportError as error:
        raise Failure("libvirt's Python bindings are missing") from error
    libvirt.registerErrorHandler(lambda _context, _error: None, None)  # or it prints each error itself
    libvirt.virEventRegisterDefaultImpl()

    def dispatch() -> None:
        while True:
            libvirt.virEventRunDefaultImpl()

    threading.Thread(target=dispatch, name="libvirt events", daemon=True).start()
    return libvirt


class Hypervisor:
    def __init__(
        self,
        uri: str,
        on_change: Callable[[str | None], None] | None = None,
        on_call: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_change` gets a guest's UUID, or None if the connection closed. It must only take note.

        `on_call` runs in the caller's thread before each call, so a watchdog can tell slow from stuck.
        """
        self._uri, self._on_change, self._on_call = uri, on_change, on_call
        self._connection: Any = None
        self._callbacks: list[int] = []
        self._connecting = threading.Lock()
        self._deadlines = Deadlines()

    def active_uuids(self) -> list[str]:
        def listing(connection: Any) -> list[str]:
            domains = connection.listAllDomains(bindings().VIR_CONNECT_LIST_DOMAINS_ACTIVE)
            return [domain.UUIDString() for domain in domains]

        return self._call(None, listing)

    def definitions(self) -> list[Definition]:
        """Of the running guests, and of every defined guest as it would next start."""
        libvirt = bindings()

        def listing(connection: Any) -> list[str]:
            running = connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE)
            defined = connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_PERSISTENT)
            inactive = libvirt.VIR_DOMAIN_XML_INACTIVE
            return [domain.XMLDesc(0) for domain in running] + [domain.XMLDesc(inactive) for domain in defined]

        return [parse_domain(xml) for xml in self._call(None, listing)]

    def describe(self, uuid: str) -> tuple[Definition, GuestState]:
        state, xml = self.on_domain(uuid, lambda domain: (_state(domain), domain.XMLDesc(0)))
        return parse_domain(xml), state

    def is_at_work_on(self, uuid: str) -> bool:
        """Whether libvirt has a job on the guest. Asking needs none, and no answer counts as yes."""
        try:
            control = self.on_domain(uuid, lambda domain: domain.controlInfo()[0], GLANCE_S)
        except Failure:
            return True
        return bool(control != bindings().VIR_DOMAIN_CONTROL_OK)

    def block_stats(self, uuid: str, target: str) -> tuple[int, int, int]:
        """The requests that a guest has made of one disk, their bytes, and of those the written ones."""

        def ask(domain: Any) -> tuple[int, int, int]:
            # Waiting behind a monitor that is stuck would tie up one of libvirt's few workers.
            if domain.controlInfo()[0] != bindings().VIR_DOMAIN_CONTROL_OK:
                raise Failure("the guest's monitor is busy")
            reads, read, writes, written, _ = domain.blockStats(target)
            return reads + writes, read + written, written

        return self.on_domain(uuid, ask)

    def mark_pins(self, uuid: str, pins: dict[str, set[CpuSet]]) -> None:
        libvirt = bindings()
        arguments = (libvirt.VIR_DOMAIN_METADATA_ELEMENT, pins_metadata(pins), "vnuioa-pins", PINS_NAMESPACE)
        self.on_domain(uuid, lambda domain: domain.setMetadata(*arguments, libvirt.VIR_DOMAIN_AFFECT_LIVE))

    def pin(self, uuid: str, group: str, cpus: CpuSet) -> None:
        """Changes the running domain only."""
        live = bindings().VIR_DOMAIN_AFFECT_LIVE
        mask = tuple(cpu in cpus for cpu in range(max(cpus) + 1))
        index = int(re.sub(r"\D", "", group) or 0)
        if group == EMULATOR:
            self.on_domain(uuid, lambda domain: domain.pinEmulator(mask, live))
        elif group.startswith("vcpu"):
            self.on_domain(uuid, lambda domain: domain.pinVcpuFlags(index, mask, live))
        else:
            self.on_domain(uuid, lambda domain: domain.pinIOThread(index, mask, live))

    def describe_devices(self, uuid: str, interfaces: Sequence[Interface]) -> list[str]:
        """Each as it was defined: a VF from a pool is named by its network."""
        xml = self.on_domain(uuid, lambda domain: domain.XMLDesc(bindings().VIR_DOMAIN_XML_MIGRATABLE))
        return [device_xml(xml, interface) for interface in interfaces]

    def request_unplug(self, uuid: str, alias: str) -> None:
        """By alias, since a failover pair shares its MAC address. The guest complies in its own time."""
        live = bindings().VIR_DOMAIN_AFFECT_LIVE
        self.on_domain(uuid, lambda domain: domain.detachDeviceAlias(alias, live), SLOW_DEADLINE_S)

    def plug(self, uuid: str, device: str) -> None:
        live = bindings().VIR_DOMAIN_AFFECT_LIVE
        self.on_domain(uuid, lambda domain: domain.attachDeviceFlags(device, live), SLOW_DEADLINE_S)

    @contextmanager
    def unstarted_guest(self, xml: str) -> Iterator[None]:
        flags = bindings().VIR_DOMAIN_START_PAUSED | bindings().VIR_DOMAIN_START_AUTODESTROY
        domain = self._call(None, lambda connection: connection.createXML(xml, flags), SLOW_DEADLINE_S)
        try:
            yield
        finally:
            self._call(None, lambda _: domain.destroy(), SLOW_DEADLINE_S)

    def start_transient(self, xml: str) -> None:
        """libvirt destroys the guest when this connection closes, so it cannot outlive the process."""
        flags = bindings().VIR_DOMAIN_START_AUTODESTROY
        self._call(None, lambda connection: connection.createXML(xml, flags), SLOW_DEADLINE_S)

    def destroy(self, uuid: str) -> None:
        self.on_domain(uuid, lambda domain: domain.destroy(), SLOW_DEADLINE_S)

    def close(self) -> None:
        """A later call connects again."""

        def disconnect() -> None:
            with self._connecting:
                self._disconnect()

        with suppress(TimedOut):
            self._deadlines.call("close", DEADLINE_S, disconnect)

    def on_domain(self, uuid: str, function: Callable[[Any], T], seconds: float = DEADLINE_S) -> T:
        return self._call(uuid, lambda connection: function(connection.lookupByUUIDString(uuid)), seconds)

    def _call(self, uuid: str | None, function: Callable[[Any], T], seconds: float = DEADLINE_S) -> T:
        libvirt = bindings()
        self._on_call()
        try:
            return self._deadlines.call(uuid, seconds, lambda: function(self._connect()))
        except libvirt.libvirtError as error:
            if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN:
                raise GuestGone("the guest has stopped") from error
            if error.get_error_code() == libvirt.VIR_ERR_OPERATION_TIMEOUT:
                raise TimedOut(f"libvirt: {error}") from error
            raise Failure(f"libvirt: {str(error).strip()}") from error

    def _connect(self) -> Any:
        libvirt = bindings()
        with self._connecting:
            if self._connection is not None and self._connection.isAlive():
                return self._connection
            self._disconnect()
            try:
                connection = libvirt.open(self._uri)
            except libvirt.libvirtError as error:
                advice = "is it installed and running?" if os.geteuid() == 0 else "run this as root"
                raise Failure(f"cannot reach libvirt at {self._uri} ({error}); {advice}") from error
            self._connection, self._callbacks = connection, []
            if notify := self._on_change:
                with suppress(libvirt.libvirtError):  # in-process drivers have nothing to keep alive
                    connection.setKeepAlive(5, 3)
                    connection.registerCloseCallback(lambda *_: notify(None), None)
                for name in _EVENTS:
                    event = getattr(libvirt, f"VIR_DOMAIN_EVENT_ID_{name}")
                    self._callbacks.append(
                        connection.domainEventRegisterAny(None, event, lambda _, d, *__: notify(d.UUIDString()), None)
                    )
            return connection

    def _disconnect(self) -> None:
        """Callbacks hold a reference to their connection, which would otherwise never be freed."""
        connection, self._connection = self._connection, None
        if connection is not None:
            for callback in self._callbacks:
                with suppress(bindings().libvirtError):
                    connection.domainEventDeregisterAny(callback)
            for step in (connection.unregisterCloseCallback, connection.close):
                with suppress(bindings().libvirtError):
                    step()


def _state(domain: Any) -> GuestState:
    libvirt = bindings()
    state, reason = domain.state()
    if state == libvirt.VIR_DOMAIN_SHUTOFF:
        raise GuestGone("the guest has stopped")
    if state in (libvirt.VIR_DOMAIN_SHUTDOWN, libvirt.VIR_DOMAIN_CRASHED):
        return "stopping"
    if state == libvirt.VIR_DOMAIN_PAUSED:
        busy: dict[int, GuestState] = {
            libvirt.VIR_DOMAIN_PAUSED_STARTING_UP: "starting",
            libvirt.VIR_DOMAIN_PAUSED_SHUTTING_DOWN: "stopping",
            **dict.fromkeys((libvirt.VIR_DOMAIN_PAUSED_MIGRATION, libvirt.VIR_DOMAIN_PAUSED_POSTCOPY), "migrating"),
            libvirt.VIR_DOMAIN_PAUSED_POSTCOPY_FAILED: "migrating",
            **dict.fromkeys((libvirt.VIR_DOMAIN_PAUSED_SAVE, libvirt.VIR_DOMAIN_PAUSED_DUMP), "saving"),
            libvirt.VIR_DOMAIN_PAUSED_SNAPSHOT: "saving",
        }
        if reason in busy:
            return busy[reason]
    if state == libvirt.VIR_DOMAIN_RUNNING and reason == libvirt.VIR_DOMAIN_RUNNING_POSTCOPY:
        return "migrating"
    # Asking for the job would wait behind a monitor that is stuck, and tie up one of libvirt's few workers.
    control, _, waited_ms = domain.controlInfo()
    if control == libvirt.VIR_DOMAIN_CONTROL_OCCUPIED and waited_ms > 1000 * DEADLINE_S / 2:
        return "unresponsive"
    try:
        job = domain.jobStats()
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_OPERATION_UNSUPPORTED:
            return "migrating"  # libvirt's answer on the receiving side
        if error.get_error_code() != libvirt.VIR_ERR_NO_SUPPORT:
            raise
        job = {}
    if job.get("type", libvirt.VIR_DOMAIN_JOB_NONE) != libvirt.VIR_DOMAIN_JOB_NONE:
        moving = (libvirt.VIR_DOMAIN_JOB_OPERATION_MIGRATION_IN, libvirt.VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT)
        return "migrating" if job.get("operation") in moving else "saving"
    return "running" if state in (libvirt.VIR_DOMAIN_RUNNING, libvirt.VIR_DOMAIN_BLOCKED) else "paused"
