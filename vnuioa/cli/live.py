"""How commands look at the live host."""

import os
from typing import TYPE_CHECKING

from vnuioa.errors import Failure
from vnuioa.model.plan import History, Plan
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Snapshot
from vnuioa.planner.planning import make_plan

if TYPE_CHECKING:
    from vnuioa.daemon.ports import Host


def require_root(doing: str) -> None:
    if os.geteuid() != 0:
        raise Failure(f"no permission to {doing}; run this as root")


def look(settings: Settings) -> tuple["Host", Snapshot, Plan]:
    from vnuioa.daemon.once import sample
    from vnuioa.daemon.service import connect

    host = connect(settings)
    snapshot = sample(host, settings)
    return host, snapshot, make_plan(snapshot, settings, History(hands_off=host.paused(snapshot)))
