"""The `tensorwire` command."""

import runpy
import sys
from typing import Annotated

import typer

from tensorwire_server.cli import admin, serve, tokens
from tensorwire_shared import __version__
from tensorwire_shared.errors import TensorwireError, one_line

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(serve.serve)
app.command()(admin.status)
app.add_typer(admin.sessions, name="sessions")
app.add_typer(admin.workers, name="workers")
app.command()(admin.unpublish)
app.add_typer(tokens.app, name="token")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def files() -> None:
    """List, put, get and remove your files on a server."""
    runpy.run_module("tensorwire", run_name="__main__")  # it is the client's command, which a light install has too


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tensorwire {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tensorwire: write array code on one machine; the tensors live, and the kernels run, on another."""


def _explain(error: typer.TyperException) -> str:
    message = error.format_message()
    if message.startswith("Usage:"):  # the help, for a command given with no arguments
        return message
    command = getattr(getattr(error, "ctx", None), "command_path", None)
    advice = f"`{command} --help`" if command else "--help"
    return f"tensorwire: {one_line(message)}{'' if message.endswith(('.', '?')) else '.'} See {advice}."


def main() -> None:
    try:
        sys.exit(app(prog_name="tensorwire", standalone_mode=False))
    except TensorwireError as error:
        sys.exit(f"tensorwire: {one_line(str(error))}")
    except typer.Abort:
        sys.exit(130)
    except typer.TyperException as error:
        print(_explain(error), file=sys.stderr)
        sys.exit(2)
