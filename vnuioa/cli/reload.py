"""`reload`, which is what `systemctl reload vnuioa` runs."""

import os
import signal
from typing import Annotated

import typer

from vnuioa.cli.options import Config, settings_from


def reload(
    context: typer.Context,
    pid: Annotated[int, typer.Argument(min=1, max=1 << 22, help="The daemon's process.")],
    config: Config = None,
) -> None:
    """Make the daemon read its configuration again, and fail if the file is bad."""
    # First, so that the daemon too says why it keeps what it has.
    os.kill(pid, signal.SIGHUP)
    settings_from(context, config)
