"""The entry point: the list of commands, and the one place where failures become messages."""

import gc
import sys
from typing import Annotated

import typer

from vnuioa import __version__
from vnuioa.cli import demo, describe, placing, rehome, setup, simulate, status, switches
from vnuioa.cli.options import Config
from vnuioa.cli.output import warn
from vnuioa.errors import Failure

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    describe.topology,
    describe.inspect,
    status.status,
    placing.plan,
    placing.apply,
    placing.run,
    switches.undo,
    switches.pause,
    switches.resume,
    rehome.rehome,
    setup.setup,
    simulate.simulate,
    demo.demo,
):
    app.command()(command)
app.command(hidden=True)(rehome.release_holds)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"vnuioa {__version__}")
        raise typer.Exit


@app.callback()
def vnuioa(
    context: typer.Context,
    config: Config = None,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Keep KVM guests' vCPUs and memory beside the NIC that carries their traffic."""
    context.obj = config


def main(arguments: list[str] | None = None) -> None:
    gc.set_threshold(50_000)  # a plan makes many small objects and no cycles; the default spends a fifth of it looking
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a guest's name need not fit the locale
    try:
        app(arguments, prog_name="vnuioa")
    except Failure as error:
        warn(str(error))
        sys.exit(error.exit_status)
    except OSError as error:
        advice = "; run this as root" if isinstance(error, PermissionError) else ""
        warn(f"{error.filename}: {error.strerror}{advice}" if error.filename else f"{error}{advice}")
        sys.exit(1)
