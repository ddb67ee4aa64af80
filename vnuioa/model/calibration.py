"""What `calibrate` measured: how long a read from a NIC takes from each node."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

CONFIDENCE = 0.95
LEAST_DIFFERENCE = 0.02  # of a read's time; with enough repeats even two cores of one node differ


class Latency(Struct, frozen=True):
    """In nanoseconds. A margin is half of a confidence interval."""

    ns: float
    margin_ns: float
    extra_ns: float  # over the NIC's own node
    extra_margin_ns: float
    distinct: bool  # whether that is more than noise


class Calibration(Struct, frozen=True):
    name: str
    measured_at: float  # seconds since the epoch
    rounds: int
    home: int | None  # None if neither the firmware nor the measurement names a node
    nodes: dict[int, Latency]

    @property
    def tells(self) -> bool:
        return self.home is not None and any(latency.distinct for latency in self.nodes.values())


def summarise(name: str, now: float, rounds: Mapping[int, Sequence[float]], node: int | None) -> Calibration:
    """`rounds` holds each node's times, taken in turn, so that a round's drift cancels in its differences."""
    from vnuioa.model.confidence import mean_interval

    own = {key: mean_interval(times, CONFIDENCE) for key, times in rounds.items()}
    fastest = min(own, key=lambda key: own[key].mean)
    # Whichever node comes out fastest, every pair has had its chance to differ by luck.
    confidence = 1 - (1 - CONFIDENCE) / max(len(rounds) * (len(rounds) - 1) // 2, 1)

    def against(base: int, key: int) -> Latency:
        extra = mean_interval([slow - quick for slow, quick in zip(rounds[key], rounds[base], strict=True)], confidence)
        distinct = extra.excludes_zero and extra.mean > LEAST_DIFFERENCE * own[base].mean
        return Latency(own[key].mean, own[key].half_width or 0, extra.mean, extra.half_width or 0, distinct)

    believed = node is not None and (node not in rounds or not against(fastest, node).distinct)
    base = node if believed and node is not None and node in rounds else fastest
    nodes = {key: against(base, key) for key in sorted(rounds)}
    home = node if believed else fastest if any(latency.distinct for latency in nodes.values()) else None
    return Calibration(name, now, len(rounds[fastest]), home, nodes)
