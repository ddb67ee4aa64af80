"""Keeps network processes beside their NIC's interrupts, after Jang and Jin's MiAMI."""

from vnuioa.guest.miami.masks import undo
from vnuioa.guest.miami.pinning import Pinning

__all__ = ["Pinning", "undo"]
