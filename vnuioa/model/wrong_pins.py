"""An operator's pins that keep a guest from its device."""

from msgspec import Struct

from vnuioa.text import listed, node_names


class WrongPins(Struct, frozen=True):
    wrong: dict[str, tuple[int, ...]]  # the nodes that each kind of pin leads to
    device: str
    node: int  # the device's
    cost_cpus: float  # of lost work, modelled
    cpus: str  # those that pins should lie within. Empty if that node has too few left

    @property
    def sentence(self) -> str:
        wrong = listed(f"its {kind} is on {node_names(nodes)}" for kind, nodes in self.wrong.items())
        lost = f"about {self.cost_cpus:.2g} CPUs of work (modelled)" if self.cost_cpus else "every packet a crossing"
        memory = f", and a numatune of {self.node}," if "numatune" in self.wrong else ""
        right = f"Pins within CPUs {self.cpus}{memory} would be right, and `vnuioa tune` writes them"
        advice = right if self.cpus else f"Node {self.node} has too few CPUs left for it"
        return f"On the wrong node: {wrong}, but {self.device} is on node {self.node}. That costs {lost}. {advice}."
