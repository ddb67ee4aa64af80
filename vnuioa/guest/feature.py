"""What the agent's loop needs from each of its jobs."""

import logging
from typing import NamedTuple, Protocol

log = logging.getLogger("vnuioa-agent")


class Scope(NamedTuple):
    """What the agent may touch."""

    ports: frozenset[int]
    interfaces: tuple[str, ...] | None  # None for all, those that appear later too
    cgroup: str | None  # a cgroup v2 directory; None for every process
    state_dir: str  # where changes are journalled before they are made


class Feature(Protocol):
    def tick(self, now: float) -> None:
        """Called about once a second. May raise Failure or OSError, which is logged."""

    def close(self) -> None:
        """Undoes all that it did."""
