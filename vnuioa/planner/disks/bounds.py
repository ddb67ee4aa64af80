"""Learns a drive's bound from its waiting time."""

from vnuioa.model.disks import Bound, DriveLoad

CALM_WAITS = 5  # a wait this many times the calmest is a queue
LEAST_WAIT_MS = 2.0
SOLID_STATE_WAIT_MS, ROTATING_WAIT_MS = 20.0, 50.0  # a queue whatever the calmest was, which may never have been seen
LEAST_REQUESTS_PER_S = 5  # the kernel counts whole milliseconds, and one request proves nothing
FORGETTING = 1.001  # each second, so that one lucky second does not set the bound for good
BUSY = 0.95  # above HEADROOM, or a drive at its bound would still seem saturated, and the bound would sink
HEADROOM = 0.9  # of the throughput at saturation
QUEUE = 1.5  # requests in flight; with fewer, a long wait is only a large request being served
MEMORY = 0.5  # the part of a rise in capacity that is still doubted a second later
TOLERANCE = 1.05  # a throttle is not exact within one timeslice


class BoundLearner:
    def __init__(self, wait_ms: float | None, calmest_ms: float | None = None, capacity: float | None = None) -> None:
        self._wait_ms, self.calmest_ms, self.capacity = wait_ms, calmest_ms, capacity

    def observe(self, load: DriveLoad, configured: float | None, seconds: float = 1, *, holding: bool = False) -> Bound:
        wait_ms = self._wait_ms or self._learn_wait(load, seconds)
        queue = (load.wait_ms or 0) * load.requests_per_s / 1000
        saturated = load.busy >= BUSY and queue > QUEUE and (load.wait_ms or 0) > wait_ms
        if configured:
            return Bound(wait_ms, configured, True, load.bytes_per_s > TOLERANCE * configured)
        known, seen = self.capacity or load.bytes_per_s, load.bytes_per_s
        # A drive can pass its capacity for a moment, on its cache or when a throttle lets a backlog go.
        if saturated or (seen > known and not holding):
            self.capacity = min(seen, seen + MEMORY**seconds * (known - seen))
        return Bound(wait_ms, HEADROOM * self.capacity if self.capacity else None, False, saturated)

    def _learn_wait(self, load: DriveLoad, seconds: float) -> float:
        if load.wait_ms is not None and load.requests_per_s >= LEAST_REQUESTS_PER_S:
            seen = max(load.wait_ms, LEAST_WAIT_MS / CALM_WAITS)  # a wait of 0 could never be forgotten
            self.calmest_ms = min(seen, FORGETTING ** min(seconds, 3600) * (self.calmest_ms or seen))
        ceiling = ROTATING_WAIT_MS if load.drive.rotational else SOLID_STATE_WAIT_MS
        return ceiling if self.calmest_ms is None else min(CALM_WAITS * self.calmest_ms, ceiling)
