"""Regulates disk I/O tick after tick: asks the policy, holds guests back, and lets them go."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from vnuioa.errors import Failure
from vnuioa.guardian import Guardian, guard_holds
from vnuioa.host.block.devices import BlockDevices
from vnuioa.managers.disk_holds import RELEASED, DiskHolds
from vnuioa.model.disks import DiskHold, Regulation
from vnuioa.model.plan import Outcome
from vnuioa.model.settings import Settings
from vnuioa.model.snapshot import Guest, Snapshot
from vnuioa.planner.disks.regulation import DiskUser, Regulator, Rules, rules_from
from vnuioa.planner.disks.throttles import byte_limits

BACK_OFF_S = 900.0
SPELL_GAP_S = 10.0  # holds that follow each other more closely are reported as one spell
AWAITED_S = 5.0  # how long a guest runs freely after libvirt was seen to wait for it


def _rules(settings: Settings) -> Rules:
    return rules_from(settings, "suspend" if settings.regulate_disks == "suspend" else "throttle")


class DiskKeeper:
    def __init__(
        self, settings: Settings, config: str | None, is_awaited: Callable[[str], bool], root: str = ""
    ) -> None:
        """`is_awaited` says whether libvirt is at work on a guest, for which its vCPUs must be able to answer."""
        self._settings, self._config, self._is_awaited, self._root = settings, config, is_awaited, root
        self._holds = DiskHolds(settings, root)
        self._rules = _rules(settings)
        self._regulator: Regulator | None = None
        self._guardian: Guardian | None = None
        self._acted = False
        self._held: set[str] = set()
        self._spells: dict[str, tuple[str, float]] = {}  # each guest's name, and when it was last held
        self._spared_until: dict[str, float] = {}

    def reconfigure(self, settings: Settings) -> None:
        """The drives' learned bounds stay, unless the rules have changed."""
        self._settings = settings
        if _rules(settings) != self._rules:
            self._rules, self._regulator = _rules(settings), None

    def tend(self, snapshot: Snapshot, paused: Mapping[str, str], *, act: bool) -> tuple[Regulation, list[Outcome]]:
        settings, now = self._settings, snapshot.time
        if self._regulator is None or act != self._acted:  # holds that were only thought of say nothing
            self._regulator, self._acted = Regulator(self._rules), act
        self._spared_until = {uuid: until for uuid, until in self._spared_until.items() if until > now}
        for uuid in self._held if settings.regulate_disks == "suspend" else ():
            if self._is_awaited(uuid):
                self._spared_until[uuid] = now + AWAITED_S
        users = [self._user(guest, paused) for guest in snapshot.guests if guest.disks]
        # Resolved each time, since a drive that is plugged in again may get another name.
        bounds = BlockDevices(self._root).bounds(settings.disk_bounds)
        regulation = self._regulator.decide(now, snapshot.drives, users, bounds)
        if not act:
            return replace(regulation, acting=False), self.release_all() if self._held else []
        outcomes = self._release(self._held - {hold.key for hold in regulation.holds})
        for guest in snapshot.guests if regulation.holds else ():
            if holds := [hold for hold in regulation.holds if hold.key == guest.uuid]:
                outcomes += self._hold(guest, holds, now)
        outcomes += self._end_spells(now - SPELL_GAP_S - settings.interval_s)
        return replace(regulation, holds=tuple(hold for hold in regulation.holds if hold.key in self._held)), outcomes

    def release_all(self) -> list[Outcome]:
        outcomes = self._release(set(self._held)) + self._end_spells(float("inf"))
        if self._guardian and not self._held:
            self._guardian.dismiss()
            self._guardian = None
        return outcomes

    def _user(self, guest: Guest, paused: Mapping[str, str]) -> DiskUser:
        rates: dict[str, float] = {}
        for use in guest.disks:
            rates[use.drive] = rates.get(use.drive, 0) + use.bytes_per_s
        settings, definition = self._settings, guest.definition
        # With regulation off the bounds are still learned, for the views.
        ours = (
            settings.regulate_disks != "off" and settings.is_batch(definition) and not settings.why_excluded(definition)
        )
        free = guest.state == "running" and guest.uuid not in paused and guest.uuid not in self._spared_until
        free &= self._rules.means == "suspend" or not all(use.on_dataset for use in guest.disks)
        node = max(guest.cpu_share, key=guest.cpu_share.__getitem__, default=None)
        return DiskUser(guest.uuid, guest.name, node, rates, ours and free)

    def _hold(self, guest: Guest, holds: Sequence[DiskHold], now: float) -> list[Outcome]:
        assert guest.process
        self._held.add(guest.uuid)
        try:
            self._guardian = self._guardian or guard_holds(self._config)
            if holds[0].means == "suspend":
                self._holds.suspend(guest.uuid, guest.name, guest.process)
            else:
                limits = byte_limits(guest.disks, holds, self._rules.floor_bytes_per_s)
                self._holds.throttle(guest.uuid, guest.name, guest.process, limits)
        except (Failure, OSError) as error:
            self._spared_until[guest.uuid] = now + BACK_OFF_S
            return [Outcome("hold", guest.name, guest.uuid, False, str(error)), *self._release({guest.uuid})]
        is_new, self._spells[guest.uuid] = guest.uuid not in self._spells, (guest.name, now)
        how = "suspended in turns" if holds[0].means == "suspend" else "throttled"
        detail = f"{how} to relieve {holds[0].drive}"
        return [Outcome("hold", guest.name, guest.uuid, True, detail, reason=holds[0].reason)] * is_new

    def _release(self, uuids: set[str]) -> list[Outcome]:
        """One that fails stays on the list, and is tried again."""
        failures = [outcome for outcome in self._holds.release_each(sorted(uuids)) if not outcome.ok]
        self._held -= uuids - {outcome.uuid for outcome in failures}
        return failures

    def _end_spells(self, before: float) -> list[Outcome]:
        over = [uuid for uuid, (_, at) in self._spells.items() if at < before and uuid not in self._held]
        return [Outcome("release_hold", self._spells.pop(uuid)[0], uuid, True, RELEASED) for uuid in over]
