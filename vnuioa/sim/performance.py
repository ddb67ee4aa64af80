"""How much work guests get done in a given placement. It shares nothing with the planner's cost, which it judges.

docs/benchmarks.md gives the source of each figure, and says which are assumptions.
"""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from vnuioa.model.cpusets import CpuSet
from vnuioa.model.topology import Topology
from vnuioa.sim.scheduler import Slice, run_on_masks

# A guest two hops from its NIC against one beside it, at line rate, in the paper.
PAPER_GAINS = {10: 0.03, 40: 0.351}
PAPER_HOPS = 2
# Ice Lake's memory latency in ns at each bandwidth in GB/s.
LOADED_LATENCY = ((0, 91), (173, 110), (298, 151), (353, 261))


def _fit_to_paper() -> tuple[float, float]:
    """Solves gain = hops * (delay + (hops * gbps / link) ** 2) at both speeds, for the delay and the link."""
    (slow, slow_gain), (fast, fast_gain) = PAPER_GAINS.items()
    curvature = (fast_gain - slow_gain) / (PAPER_HOPS**3 * (fast**2 - slow**2))
    return slow_gain / PAPER_HOPS - curvature * (PAPER_HOPS * slow) ** 2, curvature**-0.5


class Parameters(NamedTuple):
    hop_delay: float = _fit_to_paper()[0]  # added to a packet's cost by each hop, on an idle interconnect
    interconnect_gbps: float = _fit_to_paper()[1]  # the traffic times hops at which each hop costs a whole packet more
    remote_penalty: float = 140.4 / 87.6 - 1  # memory latency added by one hop: Cascade Lake
    core_bandwidth: float = 112.8 / 28  # GB/s of its node's memory per core: the same
    remote_bandwidth: float = 34.3 / 112.8  # as a share of local: the same
    stall_share: float = 0.3  # of a guest's time that is spent waiting for local memory
    cpu_traffic: float = 1.1  # GB/s that a busy CPU draws from memory: fitted to the 42% that vDARM gains on 8 nodes
    sibling_yield: float = 0.3  # what a core's second thread adds
    queueing: float = 0.1  # the work lost to scheduling delay on CPUs that are exactly full
    moving_loss: float = 0.1  # of a guest's work, while its pages move


class GuestDemand(NamedTuple):
    demand: float  # CPUs
    cpus: CpuSet
    memory: dict[int, float]  # shares
    traffic: tuple[tuple[int, float], ...] = ()  # each device's node, and the Gb/s through it
    moving_gb_per_s: float = 0.0
    own_cells: bool = False


class Throughput(NamedTuple):
    done: float  # CPUs' worth of work
    demanded: float
    local_gbps: float  # to memory on the NIC's node
    total_gbps: float


def _by_node(slices: list[Slice]) -> dict[int, float]:
    time: dict[int, float] = defaultdict(float)
    for node, share, _ in slices:
        time[node] += share
    return time


def _loaded(use: float) -> float:
    """Latency relative to idle, at this share of the peak bandwidth."""
    (_, idle), (peak, worst) = LOADED_LATENCY[0], LOADED_LATENCY[-1]
    for (low, quick), (high, slow) in pairwise(LOADED_LATENCY):
        if use * peak <= high:
            return (quick + (slow - quick) * (use * peak - low) / (high - low)) / idle
    return worst / idle * use


def _accesses(guest: GuestDemand, time: dict[int, float]) -> list[tuple[int, int, float]]:
    """The share of the guest's accesses from each node to each node."""
    spread = [(here, there, t * m) for here, t in time.items() for there, m in guest.memory.items()]
    if not guest.own_cells:
        return spread
    # A guest that sees its cells keeps nine accesses in ten within one.
    return [(node, node, 0.9 * t) for node, t in time.items()] + [(a, b, 0.1 * share) for a, b, share in spread]


def throughput(topology: Topology, guests: list[GuestDemand], model: Parameters) -> Throughput:
    def hops(first: int, second: int) -> float:
        """The firmware gives 21 for one hop between sockets and 31 for two, and less within a socket."""
        distance = topology.distance(first, second)
        return max(distance - 10, 0) / 11 if distance <= 21 else (distance - 11) / 10

    served = run_on_masks(topology, [(guest.demand, guest.cpus) for guest in guests], model.sibling_yield)
    times = list(map(_by_node, served))
    accesses = [_accesses(guest, time) for guest, time in zip(guests, times, strict=True)]
    drawn: dict[int, float] = defaultdict(float)  # GB/s from each node's memory
    crossing: dict[int, float] = defaultdict(float)  # of that, for another socket
    dma: dict[int, float] = defaultdict(float)  # Gb/s times hops, from each node's NICs
    for guest, slices, rows in zip(guests, served, accesses, strict=True):
        running = guest.demand * sum(part.share / max(part.use, 1) for part in slices)
        for here, there, share in rows:
            amount = share * (running * model.cpu_traffic + 2 * guest.moving_gb_per_s)
            drawn[there] += amount
            crossing[there] += amount * min(hops(here, there), 1) + share * guest.moving_gb_per_s
        for home, gbps in guest.traffic:
            dma[home] += gbps * sum(share * hops(home, node) for node, share in guest.memory.items())
    cores = {node: max(sum(core <= topology.node_by_id[node].cpus for core in topology.cores), 1) for node in drawn}
    near = {node: _loaded(drawn[node] / (model.core_bandwidth * cores[node])) for node in drawn}
    far = {
        n: max(near[n], _loaded(crossing[n] / (model.core_bandwidth * cores[n] * model.remote_bandwidth)))
        for n in drawn
    }

    done = local_gbps = 0.0
    for guest, slices, time, rows in zip(guests, served, times, accesses, strict=True):
        latency = sum(
            share * (near[there] if here == there else far[there] * (1 + model.remote_penalty * hops(here, there)))
            for here, there, share in rows
        )
        speed = 1 / (1 - model.stall_share + model.stall_share * latency)
        # Delay sets in near the 80% at which the paper saw performance begin to fall.
        speed *= sum(share / max(use, 1) / (1 + model.queueing * min(use, 1) ** 8) for _, share, use in slices)
        gbps = sum(amount for _, amount in guest.traffic)
        for home, amount in guest.traffic:
            away = sum(share * hops(home, node) for part in (time, guest.memory) for node, share in part.items()) / 2
            speed /= 1 + amount / gbps * away * (model.hop_delay + (dma[home] / model.interconnect_gbps) ** 2)
            local_gbps += amount * guest.memory.get(home, 0)
        done += guest.demand * speed * (1 - model.moving_loss if guest.moving_gb_per_s else 1)
    total_gbps = sum(amount for guest in guests for _, amount in guest.traffic)
    return Throughput(done, sum(guest.demand for guest in guests), local_gbps, total_gbps)
