"""Steering by the kernel's Receive Flow Steering, which follows the CPU that last used a socket."""

from vnuioa.errors import Failure
from vnuioa.guest.feature import Scope, log
from vnuioa.guest.sais.journal import SettingsJournal, read_setting
from vnuioa.guest.sais.receivers import Receivers, receive_queues

SOCKET_TABLE = "/proc/sys/net/core/rps_sock_flow_entries"
# Powers of two, which the kernel keeps as they are.
_SOCKETS, _FLOWS_PER_QUEUE = "32768", "4096"


class Rfs:
    def __init__(self, scope: Scope, journal: SettingsJournal) -> None:
        self._receivers, self._journal = Receivers(scope.interfaces), journal
        self._seen: set[tuple[int, str]] = set()
        if read_setting("/sys/class/net/lo/queues/rx-0/rps_flow_cnt") is None:
            raise Failure("the kernel was built without RFS")
        size = read_setting(SOCKET_TABLE)
        if size is None:
            log.warning("RFS works only if net.core.rps_sock_flow_entries is set outside this network namespace")
        elif size == "0":
            journal.change(SOCKET_TABLE, _SOCKETS)

    def refresh(self, now: float) -> None:
        queues = {(index, queue) for index, name in self._receivers.present().items() for queue in receive_queues(name)}
        fresh, self._seen = queues - self._seen, queues
        for _, queue in fresh:
            if read_setting(f"{queue}/rps_flow_cnt") == "0":
                self._journal.change(f"{queue}/rps_flow_cnt", _FLOWS_PER_QUEUE)
