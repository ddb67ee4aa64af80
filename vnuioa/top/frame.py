"""What the view shows at one moment, and the short memory that a lone state lacks."""

from collections.abc import Sequence
from typing import NamedTuple

from vnuioa.model.plan import Outcome
from vnuioa.store.state import State

TREND_POINTS = 30
BUSY_BYTES_PER_S, BUSY_SHARE = 1 << 20, 0.1  # below both, a drive carries only the trickle of logs
LATE_S = 5.0  # past its interval


class TimedOutcome(NamedTuple):
    time: float | None  # None if it was done before top started
    outcome: Outcome


class Frame(NamedTuple):
    origin: str
    state: State | None = None
    trends: dict[str, tuple[float | None, ...]] = {}  # I/O rates by UUID, oldest first
    outcomes: tuple[TimedOutcome, ...] = ()
    acting: bool = True  # whether anything carries the plan out
    live: bool = False  # so it can go stale
    trouble: str = ""
    busy_drives: frozenset[str] = frozenset()  # lately, so that their lines do not flicker

    def stale_s(self, now: float) -> float | None:
        if not (self.live and self.state):
            return None
        age = now - self.state.written
        return age if age > self.state.interval_s + LATE_S else None


class Trail:
    """Follows successive states, for each guest's trend and the time of each action."""

    def __init__(self) -> None:
        self._last: State | None = None
        self._trends: dict[str, tuple[float | None, ...]] = {}
        self._outcomes: tuple[TimedOutcome, ...] = ()
        self._calm: dict[str, int] = {}  # the states since each drive was last busy

    def frame(self, origin: str, state: State, *, acting: bool, live: bool) -> Frame:
        if self._last is None or state.written != self._last.written:
            self._trends = {
                guest.uuid: (*self._trends.get(guest.uuid, ())[1 - TREND_POINTS :], guest.events_per_s)
                for guest in state.snapshot.guests
            }
            self._outcomes = self._dated(state.recent, state.written if self._last else None)
            self._calm = self._calm_after(state)
            self._last = state
        busy = frozenset(name for name in state.snapshot.drives if self._calm.get(name, TREND_POINTS) < TREND_POINTS)
        return Frame(origin, state, self._trends, self._outcomes, acting, live, busy_drives=busy)

    def _calm_after(self, state: State) -> dict[str, int]:
        held = {hold.drive for hold in state.regulation.holds}
        return {
            name: 0
            if name in held or load.bytes_per_s >= BUSY_BYTES_PER_S or load.busy >= BUSY_SHARE
            else self._calm.get(name, TREND_POINTS) + 1
            for name, load in state.snapshot.drives.items()
        }

    def _dated(self, recent: Sequence[Outcome], now: float | None) -> tuple[TimedOutcome, ...]:
        """The daemon's list slides: it begins with some tail of the last one, and the rest is new."""
        kept = self._outcomes
        while [timed.outcome for timed in kept] != list(recent[: len(kept)]):
            kept = kept[1:]
        return (*kept, *(TimedOutcome(now, outcome) for outcome in recent[len(kept) :]))
