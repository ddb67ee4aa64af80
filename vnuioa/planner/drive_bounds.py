"""Learns a drive's bound from its waiting time."""

from vnuioa.model.disks import Bound, DriveLoad

CALM_WAITS = 5  # a wait this many times the calmest is a queue
LEAST_WAIT_MS = 2.0
SOLID_STATE_WAIT_MS, ROTATING_WAIT_MS = 20.0, 50.0  # a queue whatever the calmest was, which may never have been seen
LEAST_REQUESTS_PER_S = 5  # the kernel counts whole milliseconds, and one request proves nothing
FORGETTING = 1.001  # each timeslice, so that one lucky second does not set the bound for good
BUSY = 0.95  # above HEADROOM, or a drive at its bound would still seem saturated, and the bound would sink
HEADROOM = 0.9  # of the throughput at saturation
MEMORY = 0.5  # the weight of the earlier timeslices of one spell of saturation
TOLERANCE = 1.05  # a throttle is not exact within one timeslice


class BoundLearner:
    def __init__(self, wait_ms: float | None) -> None:
        self._wait_ms = wait_ms
        self._calmest_ms: float | None = None
        self._capacity: float | None = None

    def observe(self, load: DriveLoad, configured: float | None) -> Bound:
        wait_ms = self._wait_ms or self._learn_wait(load)
        saturated = load.busy >= BUSY and (load.wait_ms or 0) > wait_ms
        if configured:
            return Bound(wait_ms, configured, True, load.bytes_per_s > TOLERANCE * configured)
        if saturated and self._capacity:
            self._capacity = MEMORY * self._capacity + (1 - MEMORY) * load.bytes_per_s
        elif saturated or (self._capacity and load.bytes_per_s > self._capacity):
            self._capacity = load.bytes_per_s
        return Bound(wait_ms, HEADROOM * self._capacity if self._capacity else None, False, saturated)

    def _learn_wait(self, load: DriveLoad) -> float:
        if load.wait_ms is not None and load.requests_per_s >= LEAST_REQUESTS_PER_S:
            self._calmest_ms = min(load.wait_ms, FORGETTING * (self._calmest_ms or load.wait_ms))
        ceiling = ROTATING_WAIT_MS if load.drive.rotational else SOLID_STATE_WAIT_MS
        return ceiling if self._calmest_ms is None else min(max(CALM_WAITS * self._calmest_ms, LEAST_WAIT_MS), ceiling)
