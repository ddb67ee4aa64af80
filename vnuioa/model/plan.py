"""Where every guest should be, why, and the ordered actions that lead there."""

from typing import Literal

from msgspec import Struct

from vnuioa.model.affinity import Affinities
from vnuioa.model.cpusets import NO_CPUS, CpuSet, union
from vnuioa.model.disks import Regulation
from vnuioa.model.irqs import IrqLimits
from vnuioa.model.rules import RuleResult
from vnuioa.model.snapshot import Guest
from vnuioa.model.wrong_pins import WrongPins

ActionKind = Literal["release_hold", "hold", "release", "pin", "migrate_memory", "place", "rehome", "pin_irqs"]
HOLD_KINDS = ("hold", "release_hold")


class CpuTarget(Struct, frozen=True):
    """A CPU set for each group of threads."""

    default: CpuSet = NO_CPUS
    groups: dict[str, CpuSet] = {}

    def of(self, group: str) -> CpuSet:
        return self.groups.get(group, self.default)

    @property
    def every(self) -> CpuSet:
        return union((self.default, *self.groups.values()))


class Placement(Struct, frozen=True):
    """Where a guest is, or might be."""

    cpu_nodes: tuple[int, ...]
    memory_mib: dict[int, int]
    untouched: bool = False  # its threads stay exactly as they are
    cpus: CpuTarget = CpuTarget()  # a policy leaves this empty for all that its nodes offer
    cell_nodes: tuple[int, ...] = ()  # the node of each of the guest's own cells, if it has several
    hot_only: bool = False  # only its hot memory comes to its vCPUs' node

    def shuffles(self, guest: Guest) -> bool:
        """Whether its cells change nodes, even if each node's total does not."""
        return bool(self.cell_nodes) and not guest.is_new and self.cell_nodes != guest.cell_homes

    def moves(self, guest: Guest) -> bool:
        return self.memory_mib != guest.own_memory or self.shuffles(guest)


class GuestPlan(Placement, frozen=True, kw_only=True):
    """A guest's target, and why."""

    name: str
    uuid: str
    io_intensive: bool
    now: Affinities
    reason: str
    managed: bool = True  # False if it is left alone
    cpu_shortage: str = ""  # why no placement would leave it enough CPUs
    squeezed: bool = False  # it has too few now, so any placement of ours is taken back
    rules: tuple[RuleResult, ...] = ()
    wrong_pins: WrongPins | None = None
    cpu_load: float | None = None  # as the plan took it to be
    cpu_peak: float | None = None
    reach: str = ""  # all the CPUs that it may spill to
    dedicated: bool = False  # no other guest of ours runs on its CPUs


class IrqTarget(Struct, frozen=True):
    """For the queues of one NIC, or the VFs of one guest. An interrupt that it does not name is not ours."""

    name: str
    uuid: str  # empty for a NIC
    reason: str = ""
    warn: bool = False  # the reason is one that the operator should hear
    allowed: str = ""  # the CPUs that would do
    cpus: dict[int, str] = {}  # by interrupt
    moves: tuple[int, ...] = ()  # those that are not there yet
    untouched: tuple[int, ...] = ()  # neither moved nor given back for now


class Action(Struct, frozen=True, omit_defaults=True):
    kind: ActionKind
    vm: str  # empty, like the UUID, if it concerns a device
    uuid: str
    device: str | None = None
    revert: bool = False  # it takes back a move that did harm


class Plan(Struct, frozen=True):
    policy: str
    vms: tuple[GuestPlan, ...]
    actions: tuple[Action, ...]
    irqs: tuple[IrqTarget, ...] = ()
    regulation: Regulation = Regulation()
    byte_limits: dict[str, dict[str, int]] = {}  # of each guest that is to be throttled, by io.max's keys

    def pending(self) -> dict[str, set[ActionKind]]:
        """What is left to do for each guest's placement. Holds come and go with every burst, and do not count."""
        kinds: dict[str, set[ActionKind]] = {}
        for action in self.actions:
            if action.kind not in HOLD_KINDS:
                kinds.setdefault(action.uuid, set()).add(action.kind)
        return kinds

    def target(self, uuid: str) -> GuestPlan | None:
        return next((target for target in self.vms if target.uuid == uuid), None)


class Revert(Struct, frozen=True):
    """The way back from a move that did harm."""

    back: Placement
    kinds: tuple[ActionKind, ...]  # what is left to do


class Constraints(Struct, frozen=True):
    """What the past asks of the next plan. Guests are named by UUID, and each text is a reason."""

    hands_off: dict[str, str] = {}
    keep_memory: dict[str, str] = {}
    tolerance: float = 0.0  # how far past the overload mark a node may stay, as a share of the node
    reverts: dict[str, Revert] = {}
    irqs: IrqLimits = IrqLimits()
    regulation: Regulation = Regulation()  # the last plan's
    spared: frozenset[str] = frozenset()  # not to be held back for now


class Outcome(Struct, frozen=True):
    """What an action really did."""

    kind: str
    vm: str
    uuid: str
    ok: bool
    detail: str
    moved_mib: int = 0
    shared_mib: int = 0  # left in place because another process maps it too
    interrupted: bool = False  # cut short by us or by the guest's life cycle, so worth trying again
    partial: bool = False  # interrupted only because the rest must wait for room
    reason: str = ""  # why it was done
    reverted: bool = False  # of a check: the move did harm, so the guest goes back
