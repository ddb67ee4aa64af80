"""The entry point: the list of commands, and the one place where failures become messages."""

import gc
import sys
from importlib import import_module
from typing import Annotated

import typer

from vnuioa import __version__
from vnuioa.cli.options import Config
from vnuioa.cli.output import warn
from vnuioa.errors import Failure

# Each command's module, in the order of the help.
COMMANDS = {
    "topology": "describe",
    "inspect": "describe",
    "status": "status",
    "rails": "rails",
    "plan": "placing",
    "apply": "placing",
    "run": "placing",
    "undo": "switches",
    "pause": "switches",
    "resume": "switches",
    "rehome": "rehome",
    "release-holds": "rehome",
    "setup": "setup",
    "calibrate": "calibrate",
    "bench": "bench",
    "simulate": "simulate",
    "demo": "demo",
}
INTERNAL = ("release-holds",)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"vnuioa {__version__}")
        raise typer.Exit


def vnuioa(
    context: typer.Context,
    config: Config = None,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Keep KVM guests' vCPUs and memory beside the NIC that carries their traffic."""
    context.obj = config


def build_app(arguments: list[str]) -> typer.Typer:
    """Loads only the command that is asked for, if that is plain to see."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(vnuioa)
    for name in arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS:
        command = getattr(import_module(f"vnuioa.cli.{COMMANDS[name]}"), name.replace("-", "_"))
        app.command(name, hidden=name in INTERNAL)(command)
    return app


def main(arguments: list[str] | None = None) -> None:
    gc.set_threshold(50_000)  # a plan makes many small objects and no cycles; the default spends a fifth of it looking
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a guest's name need not fit the locale
    try:
        arguments = sys.argv[1:] if arguments is None else arguments
        build_app(arguments)(arguments, prog_name="vnuioa")
    except Failure as error:
        warn(str(error))
        sys.exit(error.exit_status)
    except OSError as error:
        advice = "; run this as root" if isinstance(error, PermissionError) else ""
        warn(f"{error.filename}: {error.strerror}{advice}" if error.filename else f"{error}{advice}")
        sys.exit(1)
