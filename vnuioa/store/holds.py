"""Records of changes that last only as long as the process that made them."""

import os
from typing import TypeVar

from vnuioa.host.cpu.processes import identify, is_alive
from vnuioa.model.reading import Process
from vnuioa.store.records import Header, Records

NOBODY = Process(0, 0)


class Owned(Header, kw_only=True):
    owner: Process


H = TypeVar("H", bound=Owned)


def this_process() -> Process:
    process = identify("", os.getpid())
    assert process
    return process


class Holds(Records[H]):
    def abandoned(self) -> list[str]:
        """The guests whose hold has lost its owner."""
        uuids = self.uuids()  # first, or a hold that is made meanwhile would seem to have none
        alive = {hold.uuid for hold in self.current() if is_alive("", hold.owner)}
        return [uuid for uuid in uuids if uuid not in alive]

    def names(self) -> dict[str, str]:
        """By UUID."""
        return {hold.uuid: hold.name for hold in self.current()}
