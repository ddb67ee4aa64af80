"""Answers on Open vSwitch's two sockets, for the ports that need DPDK or a switchdev NIC."""

import json
import socket
import threading
from contextlib import suppress
from pathlib import Path


def _map(pairs):
    return ["map", list((pairs or {}).items())]


def _set(members):
    return members[0] if len(members) == 1 else ["set", members]


class FakeOvs:
    def __init__(self, root):
        self.tables = {"Bridge": [], "Port": [], "Interface": []}
        self.answers = {}
        self.hung = False
        self._bridges, self._listeners = {}, []
        run = Path(root, "run/openvswitch")
        run.mkdir(parents=True)
        (run / "ovs-vswitchd.pid").write_text("77\n")
        for name in ("db.sock", "ovs-vswitchd.77.ctl"):
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(str(run / name))
            listener.listen()
            self._listeners.append(listener)
            threading.Thread(target=self._serve, args=(listener,), daemon=True).start()

    def close(self):
        for listener in self._listeners:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def add(self, bridge, name, kind="", options=None, *, members=None, network=None, guest=False, **port):
        """`members` maps a bond's interfaces to their link state. An interface's MAC address is its name."""
        if bridge not in self._bridges:
            self._bridges[bridge] = []
            self.add(bridge, bridge, "internal")
        members = members or {name: "up"}
        for member, state in members.items():
            row = {"_uuid": ["uuid", f"i-{member}"], "name": member, "type": kind, "options": _map(options)}
            row |= {"external_ids": _map(guest and {"iface-id": "x"}), "link_state": state, "mac_in_use": member}
            self.tables["Interface"].append(row)
        row = {"_uuid": ["uuid", name], "interfaces": _set([["uuid", f"i-{member}"] for member in members])}
        row |= {"other_config": _map(network and {"network_type": network})}
        self.tables["Port"].append(row | {"bond_mode": _set([]), "bond_active_slave": _set([])} | port)
        self._bridges[bridge].append(["uuid", name])
        self.tables["Bridge"] = [{"name": key, "ports": _set(ports)} for key, ports in self._bridges.items()]

    def patch(self, first, second):
        for here, there in ((first, second), (second, first)):
            self.add(here, f"{here}>{there}", "patch", {"peer": f"{there}>{here}"})

    def _serve(self, listener):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    request = json.loads(connection.recv(1 << 16))
                    if self.hung:
                        connection.recv(1)
                        continue
                    result = self.answers.get(request["method"])
                    if request["method"] == "transact":
                        result = [{"rows": self.tables[select["table"]]} for select in request["params"][1:]]
                    connection.sendall(json.dumps({"id": request["id"], "result": result, "error": None}).encode())
