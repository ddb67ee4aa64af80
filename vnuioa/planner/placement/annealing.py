"""Simulated annealing over a Problem, for the tight packings that no chain of single gains leads to.

Its random numbers have a fixed seed, so the same problem always gives the same answer.
"""

import math
import random

from vnuioa.planner.placement.cost import CROWDING
from vnuioa.planner.placement.problem import Problem

STEPS_PER_OPTION = 300
MAX_STEPS = 20_000
MAX_GUESTS = 120  # with more, each is a small part of a node, and plain search packs well
WHOLE_NODE_SWAPS = 0.5  # for each guest's turn
COLDEST = 0.01
RUN_STEPS_PER_GUEST = 150  # a small problem gains more from several short runs than from one long one


def anneal(problem: Problem, start: list[int]) -> list[int]:
    movable = [guest for guest, options in enumerate(problem.options) if len(options) > 1]
    if len(movable) < 2 or len(movable) > MAX_GUESTS or not any(start):  # not any: each has its cheapest option
        return start
    steps = min(STEPS_PER_OPTION * sum(len(problem.options[guest]) for guest in movable), MAX_STEPS)
    runs = max(steps // (RUN_STEPS_PER_GUEST * len(movable)), 1)
    rng = random.Random(0)
    typical_load = sum(problem.guests[guest].load for guest in movable) / len(movable)
    hottest = max(CROWDING * typical_load / 8, 10 * COLDEST)
    best = start
    for run in range(runs):
        best = _run(problem, best, movable, steps // runs, hottest * 4 ** (run % 2), rng)
    return best


def _run(
    problem: Problem, start: list[int], movable: list[int], steps: int, heat: float, rng: random.Random
) -> list[int]:
    options, penalties = problem.options, problem.penalties
    free = [penalty.free for penalty in penalties]
    # An option's place is its first resource: the CPUs of its first node.
    places = [[option.uses[0][0] if option.uses else -1 for option in own] for own in options]
    option_at = [{place: index for index, place in enumerate(own)} for own in places]
    choice, best = list(start), start
    use = problem.use([own[chosen] for own, chosen in zip(options, choice, strict=True)])
    paid = [penalty(level) for penalty, level in zip(penalties, use, strict=True)]
    cooling, above_best = (COLDEST / heat) ** (1 / steps), 0.0
    uniform, count = rng.random, len(movable)
    for _ in range(steps):
        heat *= cooling
        guest, other, kind = movable[int(uniform() * count)], movable[int(uniform() * count)], uniform()
        here, there = places[guest][choice[guest]], places[other][choice[other]]
        if kind < WHOLE_NODE_SWAPS / count and here != there:
            # Two nodes trade all their guests, which no smaller step could reach when both are tightly packed.
            trade = {here: there, there: here}
            moves = {
                g: option_at[g].get(trade[places[g][choice[g]]], choice[g])
                for g in movable
                if places[g][choice[g]] in trade
            }
        elif kind < 0.25 or here == there:
            moves = {guest: int(uniform() * len(options[guest]))}
        else:
            # The guest takes the other's place. The other takes the guest's, or goes anywhere.
            onward = int(uniform() * len(options[other])) if kind < 0.45 else option_at[other].get(here, choice[other])
            moves = {guest: option_at[guest].get(there, choice[guest]), other: onward}
            third = movable[int(uniform() * count)]
            beyond = places[third][choice[third]]
            if kind > 0.65 and beyond != here:
                # Two make way for one, or three go round.
                moves[third] = option_at[third].get(here, choice[third])
                moves[other] = option_at[other].get(here if beyond == there else beyond, choice[other])
        change = 0.0
        levels: dict[int, float] = {}
        for moved, option in moves.items():
            old, new = options[moved][choice[moved]], options[moved][option]
            change += new.cost - old.cost
            for resource, amount in old.uses:
                levels[resource] = levels.get(resource, use[resource]) - amount
            for resource, amount in new.uses:
                levels[resource] = levels.get(resource, use[resource]) + amount
        for resource, level in levels.items():
            change += (penalties[resource](level) if level > free[resource] else 0) - paid[resource]
        if change < -heat * math.log(1 - uniform()):
            for moved, option in moves.items():
                choice[moved] = option
            for resource, level in levels.items():
                use[resource], paid[resource] = level, penalties[resource](level)
            above_best += change
            if above_best < -1e-9:
                best, above_best = list(choice), 0.0
    return best
