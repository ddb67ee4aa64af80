"""Open vSwitch, asked over its own sockets, which a host has even where OVS runs in a container."""

import os
import re
import time
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from vnuioa.host.kernel_files import read_int
from vnuioa.model.cpusets import NO_CPUS, CpuSet
from vnuioa.model.reading import IoCounter

RUN = "/run/openvswitch"
TUNNELS = ("vxlan", "geneve", "gre", "ip6gre", "stt")
DEADLINE_S = 0.5
RETRY_S = 10.0
_COLUMNS = {
    "Bridge": ["name", "ports"],
    "Port": ["_uuid", "interfaces", "other_config", "bond_mode", "bond_active_slave"],
    "Interface": ["_uuid", "name", "type", "options", "external_ids", "link_state", "mac_in_use"],
}
_STATISTICS = re.compile(
    r"port \d+: (\S+).*\s+RX packets:(\d+) \S+ dropped:(\S+).*\s+TX packets:(\d+) \S+ dropped:(\S+).*"
    r"\s+collisions:.*\s+RX bytes:(\d+).*TX bytes:(\d+)"
)


class OvsInterface(NamedTuple):
    name: str
    bridge: str
    type: str
    options: dict[str, str]
    bond: str | None  # the same for the members of one bond
    active: bool
    guests: bool  # a cloud manager or libvirt has tied it to a guest
    network_type: str | None  # as Neutron's agent notes it on a guest's port


class Switches:
    """One look at the database."""

    def __init__(self, interfaces: list[OvsInterface]) -> None:
        self.interfaces = {interface.name: interface for interface in interfaces}
        self.bridges: dict[str, list[OvsInterface]] = {}
        for interface in sorted(interfaces):
            self.bridges.setdefault(interface.bridge, []).append(interface)

    def vhost_user(self, socket_path: str) -> OvsInterface | None:
        """Containers may see the socket's directory under another name."""
        name = os.path.basename(socket_path)
        served = (
            i for i in self.interfaces.values() if os.path.basename(i.options.get("vhost-server-path", "")) == name
        )
        return next(served, None) or self.interfaces.get(name)


class OpenVSwitch:
    """While OVS does not answer, its last answer stands, so that a restart of it moves no guest."""

    def __init__(self, root: str) -> None:
        self._run = root + RUN
        self._silent_since: dict[str, float] = {}
        self._switches: Switches | None = None
        self._polling = NO_CPUS

    def switches(self) -> Switches | None:
        selects = [{"op": "select", "table": t, "where": [], "columns": columns} for t, columns in _COLUMNS.items()]
        with suppress(OSError, KeyError, TypeError, ValueError):
            self._switches = _parse(
                *(part["rows"] for part in self._ask("db.sock", "transact", "Open_vSwitch", *selects))
            )
        return self._switches

    def polling_cpus(self) -> CpuSet:
        """Those that its poll-mode threads keep busy whether or not there are packets."""
        with suppress(OSError):
            answer = self._ask_daemon("dpif-netdev/pmd-rxq-show")
            self._polling = frozenset(map(int, re.findall(r"core_id (\d+)", answer)))
        return self._polling

    def counters(self) -> dict[str, IoCounter]:
        """By port. The database's own are up to five seconds old."""
        try:
            rows = _STATISTICS.findall(self._ask_daemon("dpctl/show", "-s"))
        except OSError:
            return {}
        counters = {}
        for name, rx, rx_drops, tx, tx_drops, rx_bytes, tx_bytes in rows:
            drops = sum(int(count) for count in (rx_drops, tx_drops) if count.isdecimal())
            counters[name] = IoCounter("OVS counters", int(rx) + int(tx), int(rx_bytes) + int(tx_bytes), drops)
        return counters

    def _ask_daemon(self, method: str, *parameters: str) -> str:
        pid = read_int(f"{self._run}/ovs-vswitchd.pid")
        return str(self._ask(f"ovs-vswitchd.{pid}.ctl", method, *parameters) or "")

    def _ask(self, socket_name: str, method: str, *parameters: object) -> Any:
        path = f"{self._run}/{socket_name}"
        if not os.path.exists(path) or time.monotonic() - self._silent_since.get(path, -RETRY_S) < RETRY_S:
            raise ConnectionError(path)
        try:
            return _call(path, method, parameters)
        except TimeoutError:
            self._silent_since[path] = time.monotonic()
            raise


def _call(path: str, method: str, parameters: tuple[object, ...]) -> Any:
    """JSON-RPC. Replies are not framed, so one is whole when it parses."""
    import socket

    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(DEADLINE_S)
        connection.connect(path)
        connection.sendall(msgspec.json.encode({"id": 0, "method": method, "params": parameters}))
        reply = b""
        while chunk := connection.recv(1 << 20):
            reply += chunk
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(reply, type=dict).get("result")
    raise ConnectionError(path)


def _members(value: Any) -> list[Any]:
    """The database writes a set of one as its member."""
    return list(value[1]) if isinstance(value, list) and value[0] == "set" else [value]


def _parse(bridges: list[Any], ports: list[Any], interfaces: list[Any]) -> Switches:
    rows = {row["_uuid"][1]: row for row in (*ports, *interfaces)}
    found = []
    for bridge in bridges:
        for _, port_id in _members(bridge["ports"]):
            port = rows[port_id]
            members = [rows[member] for _, member in _members(port["interfaces"])]
            standby = _members(port["bond_mode"]) in ([], ["active-backup"])
            chosen = [row for row in members if standby and row["mac_in_use"] in _members(port["bond_active_slave"])]
            found += [
                OvsInterface(
                    name=row["name"],
                    bridge=bridge["name"],
                    type=row["type"] or "system",
                    options=dict(row["options"][1]),
                    bond=port_id if len(members) > 1 else None,
                    active=len(members) == 1 or (row in chosen if chosen else row["link_state"] != "down"),
                    guests="iface-id" in dict(row["external_ids"][1]),
                    network_type=dict(port["other_config"][1]).get("network_type"),
                )
                for row in members
            ]
    return Switches(found)
