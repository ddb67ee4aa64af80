"""Notices from packet counters alone that some guest's network traffic has risen."""

from collections.abc import Hashable, Mapping

MEMORY_S = 30.0
LASTING_READINGS = 4  # by then the full ticks have seen a rise, and it is the new normal


class TrafficRise:
    """A fall can wait for the next full tick, since it puts no guest in a worse place."""

    def __init__(self) -> None:
        self._counts: Mapping[Hashable, float] = {}
        self._counted_at = 0.0
        self._usual: dict[Hashable, float] = {}
        self._risen: dict[Hashable, int] = {}  # for how many readings in a row

    def update(self, counts: Mapping[Hashable, float], now: float, io_threshold: float) -> bool:
        """Takes in the packets that each link has carried so far. Returns whether any link's rate has doubled."""
        before, seconds = self._counts, max(now - self._counted_at, 1e-3)
        usual_before, risen_before = self._usual, self._risen
        self._counts, self._counted_at, self._usual, self._risen = counts, now, {}, {}
        weight = min(seconds / MEMORY_S, 1)
        for key in counts.keys() & before.keys():
            rate = max(counts[key] - before[key], 0) / seconds
            usual = usual_before.get(key, rate)
            if rate > 2 * usual + io_threshold / 2:
                self._risen[key] = risen_before.get(key, 0) + 1
                self._usual[key] = rate if self._risen[key] >= LASTING_READINGS else usual
            else:
                self._usual[key] = usual + (rate - usual) * weight
        return bool(self._risen)
