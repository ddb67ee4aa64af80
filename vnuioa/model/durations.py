"""Durations that are watched tick by tick."""

JITTER_S = 0.25  # a tick that comes a little soon must not put anything off until the next


def lasted(seconds: float, wanted_s: float) -> bool:
    return seconds >= wanted_s - JITTER_S


class Period:
    """Due at first, and then once in each stretch of so many seconds."""

    def __init__(self, seconds: float, phase_s: float = 0) -> None:
        self._seconds, self._phase_s = seconds, phase_s
        self._turn: float | None = None

    def is_due(self, now: float) -> bool:
        last, self._turn = self._turn, (now + self._phase_s) // self._seconds
        return self._turn != last
