"""The VFs that are out of their guests, and the forwarding entries that are ours meanwhile."""

from msgspec import Struct

from vnuioa.model.settings import Settings
from vnuioa.store.holds import Holds, Owned


class Vf(Struct):
    key: str
    xml: str
    requested: bool = False  # the guest has been asked for it, and has not been seen to comply


class Unplugged(Owned, kw_only=True):
    at: float  # on the monotonic clock
    vfs: list[Vf]
    forwarding: list[tuple[str, str]] = []  # the NICs and addresses that we added entries for, or were about to


class UnpluggedRecords(Holds[Unplugged]):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, f"{settings.state_dir}/unplugged", Unplugged)
