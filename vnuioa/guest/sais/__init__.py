"""Source-aware steering: a parallel file system's replies are processed on the CPU that asked for them."""

from vnuioa.guest.sais.echo import Echo
from vnuioa.guest.sais.journal import undo
from vnuioa.guest.sais.steering import MODES, Steering

__all__ = ["MODES", "Echo", "Steering", "undo"]
