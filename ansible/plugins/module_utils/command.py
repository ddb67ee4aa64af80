"""Runs `vnuioa` and reads its JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

INSTALLED = ("/usr/bin/vnuioa",)


class CommandFailed(Exception):
    pass


def run(module: Any, *words: str, cwd: str | None = None) -> str:
    status, out, err = module.run_command(list(words), cwd=cwd, expand_user_and_vars=False, handle_exceptions=False)
    if status:
        raise CommandFailed(f"{words[0]} failed: {err.strip() or out.strip() or f'exit status {status}'}")
    return out


def ask(module: Any, *arguments: str, program: Sequence[str] = INSTALLED) -> dict[str, Any]:
    """The exit status is not the test: `doctor` answers and exits with 1 when it finds a fault."""
    _, out, err = module.run_command([*program, *arguments, "--json"], expand_user_and_vars=False)
    try:
        return json.loads(out)
    except ValueError:
        raise CommandFailed(f"`vnuioa {arguments[0]}` failed: {err.strip() or 'it printed no JSON'}") from None
