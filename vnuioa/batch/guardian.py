"""A shell that outlives us and resumes the process groups that we held, however we went."""

import subprocess
from collections.abc import Iterable

_SCRIPT = """trap '' TERM INT HUP QUIT
while read -r line; do held=$line; done
for group in $held; do kill -s CONT -- "-$group"; done"""


class Guardian:
    def __init__(self) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT],
            env={},
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def watch(self, groups: Iterable[int]) -> bool:
        """These replace the earlier ones. False if the guardian has been killed."""
        assert self._shell.stdin
        try:
            self._shell.stdin.write(f"{' '.join(map(str, groups))}\n".encode())
        except BrokenPipeError:
            return False
        return True

    def close(self) -> None:
        self._shell.communicate()
