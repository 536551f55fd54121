"""The `tensorwire` command."""

import sys
from typing import Annotated

import typer

from tensorwire_server.cli import admin, serve, tokens
from tensorwire_shared import __version__
from tensorwire_shared.errors import TensorwireError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, no_args_is_help=True)
app.command()(serve.serve)
app.command()(admin.status)
app.add_typer(admin.sessions, name="sessions")
app.command()(admin.unpublish)
app.add_typer(tokens.app, name="token")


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


def main() -> None:
    try:
        sys.exit(app(prog_name="tensorwire", standalone_mode=False))
    except TensorwireError as error:
        sys.exit(f"tensorwire: {error}")
    except typer.Abort:
        sys.exit(130)
    except typer.TyperException as error:
        message = error.format_message()
        print(message if message.startswith("Usage:") else f"tensorwire: {message} See --help.", file=sys.stderr)
        sys.exit(2)
