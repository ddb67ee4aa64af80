"""Whether a host is healthy, from what `status`, `doctor` and `history` say. Pure."""

from __future__ import annotations

from typing import Any

# Warnings of `doctor` that mean vNUIOA itself does not work. Its other warnings are about the host.
OUR_WARNINGS = ("hook-", "daemon-", "apparmor-", "selinux-")


def daemon_faults(status: dict[str, Any], mode: str, asked: float) -> list[str]:
    """Only a tick after the question shows that the daemon is ticking now."""
    if not status["daemon"]:
        return ["the daemon is not reporting"]
    if status["daemon"]["written"] < asked:
        return ["the daemon has stopped ticking"]
    if status["mode"] != mode:
        return [f"the daemon runs in mode {status['mode']}, not {mode}"]
    return []


def unit_faults(unit: dict[str, Any], since_monotonic: float) -> list[str]:
    if not unit["running"]:
        return ["vnuioa.service is not running"]
    if unit["restarts"] and unit["started"] >= since_monotonic:
        return ["the daemon died, and systemd started it again"]
    return []


def doctor_faults(doctor: dict[str, Any], *, hook: bool, daemon: bool) -> list[str]:
    """`hook` and `daemon` say which of the two the host should have."""

    def counts(finding: dict[str, Any]) -> bool:
        name, severity = finding["id"], finding["severity"]
        if name == "hook-missing" or (name == "check-incomplete" and finding["subject"] == "hook"):
            return hook
        if name.startswith("daemon-") and not daemon:
            return False
        return severity == "error" or (severity == "warning" and name.startswith(OUR_WARNINGS))

    return [f"{finding['id']}: {finding['message'].rstrip('.')}" for finding in doctor["findings"] if counts(finding)]


def harm_faults(history: dict[str, Any], allowed: int) -> list[str]:
    reverted = [action for action in history["actions"] if action["reverted"]]
    # repr, because a guest's name may hold control codes.
    return [f"{action['vm']!r}: {action['detail']}" for action in reverted] if len(reverted) > allowed else []
