"""The storage server's part: returns each request's tag in the replies."""

from vnuioa.errors import BadInput
from vnuioa.guest.feature import Scope, log
from vnuioa.guest.sais.programs import load
from vnuioa.text import counted


class Echo:
    def __init__(self, scope: Scope) -> None:
        if not scope.ports:
            raise BadInput("the echo needs the file system's ports, as in --ports glusterfs")
        if scope.interfaces is not None:
            log.warning("The echo works on sockets, so --interfaces does not narrow it; --cgroup does")
        self._bpf = load(scope, ("echo_tags",))
        log.info("Echoing tags on %s, for connections that open from now on", counted(len(scope.ports), "port"))

    def tick(self, now: float) -> None:
        """The kernel does all the work."""

    def close(self) -> None:
        self._bpf.close()
