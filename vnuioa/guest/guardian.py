"""Restores the agent's settings even if it is killed."""

import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from vnuioa.errors import Failure

_UNDO = "import sys; sys.path.insert(0, sys.argv.pop(1)); from vnuioa.guest.main import main; main()"


@contextmanager
def exclusive(state_dir: str, *, wait: bool = False) -> Iterator[None]:
    os.makedirs(state_dir, mode=0o700, exist_ok=True)
    with open(f"{state_dir}/lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise Failure(f"another agent is using {state_dir}") from None
        yield


@contextmanager
def guarded(state_dir: str) -> Iterator[None]:
    """A shell waits on a pipe from us. If that closes without a word, we died, and it runs `undo`."""
    package_root = os.path.abspath(__file__).rsplit("/", 3)[0]
    undo = (sys.executable, "-I", "-c", _UNDO, package_root, "undo", "--wait", "--state-dir", state_dir)
    script = "trap '' INT TERM HUP; read -r _ || exec \"$@\""
    with subprocess.Popen(
        ["/bin/sh", "-c", script, "sh", *undo], stdin=subprocess.PIPE, start_new_session=True
    ) as shell:
        yield
        shell.communicate(b"\n")
