"""Options that several commands share."""

import os
from typing import Annotated

import typer

from vnuioa.config import load_settings
from vnuioa.model.settings import Settings

Config = Annotated[
    str | None, typer.Option("--config", metavar="FILE", help="Read this instead of /etc/vnuioa/config.toml.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")]
OptionalGuest = Annotated[
    str | None, typer.Argument(metavar="[GUEST]", help="A guest's name or UUID. Without it, all guests.")
]


def config_path(context: typer.Context, config: str | None) -> str | None:
    """--config may stand before the command or after it."""
    path = config or context.find_root().obj
    return os.path.abspath(path) if path else None


def settings_from(context: typer.Context, config: str | None) -> Settings:
    return load_settings(config_path(context, config))
