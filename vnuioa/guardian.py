"""A shell that outlives this process, and clears up after it unless it is dismissed. The guest agent uses it too."""

import subprocess
import sys
from collections.abc import Iterable

_SCRIPT = """last=; trap '' TERM INT HUP QUIT
while read -r line; do last=$line; done
trap - TERM
[ "$last" = done ] || "$@" $last"""


class Guardian:
    def __init__(self, *command: str, quiet: bool = True) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "sh", *command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL if quiet else None,  # whoever reads ours to its end would wait for the shell
            start_new_session=True,
        )

    def set_arguments(self, numbers: Iterable[int]) -> bool:
        """They follow the command, in place of earlier ones. False if the guardian has been killed."""
        assert self._shell.stdin
        try:
            self._shell.stdin.write(f"{' '.join(map(str, numbers))}\n".encode())
        except BrokenPipeError:
            return False
        return True

    def dismiss(self) -> None:
        self._shell.communicate(b"done\n")


def guard_holds(config: str | None) -> Guardian:
    """Releases this process's holds once it has gone, however it went."""
    options = ["--config", config] if config else []
    return Guardian(sys.executable, "-I", "-m", "vnuioa", *options, "release-holds", "--wait")
