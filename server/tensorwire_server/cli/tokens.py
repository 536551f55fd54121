"""`tensorwire token`: edit a team's users file."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tensorwire_server import users_file
from tensorwire_server.cli.tables import print_table
from tensorwire_shared.limits import format_size

app = typer.Typer(help="Edit a team's users file. A running server sees the change at once.", no_args_is_help=True)
File = Annotated[Path, typer.Option("--users", metavar="FILE", envvar="TENSORWIRE_USERS", help="The users file.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The user's name.")]


@app.command()
def add(
    name: Name,
    users: File,
    memory: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[PLACE=]SIZE", help="Their limit on each place, or on one. Repeatable. Default: the place's."
        ),
    ] = None,
    disk: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Their limit in the server's --data-dir. Default: none.")
    ] = None,
    admin: Annotated[bool, typer.Option("--admin", help="May see and close everyone's sessions.")] = False,
) -> None:
    """Add a user and print their token. Only its hash is kept."""
    print(users_file.add(users, name, memory or [], admin, disk))


@app.command("list")
def list_users(users: File) -> None:
    """List the users and their limits."""
    rows, entries = [], users_file.read(users)
    for name, entry in entries.items():
        limits = [
            f"{place}={format_size(n)}".removeprefix(f"{users_file.DEFAULT}=") for place, n in entry.memory.items()
        ]
        disk = "no limit" if entry.disk is None else format_size(entry.disk)
        rows.append((name, "admin" if entry.admin else "user", ", ".join(limits) or "the place's", disk))
    has_disk = any(entry.disk is not None for entry in entries.values())
    print_table("NAME ROLE MEMORY" + " DISK" * has_disk, [row[: 3 + has_disk] for row in rows])


@app.command()
def revoke(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The user's name, or their token.")], users: File
) -> None:
    """Remove a user. The server closes their sessions, and frees their memory. Their files stay."""
    print(f"revoked the token of {users_file.revoke(users, name)!r}", file=sys.stderr)
