"""Modelled throughput of each strategy on the same seeded workloads, and how far that rests on the model."""

import statistics
from itertools import combinations, product
from typing import NamedTuple

from benchmarks import optimum
from benchmarks.report import Row
from vnuioa.model.settings import Settings
from vnuioa.sim.performance import Parameters
from vnuioa.sim.scenario import load_scenario
from vnuioa.sim.simulation import Simulation, score
from vnuioa.sim.strategies import STRATEGIES, Strategy
from vnuioa.sim.workloads import WORKLOADS, lives

HOSTS = ("paper-4-socket", "xeon-2-socket", "epyc-8-node")
SEEDS = (11, 12)
MINUTES = 20
BASELINES = ("none", "balancer", "nic-node", "at-start", "paper")
SOLVER = Strategy("HiGHS in place of the search", STRATEGIES["default"].start, optimum.policy)
MODELS = {"fitted": Parameters()} | {
    f"{name} x {factor:g}": Parameters()._replace(**{name: value * factor})
    for name, value in Parameters()._asdict().items()
    for factor in (0.5, 2)
}


class Case(NamedTuple):
    host: str
    workload: str
    seed: int
    strategy: str


def simulate(case: Case) -> dict[str, float]:
    """Throughput under each variant of the model. One run serves all, as no policy sees the model."""
    settings, workload = Settings(), WORKLOADS[case.workload]
    host = load_scenario(case.host, settings)
    guests = lives(host, workload, 60 * MINUTES, case.seed)
    strategy = STRATEGIES.get(case.strategy, SOLVER)
    frames = Simulation(host, guests, strategy, settings, noise=workload.noise, seed=case.seed).run(60 * MINUTES)
    models = MODELS if case.strategy in STRATEGIES else {"fitted": MODELS["fitted"]}
    return {
        name: score(host.topology, frames[:: 1 if name == "fitted" else 5], model).throughput
        for name, model in models.items()
    }


def run(pool) -> tuple[list[Row], dict[tuple[str, str], dict[str, float]]]:
    cases = [Case(*case) for case in product(HOSTS, WORKLOADS, SEEDS, STRATEGIES)]
    cases += [Case(host, workload, SEEDS[0], "solver") for host, workload in product(HOSTS, WORKLOADS)]
    results = dict(zip(cases, pool.map(simulate, cases), strict=True))

    def mean(model: str = "fitted", **fixed) -> float:
        chosen = (value for case, value in results.items() if all(getattr(case, key) == fixed[key] for key in fixed))
        return statistics.mean(value[model] for value in chosen)

    table = {
        (h, w): {s: mean(host=h, workload=w, strategy=s) for s in STRATEGIES} for h, w in product(HOSTS, WORKLOADS)
    }
    margins = {key: row["default"] / max(row[name] for name in BASELINES) - 1 for key, row in table.items()}
    worst = min(margins, key=margins.__getitem__)
    behind = sum(margin < -0.01 for margin in margins.values())
    gains = ", ".join(f"{name} {mean(strategy='default') / mean(strategy=name) - 1:+.1%}" for name in BASELINES)
    solver = mean(strategy="default", seed=SEEDS[0]) / mean(strategy="solver") - 1
    method = (
        f"{len(HOSTS)} hosts x {len(WORKLOADS)} workloads, each the mean of {len(SEEDS)} seeds of {MINUTES} minutes"
    )
    return [
        Row(
            "Throughput against the best baseline",
            f"{margins[worst]:+.1%} at worst ({' '.join(worst)}); more than 1% behind on {behind} of {len(margins)}",
            "-1%",
            not behind,
            "modelled",
            method,
        ),
        Row(
            "Mean gain over each",
            f"{gains}, solver {solver:+.1%}",
            None,
            None,
            "modelled",
            "as above; the solver on one seed, 1 s a plan",
        ),
        _ranking({model: {name: mean(model, strategy=name) for name in STRATEGIES} for model in MODELS}),
    ], table


def _ranking(means: dict[str, dict[str, float]]) -> Row:
    fitted = means.pop("fitted")
    order = sorted(fitted, key=fitted.__getitem__, reverse=True)
    first = sum(max(variant, key=variant.__getitem__) == order[0] for variant in means.values())
    swaps = {
        (ahead, behind): count
        for ahead, behind in combinations(order, 2)
        if (count := sum(variant[ahead] < variant[behind] for variant in means.values()))
    }
    result = f"{' > '.join(order)}; {order[0]} is first in {first} of {len(means)} variants"
    for (ahead, behind), count in swaps.items():
        result += f"; {ahead} and {behind}, {fitted[ahead] / fitted[behind] - 1:.1%} apart, swap in {count}"
    what = "Ranking with each parameter halved and doubled"
    return Row(what, result, "unchanged", not swaps, "modelled", "mean throughput over the same runs")
