"""A shell that outlives this process, and releases its holds once it has gone, however it went."""

import subprocess
import sys

_SCRIPT = 'trap "" TERM INT HUP; read -r word; trap - TERM; [ "$word" = done ] || exec "$@"'


class Guardian:
    def __init__(self, config: str | None) -> None:
        vnuioa = [sys.executable, "-I", "-m", "vnuioa", *(["--config", config] if config else [])]
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "sh", *vnuioa, "release-holds", "--wait"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def dismiss(self) -> None:
        self._shell.communicate(b"done\n")
