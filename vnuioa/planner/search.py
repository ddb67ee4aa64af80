"""Local search over a Problem: single moves, and moves that push other guests out of the way."""

from vnuioa.planner.problem import Problem, Uses

MIN_GAIN = 1e-4
EVICTION_CANDIDATES = 12


class Search:
    def __init__(self, problem: Problem) -> None:
        self._options, self._penalties = problem.options, problem.penalties
        self._free = [penalty.free for penalty in problem.penalties]
        self._use = list(problem.fixed)
        self._users: list[dict[int, float]] = [{} for _ in self._use]
        self.choice = list(problem.start)
        self._movable = [guest for guest, options in enumerate(self._options) if len(options) > 1]
        for guest, option in enumerate(self.choice):
            self._put(guest, option)

    def run(self) -> list[int]:
        while self._move_each() or self._displace_each():
            pass
        return self.choice

    def _put(self, guest: int, option: int) -> None:
        self.choice[guest] = option
        for resource, amount in self._options[guest][option].uses:
            self._use[resource] += amount
            self._users[resource][guest] = amount

    def _lift(self, guest: int) -> float:
        """Takes the guest out, and returns what it cost where it was."""
        cost, uses, _ = self._options[guest][self.choice[guest]]
        for resource, amount in uses:
            self._use[resource] -= amount
            del self._users[resource][guest]
        return cost + self._crowding(uses)

    def _crowding(self, uses: Uses) -> float:
        added = 0.0
        for resource, amount in uses:
            level = self._use[resource]
            if level + amount > self._free[resource]:
                penalty = self._penalties[resource]
                added += penalty(level + amount) - penalty(level)
        return added

    def _best_move(self, guest: int) -> tuple[float, int]:
        """The gain of the guest's best option, with everyone else staying put."""
        here = best = self.choice[guest]
        now = self._lift(guest)
        least = now - MIN_GAIN
        for index, (cost, uses, _) in enumerate(self._options[guest]):
            if cost >= least:
                break
            if index != here and (total := cost + self._crowding(uses)) < least:
                least, best = total, index
        self._put(guest, here)
        return (0.0 if best == here else now - least), best

    def _move(self, guest: int, option: int) -> float:
        gain = self._lift(guest)
        cost, uses, _ = self._options[guest][option]
        gain -= cost + self._crowding(uses)
        self._put(guest, option)
        return gain

    def _move_each(self) -> bool:
        gains = [(self._best_move(guest)[0], guest) for guest in self._movable]
        wanting = sorted((-gain, guest) for gain, guest in gains if gain)
        for _, guest in wanting:
            self._move(guest, self._best_move(guest)[1])
        return bool(wanting)

    def _displace_each(self) -> bool:
        improved = False
        for guest in self._movable:
            here = self.choice[guest]
            now = self._lift(guest)
            self._put(guest, here)
            better = (i for i, option in enumerate(self._options[guest]) if i != here and option.cost < now - MIN_GAIN)
            improved |= any(self._displace(guest, option) for option in better)
        return improved

    def _displace(self, guest: int, option: int) -> bool:
        """Moves the guest, then others out of its way. Takes it all back unless the whole is a gain."""
        undo = [(guest, self.choice[guest])]
        gain = self._move(guest, option)
        crowded = [r for r, _ in self._options[guest][option].uses if self._use[r] > self._free[r]]
        others = {
            other for r in crowded for other in self._users[r] if other != guest and len(self._options[other]) > 1
        }
        candidates = sorted(others, key=lambda other: (self._regret(other), other))[:EVICTION_CANDIDATES]
        while candidates and gain <= MIN_GAIN:
            (relief, target), other = max((self._best_move(other), other) for other in candidates)
            if not relief:
                break
            candidates.remove(other)
            undo.append((other, self.choice[other]))
            gain += self._move(other, target)
        if gain > MIN_GAIN:
            return True
        for moved, back in reversed(undo):
            self._move(moved, back)
        return False

    def _regret(self, guest: int) -> float:
        options, here = self._options[guest], self.choice[guest]
        return options[here == 0].cost - options[here].cost
