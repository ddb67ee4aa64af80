"""How much of what the optimum saves the default policy's search wins."""

import statistics

from benchmarks.optimum import solve
from benchmarks.report import Row
from tests.random_hosts import random_scenario
from vnuioa.model.plan import History
from vnuioa.model.settings import Settings
from vnuioa.planner.cost import GuestCost
from vnuioa.planner.default_policy import least_cost
from vnuioa.planner.problem import Problem
from vnuioa.planner.site import Site, Spot
from vnuioa.sim.scenario import snapshot_of

HOSTS = 200
SOLVER_S = 20


def cost_of(problem: Problem, spots: dict[str, Spot]) -> float:
    site = problem.site
    return problem.cost_of([problem.option(g, GuestCost(site, g), spots[g.uuid]) for g in problem.guests])


def share_won(seed: int) -> tuple[float | None, bool]:
    """None if the optimum saves nothing. Also says whether the solver closed its gap."""
    settings = Settings()
    site = Site(snapshot_of(random_scenario(seed), settings), settings, History())
    problem = Problem(site)
    unplaced = cost_of(problem, {guest.uuid: site.present(guest) for guest in problem.guests})
    ours = cost_of(problem, least_cost(site))
    choice, bound = solve(problem, SOLVER_S, gap=max((unplaced - ours) / 2000, 1e-4))
    proven = problem.total(choice) - bound <= max((unplaced - ours) / 1000, 1e-3)
    # Against the bound, so that an unfinished proof can only lower our score.
    return (min((unplaced - ours) / (unplaced - bound), 1) if unplaced - bound > 1e-3 else None), proven


def run(pool) -> tuple[list[Row], list[float]]:
    results = list(pool.map(share_won, range(1000, 1000 + HOSTS)))
    shares = [share for share, _ in results if share is not None]
    mean, worst = statistics.mean(shares), min(shares)
    method = (
        f"{HOSTS} seeded hosts of 6 to 40 guests, half oversubscribed; HiGHS on the same cost and options, proven to "
        f"0.1% on {sum(proven for _, proven in results)} and else its lower bound; "
        f"{HOSTS - len(shares)} had nothing to save"
    )
    what = "Share won of the optimum's saving"
    return [
        Row(
            what,
            f"{mean:.1%} on average, {worst:.1%} at worst",
            "98%, 95%",
            mean >= 0.98 and worst >= 0.95,
            "modelled",
            method,
        )
    ], shares
