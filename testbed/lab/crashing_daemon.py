"""Runs in the lab: the daemon, killed at one step of its first action. usage: crashing_daemon.py STEP"""

import os
import signal
import sys

from vnuioa.cli.main import main
from vnuioa.managers.memory.page_move import PageMove
from vnuioa.sources.libvirt.hypervisor import Hypervisor
from vnuioa.store.journal import Journal

STEPS = {
    "journalled": (Journal, "write", 1),
    "marked": (Hypervisor, "mark_pins", 1),
    "half-pinned": (Hypervisor, "pin", 2),
    "half-masked": (os, "sched_setaffinity", 3),
    "moving": (PageMove, "poll", 1),
}


def die_after(owner, name, calls):
    original = getattr(owner, name)

    def counted(*arguments):
        nonlocal calls
        result = original(*arguments)
        calls -= 1
        if not calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, counted)


if __name__ == "__main__":
    die_after(*STEPS[sys.argv[1]])
    main(["run"])
