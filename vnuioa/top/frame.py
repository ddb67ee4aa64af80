"""What the view shows at one moment, and the short memory that a lone state lacks."""

from collections.abc import Sequence
from typing import NamedTuple

from vnuioa.managers.published import State
from vnuioa.model.plan import Outcome

TREND_POINTS = 30
LATE_S = 5.0  # past its interval


class Deed(NamedTuple):
    time: float | None  # None if it was done before top started
    outcome: Outcome


class Frame(NamedTuple):
    origin: str
    state: State | None = None
    trends: dict[str, tuple[float | None, ...]] = {}  # I/O rates by UUID, oldest first
    deeds: tuple[Deed, ...] = ()
    acting: bool = True  # whether anything carries the plan out
    live: bool = False  # so it can go stale
    trouble: str = ""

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
        self._deeds: tuple[Deed, ...] = ()

    def frame(self, origin: str, state: State, *, acting: bool, live: bool) -> Frame:
        if self._last is None or state.written != self._last.written:
            self._trends = {
                guest.uuid: (*self._trends.get(guest.uuid, ())[1 - TREND_POINTS :], guest.events_per_s)
                for guest in state.snapshot.guests
            }
            self._deeds = self._dated(state.recent, state.written if self._last else None)
            self._last = state
        return Frame(origin, state, self._trends, self._deeds, acting, live)

    def _dated(self, recent: Sequence[Outcome], now: float | None) -> tuple[Deed, ...]:
        """The daemon's list slides: it begins with some tail of the last one, and the rest is new."""
        kept = self._deeds
        while [deed.outcome for deed in kept] != list(recent[: len(kept)]):
            kept = kept[1:]
        return (*kept, *(Deed(now, outcome) for outcome in recent[len(kept) :]))
