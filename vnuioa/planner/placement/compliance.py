"""Whether a plan keeps what the rules and orders ask for each guest, and if not, why."""

from collections.abc import Mapping

from msgspec.structs import replace

from vnuioa.model.affinity import main_device
from vnuioa.model.definition import vcpu_group
from vnuioa.model.plan import Placement
from vnuioa.model.rules import RuleResult
from vnuioa.model.snapshot import Guest
from vnuioa.planner.placement.groups import nodes_taken
from vnuioa.planner.placement.view import HostView
from vnuioa.planner.placement.wishes import BINDING, Wish
from vnuioa.text import node_names, some


class Compliance:
    def __init__(self, view: HostView, placements: Mapping[str, Placement]) -> None:
        """`placements` has every guest's, complete."""
        self._view, self._placements = view, placements
        self._guests = {guest.uuid: guest for guest in view.guests}
        ruled = ((uuid, self._guests[uuid]) for uuid in view.wishes.keys() & self._guests.keys())
        self._memory = {uuid: self._own(guest, placements[uuid]) for uuid, guest in ruled}
        self._nodes = {uuid: nodes_taken(replace(placements[uuid], memory_mib=m)) for uuid, m in self._memory.items()}

    @staticmethod
    def _own(guest: Guest, placement: Placement) -> dict[int, int]:
        stays = placement.memory_mib == guest.resident_mib
        return guest.own_memory if stays else guest.without_demoted(placement.memory_mib)

    def of(self, guest: Guest) -> dict[Wish, RuleResult]:
        whys = {wish: self._why_broken(guest, wish) for wish in self._view.wishes.get(guest.uuid, ())}
        return {
            wish: RuleResult(wish.rule, wish.words, not why, why, wish.asks in BINDING) for wish, why in whys.items()
        }

    def _why_broken(self, guest: Guest, wish: Wish) -> str:
        view, nodes = self._view, self._nodes[guest.uuid]
        alone = view.left_alone.get(guest.uuid)
        others = [uuid for uuid in wish.members if uuid != guest.uuid]
        if wish.asks == "nodes":
            if wish.nodes.issuperset([*self._memory[guest.uuid], *self._placements[guest.uuid].cpu_nodes]):
                return ""
            return alone or view.refused.get((guest.uuid, wish)) or "there is no room for it there"
        if wish.asks == "together":
            if len(everywhere := nodes.union(*(self._nodes[uuid] for uuid in others))) == 1:
                return ""
            return f"they are on {node_names(everywhere)}, and {self._stuck(wish) or 'no one node holds them all'}"
        if wish.asks == "apart":
            beside = [self._guests[uuid].name for uuid in others if self._nodes[uuid] & nodes]
            cause = self._stuck(wish) or "too few nodes can take them"
            return f"it shares a node with {some(beside)}, and {cause}" if beside else ""
        if wish.asks == "dedicated":
            return self._why_shared(guest)
        device = main_device(guest, view.snapshot.devices)
        if wish.asks == "low" or device is None or device.node in nodes:
            return ""
        return alone or view.why_memory_stays(guest) or f"node {device.node}, with {device.label}, cannot take it"

    def _stuck(self, wish: Wish) -> str | None:
        view = self._view
        for guest in (self._guests[uuid] for uuid in wish.members):
            if why := view.left_alone.get(guest.uuid) or view.why_memory_stays(guest):
                return f"{guest.name} cannot move, as {why}"
        return None

    def _why_shared(self, guest: Guest) -> str:
        view = self._view
        if (cores := view.own_cpus.get(guest.uuid)) is None:
            if guest.definition.vcpu_pins:
                return "its operator has pinned its vCPUs"
            return view.left_alone.get(guest.uuid) or "too few cores would be left for the other guests"
        if not self._placements[guest.uuid].cpus.of(vcpu_group(0)) <= cores:
            return "there is no room for its memory beside them"
        ours = (other for other in view.guests if other is not guest and view.settings.is_ours(other.definition))
        intruders = [other.name for other in ours if not cores.isdisjoint(self._placements[other.uuid].cpus.default)]
        return f"{some(intruders)} may still run on them" if intruders else ""
