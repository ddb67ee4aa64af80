"""What the operator asks of the placement: the configuration's rules, and the orders of `place` and `drain`."""

from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta, Struct

Asks = Literal["nodes", "high", "low", "together", "apart", "dedicated"]
MAX_RULES = 200


class Rule(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    guests: Annotated[tuple[Annotated[str, Meta(min_length=1)], ...], Meta(min_length=1)]
    nodes: Annotated[tuple[Annotated[int, Meta(ge=0, le=4095)], ...], Meta(min_length=1)] | None = None
    priority: Literal["high", "low"] | None = None
    together: bool = False
    apart: bool = False
    dedicated: bool = False

    def __post_init__(self) -> None:
        if self.together and self.apart:
            raise ValueError("guests cannot be both together and apart")

    def names(self, guest: str) -> bool:
        return any(fnmatchcase(guest, pattern) for pattern in self.guests)


class Orders(Struct, frozen=True, omit_defaults=True):
    nodes: dict[str, int] = {}  # by UUID
    drained: tuple[int, ...] = ()

    def of(self, uuid: str) -> tuple[int | None, tuple[int, ...]]:
        return self.nodes.get(uuid), self.drained


class RuleResult(Struct, frozen=True):
    """One thing that was asked for a guest, and whether the plan keeps it."""

    rule: str  # such as "rule 2 (db-*)"
    asks: str
    kept: bool
    why: str = ""  # why not
    binds: bool = True  # a priority does not

    @property
    def sentence(self) -> str:
        lead = f"{self.rule[0].upper()}{self.rule[1:]} asks for {self.asks}"
        return f"{lead}." if self.kept else f"{lead}, which is not kept: {self.why}."
