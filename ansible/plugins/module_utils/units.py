"""What systemd says of a service."""

from __future__ import annotations

from typing import Any


def read_unit(module: Any, name: str) -> dict[str, Any]:
    properties = "--property=ActiveState,UnitFileState,NRestarts,ExecMainStartTimestampMonotonic"
    out = module.run_command(["systemctl", "show", properties, f"{name}.service"])[1]
    values = dict(line.split("=", 1) for line in out.splitlines() if "=" in line)
    return {
        "running": values.get("ActiveState") in ("active", "reloading"),
        "enabled": values.get("UnitFileState") == "enabled",
        "restarts": int(values.get("NRestarts") or 0),  # by systemd, after a failure
        "started": int(values.get("ExecMainStartTimestampMonotonic") or 0) / 1e6,
    }
