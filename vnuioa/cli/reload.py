"""`reload`, which is what `systemctl reload vnuioa` runs."""

import os
import signal
import time
from typing import Annotated

import typer

from vnuioa.cli.options import Config, config_path, settings_from
from vnuioa.errors import BadInput
from vnuioa.host.kernel_files import read_text
from vnuioa.store.config import settings_or_last_good
from vnuioa.store.reload_answer import await_answer

ANSWER_S = 80.0  # systemd waits 90


def reload(
    context: typer.Context,
    pid: Annotated[int, typer.Argument(min=1, max=1 << 22, help="The daemon's process.")],
    config: Config = None,
) -> None:
    """Make the daemon read its configuration again, and fail if it refuses."""
    places, asked = settings_or_last_good(config_path(context, config))[0], time.monotonic()
    # Whatever the file holds, so that the daemon too says why it keeps what it has.
    os.kill(pid, signal.SIGHUP)
    if read_text(f"{places.runtime_dir}/daemon.lock") != str(pid):
        settings_from(context, config)
        raise BadInput(f"process {pid} does not use {places.runtime_dir}; a change of runtime_dir needs a restart")
    if refusal := await_answer(places, pid, asked, ANSWER_S).refusal:
        raise BadInput(refusal)
