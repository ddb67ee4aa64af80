"""What the loop needs from a host, real or simulated."""

from collections.abc import Collection, Mapping
from typing import Protocol

from vnuioa.model.disks import Regulation
from vnuioa.model.plan import GuestPlan, IrqTarget, Outcome
from vnuioa.model.reading import Reading
from vnuioa.model.snapshot import Guest, Snapshot

REHOMING = "it is being rehomed"


class Move(Protocol):
    def poll(self) -> Outcome | None:
        """None while the move is under way."""

    def abort(self, why: str) -> Outcome: ...


class Host(Protocol):
    def now(self) -> float: ...

    def sleep(self, seconds: float) -> None: ...

    def read(self) -> Reading: ...

    def paused(self, snapshot: Snapshot) -> dict[str, str]:
        """The reason, by UUID, for each guest that the operator has switched off or that a hold of ours is on."""

    def pin(self, guest: Guest, target: GuestPlan) -> Outcome: ...

    def move(self, guest: Guest, target: GuestPlan, *, partly: bool) -> Move | Outcome:
        """Starts moving memory, or says why not."""

    def rehome(self, guest: Guest) -> Move | Outcome:
        """Starts moving a guest whose VF must come out for that."""

    def tend_irqs(
        self, snapshot: Snapshot, paused: Mapping[str, str], *, act: bool
    ) -> tuple[tuple[IrqTarget, ...], list[Outcome]]:
        """Where interrupts should be, and with `act` what was done to put them there."""

    def regulate(self, snapshot: Snapshot, paused: Mapping[str, str], *, act: bool) -> tuple[Regulation, list[Outcome]]:
        """Who should be held back from a saturated drive, and with `act` what was done about it."""

    def release_holds(self) -> list[Outcome]:
        """Lets go of every guest that this process holds back."""

    def tidy(self, snapshot: Snapshot, squeezed: Collection[str]) -> list[Outcome]:
        """Lets go of guests that have gone or are no longer ours, and of these, which have too few CPUs."""
