"""Ends the starts that the ledger holds, and lifts their limits."""

from collections.abc import Iterable
from contextlib import suppress

from vnuioa.errors import Failure
from vnuioa.host.cpu.processes import is_alive
from vnuioa.managers.cpu.scope_limit import ScopeLimit
from vnuioa.store.ledger import Ledger, Start
from vnuioa.store.versions import Damaged


def limit_of(start: Start) -> ScopeLimit | None:
    return ScopeLimit(start.limit.scope, start.limit.units, start.limit.fence) if start.limit else None


def is_limited(start: Start) -> bool:
    """Not for long: if `started` cannot be carried out, the hook's script lifts the limit."""
    limit = limit_of(start)
    return limit is not None and limit.is_imposed()


class Starts(Ledger):
    def close(self, uuid: str) -> None:
        """Forgets a start, and lifts its limit if that is still there. Takes the lock itself, after systemctl."""
        self._close(uuid, self._stored(uuid))

    def _close(self, uuid: str, start: Start | None) -> None:
        if start and start.boot_id == self.boot_id and (limit := limit_of(start)):
            limit.lift()
        with self.lock():
            if self._stored(uuid) == start:  # or the guest is being started again
                self.remove(uuid)

    def sweep(self, uuids: Iterable[str] | None = None) -> list[Start]:
        """Closes the starts whose guest, or whose libvirt, has gone. Returns the others."""
        living = []
        for uuid in self.uuids() if uuids is None else uuids:
            with suppress(Failure, OSError):
                start = self._stored(uuid)
                if start and start.boot_id == self.boot_id and is_alive("", start.process):
                    living.append(start)
                else:
                    self._close(uuid, start)
        return living

    def _stored(self, uuid: str) -> Start | None:
        try:
            return self.load(uuid, even_void=True)
        except Damaged:
            return None
