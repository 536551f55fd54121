"""The `tensorwire` command."""

import logging
import sys
from typing import Annotated, Any

import typer

from tensorwire_shared import __version__
from tensorwire_shared.errors import TensorwireError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, no_args_is_help=True)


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


def _flag(metavar: str, help: str) -> Any:
    return typer.Option(None, metavar=metavar, help=help, show_default=False)


@app.command()
def serve(
    context: typer.Context,
    host: str | None = _flag("ADDRESS", "Where to listen. Beyond loopback a token is required. Default: 127.0.0.1."),
    port: str | None = _flag("NUMBER", "0 picks a free port. Default: 7470."),
    places: str | None = _flag(
        "LIST", "Such as gpu:0,cpu; the first is the default. Default: auto, every GPU and then cpu."
    ),
    token: str | None = _flag("TOKEN", "The token that clients must send."),
    memory_limit: str | None = _flag(
        "SIZE", "For each place, such as 8GiB. Default: 75% of RAM, 90% of a GPU's free memory."
    ),
    lease: str | None = _flag("SECONDS", "How long a session outlives its client. Default: 600."),
    grace: str | None = _flag("SECONDS", "How long accepted work may take after SIGTERM. Default: 30."),
    tls_cert: str | None = _flag("FILE", "A certificate chain in PEM, to serve HTTPS."),
    tls_key: str | None = _flag("FILE", "Its private key."),
    program: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE", help="Serve a saved program to everyone. Repeatable.")
    ] = None,
    optimise: bool | None = typer.Option(None, help="Fuse kernels and reuse buffers. Default: on.", show_default=False),
    with_parent: bool = typer.Option(False, hidden=True),
) -> None:
    """Run a server. Each option is also a variable, such as TENSORWIRE_MEMORY_LIMIT."""
    from tensorwire_server.serving import serve as run
    from tensorwire_server.settings import load_settings

    flags = {**context.params, "program": program or None, "with_parent": None}
    settings = load_settings(flags)
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("tensorwire").setLevel(logging.ERROR if with_parent else logging.INFO)
    run(settings, with_parent)


def main() -> None:
    try:
        app(prog_name="tensorwire")
    except TensorwireError as error:
        sys.exit(f"tensorwire: {error}")
