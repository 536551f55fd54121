"""`tensorwire serve`."""

import os
from typing import Annotated, Any

import typer

from tensorwire_shared.errors import UnsupportedError


def _flag(metavar: str, help: str) -> Any:
    return typer.Option(None, metavar=metavar, help=help, show_default=False)


def serve(
    context: typer.Context,
    host: str | None = _flag("ADDRESS", "Where to listen. Beyond loopback a token is required. Default: 127.0.0.1."),
    port: str | None = _flag("NUMBER", "0 picks a free port. Default: 7470."),
    places: str | None = _flag("LIST", "Such as gpu:0,cpu; the first is the default. Default: every GPU, then cpu."),
    token: str | None = _flag("TOKEN", "The token of a server with one user."),
    token_file: str | None = _flag("FILE", "A file that holds that token."),
    users: str | None = _flag("FILE", "A team's users file, from `tensorwire token add`."),
    memory_limit: str | None = _flag("SIZE", "For each place, such as 8GiB. Default: 75% of RAM, 90% of a GPU."),
    lease: str | None = _flag("SECONDS", "How long a session outlives its client. Default: 600."),
    max_lease: str | None = _flag("SECONDS", "The longest lease that a client may ask for. Default: 86400, a day."),
    data_dir: str | None = _flag("DIR", "Keep users' files, stored programs and earlier uploads here."),
    cache_size: str | None = _flag("SIZE", "Of the earlier uploads kept for each user; 0 keeps none. Default: 32GiB."),
    grace: str | None = _flag("SECONDS", "How long accepted work may take after SIGTERM. Default: 30."),
    tls_cert: str | None = _flag("FILE", "A certificate chain in PEM, to serve HTTPS."),
    tls_key: str | None = _flag("FILE", "Its private key."),
    program: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE", help="Serve a saved program to everyone. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Let this web app call from a browser. Repeatable.")
    ] = None,
    dask: str | None = _flag("ADDRESS", "A Dask scheduler, for the place cluster; or local, to start workers here."),
    dask_chunk: str | None = _flag("SIZE", "The size of a float64 chunk on the cluster. Default: 32MiB."),
    log_format: str | None = _flag("text|json", "Default: text."),
    kernels: str | None = _flag("auto|plain", "plain leaves PyTorch's kernels out. Default: auto."),
    optimise: bool | None = typer.Option(None, help="Fuse kernels and reuse buffers. Default: on.", show_default=False),
    with_parent: bool = typer.Option(False, hidden=True),
) -> None:
    """Run a server. Each option is also a variable, such as TENSORWIRE_MEMORY_LIMIT."""
    if os.name != "posix":
        raise UnsupportedError("the server needs a POSIX system, such as Linux; on Windows, run it in WSL or Docker")
    from tensorwire_server.service.process import WorkerProcess

    first = WorkerProcess()  # it loads its libraries while this process loads its own
    # Imported here, so that the other commands start quickly.
    from tensorwire_server import logs, serving
    from tensorwire_server.settings import load_settings

    if (token, token_file, users) != (None, None, None):
        # The three are one choice, which a flag settles. A shell often holds TENSORWIRE_TOKEN for its clients.
        for name in "TOKEN", "TOKEN_FILE", "USERS":
            os.environ.pop(f"TENSORWIRE_{name}", None)
    lists = {"program": program or None, "allow_origin": allow_origin or None}
    settings = load_settings({**context.params, **lists, "with_parent": None})
    logs.configure(settings.log_format, quiet=with_parent)
    serving.serve(settings, with_parent, first)
