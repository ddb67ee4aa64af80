"""Tells systemd how the daemon is, in the protocol of sd_notify(3). Without systemd it does nothing."""

import os
import socket
import time
from contextlib import suppress

from vnuioa.text import plain


class Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, or a child such as systemctl would report its own exit as ours.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._status = ""

    def ready(self) -> None:
        self._send("READY=1")

    def reloading(self) -> None:
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def alive(self) -> None:
        self._send("WATCHDOG=1")

    def status(self, text: str) -> None:
        if text != self._status:
            self._status = text
            self._send(f"STATUS={plain(text)[:900]}")

    def _send(self, message: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as handle:
                handle.settimeout(1)
                handle.sendto(message.encode(errors="replace"), self._address)
