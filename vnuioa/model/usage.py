"""How much I/O each guest did over a stretch of time, and how much of it from afar."""

from msgspec import Struct

from vnuioa.model.affinity import remote_events_per_s
from vnuioa.model.definition import Tenancy
from vnuioa.model.plan import Plan
from vnuioa.model.snapshot import Snapshot


class GuestUsage(Struct, omit_defaults=True):
    name: str
    tenancy: Tenancy | None = None
    operator_pinned: bool = False
    memory_pinned: bool = False
    seconds: float = 0.0
    blind_s: float = 0.0  # when no counter saw its traffic
    intensive_s: float = 0.0
    events: float = 0.0
    untraced_events: float = 0.0  # through a NIC, or on a node, that is not known
    remote_events: float = 0.0
    intensive_remote_events: float = 0.0  # of those, the ones while it was I/O-intensive
    avoidable_events: float = 0.0  # of those too, the ones that the plan would have made local
    change: str = ""  # the reason for the latest action that was planned for it
    reason: str = ""  # the latest, while it did remote I/O

    def add(self, later: "GuestUsage") -> None:
        for field in self.__struct_fields__:
            old, new = getattr(self, field), getattr(later, field)
            setattr(self, field, old + new if isinstance(new, float) else new if new != "" else old)


class Usage(Struct):
    seconds: float = 0.0
    modes: set[str] = set()
    guests: dict[str, GuestUsage] = {}  # by UUID

    def add(self, later: "Usage") -> None:
        self.seconds += later.seconds
        self.modes |= later.modes
        for uuid, usage in later.guests.items():
            self.guests.setdefault(uuid, GuestUsage(usage.name)).add(usage)

    def observe(self, snapshot: Snapshot, plan: Plan, seconds: float) -> None:
        """Takes the snapshot's rates to have held for this long."""
        self.seconds += seconds
        targets, changing = {vm.uuid: vm for vm in plan.vms}, plan.pending()
        for guest in snapshot.guests:
            usage = self.guests.get(guest.uuid) or self.guests.setdefault(guest.uuid, GuestUsage(guest.name))
            definition, target = guest.definition, targets.get(guest.uuid)
            usage.tenancy, usage.operator_pinned = definition.tenancy, definition.operator_pinned
            usage.memory_pinned = definition.memory_pinned
            usage.seconds += seconds
            usage.blind_s += seconds * any(link.events_per_s is None for link in guest.links if not link.gpu)
            for link in guest.links:
                usage.events += (link.events_per_s or 0) * seconds
                if link.device is None or snapshot.devices[link.device].node is None:
                    usage.untraced_events += (link.events_per_s or 0) * seconds
            remote = remote_events_per_s(guest, snapshot.devices) or 0
            usage.remote_events += remote * seconds
            if target is None:
                continue
            usage.intensive_s += seconds * target.io_intensive
            usage.intensive_remote_events += remote * seconds * target.io_intensive
            usage.reason = target.reason if remote else usage.reason
            if guest.uuid in changing:
                usage.change = target.reason
                planned = remote_events_per_s(
                    guest, snapshot.devices, (dict.fromkeys(target.cpu_nodes, 1), target.memory_mib)
                )
                usage.avoidable_events += max(remote - (planned or 0), 0) * seconds * target.io_intensive
