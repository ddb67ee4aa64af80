"""The forwarding entries that decide whether frames for a failover guest reach its virtio standby."""

import errno
from contextlib import suppress
from typing import Any

from vnuioa.host.kernel_files import read_int

_NTF_SELF, _NTF_MASTER = 0x02, 0x04
_NUD_PERMANENT = 0x80


def _fdb(command: str, nic: str, mac: str, flags: int) -> Any:
    from pyroute2 import IPRoute, NetlinkError

    try:
        with IPRoute() as socket:
            index = read_int(f"/sys/class/net/{nic}/ifindex") or 0
            return socket.fdb(command, ifindex=index, lladdr=mac, flags=flags, state=_NUD_PERMANENT)
    except NetlinkError as error:
        raise OSError(error.code, str(error)) from error


def is_accepted(nic: str, mac: str) -> bool:
    from pyroute2 import IPRoute

    index = read_int(f"/sys/class/net/{nic}/ifindex")
    with IPRoute() as socket:
        own = (entry for entry in socket.fdb("dump") if entry["ifindex"] == index and entry["flags"] & _NTF_SELF)
        return mac.lower() in [entry.get_attr("NDA_LLADDR") for entry in own]


def accept(nic: str, mac: str) -> None:
    """Has a PF pass this address up to the host, which with VFs enabled it does not."""
    with suppress(OSError):  # the bridge may have learnt from the VF's broadcasts that the guest lies outside
        _fdb("del", nic, mac, _NTF_MASTER)
    try:
        _fdb("add", nic, mac, _NTF_SELF)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.EOPNOTSUPP, errno.ENODEV):
            raise


def stop_accepting(nic: str, mac: str) -> None:
    with suppress(OSError):
        _fdb("del", nic, mac, _NTF_SELF)
