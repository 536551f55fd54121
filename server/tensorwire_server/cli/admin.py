"""Commands that talk to a running server."""

import json
import os
import shlex
import ssl
import sys
from typing import Annotated, Any
from urllib.parse import quote

import typer

from tensorwire_server.cli.tables import print_table
from tensorwire_shared.addresses import DEFAULT_PORT, check_token, parse_address
from tensorwire_shared.errors import (
    InvalidArgumentError,
    ProtocolError,
    SessionLostError,
    UnavailableError,
    from_code,
    one_line,
)
from tensorwire_shared.limits import format_size

sessions = typer.Typer(help="Manage a running server's sessions.", no_args_is_help=True)
workers = typer.Typer(help="Manage the processes in which users' work runs.", no_args_is_help=True)
_LOCAL = f"http://127.0.0.1:{DEFAULT_PORT}"
_PATIENCE_SECONDS = 30
Url = Annotated[str, typer.Option("--url", metavar="URL", envvar="TENSORWIRE_URL", help="The server.")]
Token = Annotated[
    str, typer.Option("--token", metavar="TOKEN", envvar="TENSORWIRE_TOKEN", help="Your token.", show_default=False)
]


def _trusted() -> ssl.SSLContext:
    path = os.environ.get("TENSORWIRE_CA_FILE")
    try:
        return ssl.create_default_context(cafile=os.path.expanduser(path) if path else None)
    except OSError as error:
        raise InvalidArgumentError(f"cannot load TENSORWIRE_CA_FILE, {path}: {error.strerror}") from None


def _request(method: str, url: str, token: str, path: str, field: str | None = None) -> Any:
    """The reply, which must have `field`; or nothing, from a route that has none."""
    import httpx

    if url.strip().lower().startswith("ssh://"):
        there = shlex.join(["ssh", url.strip().partition("?")[0].rstrip("/"), "tensorwire", *sys.argv[1:]])
        raise InvalidArgumentError(f"this command opens no tunnel; run it on the server: {there}")
    address, token = parse_address(url), check_token(token)
    trusted = address.secure and _trusted()
    try:
        response = httpx.request(
            method,
            address.url + path,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            trust_env=not address.is_local,
            verify=trusted,
            timeout=_PATIENCE_SECONDS,
        )
    except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
        advice = "; if it is self-signed, set TENSORWIRE_CA_FILE" * ("CERTIFICATE_VERIFY_FAILED" in str(error))
        raise UnavailableError(f"cannot reach a Tensorwire server at {address.url}: {error}{advice}") from None
    if field is None and response.status_code == 204:
        return None
    try:
        body = response.json()
        if response.is_success and field in body:
            return body
        refusal = from_code(body["error"]["code"], body["error"]["message"])
    except (ValueError, KeyError, TypeError):
        refusal = ProtocolError(f"{address.url} answers {response.status_code}, and not as a Tensorwire server does")
    raise refusal


def _age(seconds: float) -> str:
    return next(
        (f"{seconds // n:.0f} {unit}" for n, unit in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= n),
        f"{seconds:.0f} s",
    )


def status(
    url: Annotated[str, typer.Argument(metavar="URL", envvar="TENSORWIRE_URL", help="The server.")] = _LOCAL,
    token: Token = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    url_option: Annotated[str, typer.Option("--url", hidden=True)] = "",  # as the other commands spell it
) -> None:
    """Show a server's places, and who holds their memory."""
    url = url_option or url
    state = _request("GET", url, token, "/v1/status", "places")
    if as_json:
        print(json.dumps(state, indent=2))
        return
    viewer = repr(state["user"]) + " (admin)" * state["admin"]
    print(f"Tensorwire {state['version']} at {parse_address(url).url}, as {viewer}\n")
    for line in _warnings(state):
        print(one_line(line), end="\n\n")
    sizes = ("used", "limit", "your_used", "your_limit")
    print_table(
        "PLACE USED LIMIT YOURS YOUR_LIMIT DEVICE",
        [(p["place"], *(format_size(p[key]) for key in sizes), p["description"]) for p in state["places"]],
    )
    print()
    print_table(
        "SESSION USER STATE AGE TENSORS MEMORY OPS CLIENT",
        [
            (s["id"], s["user"], s["state"], _age(s["age"]), s["tensors"], _memory(s), s["ops"], s["label"])
            for s in state["sessions"]
        ],
    )
    for key, title in ("published", "PUBLISHED"), ("programs", "PROGRAM"):
        if rows := [(p["name"], p["user"], _age(p["age"]), p["tensors"], _memory(p)) for p in state.get(key, ())]:
            print()
            print_table(f"{title} USER AGE TENSORS MEMORY", rows)
    if rows := [(w["pid"], w["user"], w["state"], _age(w["age"]), _memory(w)) for w in state.get("workers", ())]:
        print()
        print_table("WORKER USER STATE AGE OTHER_MEMORY", rows)


def _memory(row: dict[str, Any]) -> str:
    return format_size(row["bytes"])


def _warnings(state: dict[str, Any]) -> list[str]:
    stopping = ["The server is shutting down."] if state.get("state") == "stopping" else []
    return stopping + [f"{p['place']} is unusable: {p['problem']}" for p in state["places"] if p.get("problem")]


@sessions.command()
def close(
    ids: Annotated[list[str], typer.Argument(metavar="ID", help="From `tensorwire status`.")],
    url: Url = _LOCAL,
    token: Token = "",
) -> None:
    """Close sessions and free their tensors. An admin may close anyone's."""
    missed = False
    for id in dict.fromkeys(map(str.strip, ids)):
        try:
            _request("DELETE", url, token, f"/v1/sessions/{_segment(id)}")
            print(f"closed {id}")
        except SessionLostError as error:  # one that has ended by itself must not spare the rest
            print(f"tensorwire: {one_line(str(error))}", file=sys.stderr)
            missed = True
    for row in _request("GET", url, token, "/v1/status", "places")["sessions"]:
        if row["state"] == "closing" and row["id"] in map(str.strip, ids):
            command = f"tensorwire workers stop --user={shlex.quote(one_line(row['user']))}"
            print(
                f"{row['id']} keeps its memory until its kernel ends, which is within seconds if its user holds "
                f"nothing else. `{command}` ends it now, with all their work."
            )
    if missed:
        raise typer.Exit(1)


@workers.command()
def stop(
    user: Annotated[str, typer.Option(help="Whose it is, for an admin.", show_default=False)] = "",
    url: Url = _LOCAL,
    token: Token = "",
) -> None:
    """End a worker, even in the middle of a kernel. Its user's sessions, published names and programs end with it."""
    lost = _request("DELETE", url, token, "/v1/worker" + (f"?user={_segment(user)}" if user else ""), "sessions")
    counts = ", ".join(f"{key}: {lost[key]}" for key in ("sessions", "published", "programs"))
    print(f"stopped the worker of {lost['user']!r} ({counts})")


def unpublish(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The published name.")],
    user: Annotated[str, typer.Option(help="Whose it is, for an admin.", show_default=False)] = "",
    url: Url = _LOCAL,
    token: Token = "",
) -> None:
    """Remove a published name, and free its tensors."""
    _request("DELETE", url, token, f"/v1/published/{_segment(name)}" + (f"?user={_segment(user)}" if user else ""))
    print(f"removed {name!r}")


def _segment(text: str) -> str:
    return quote(os.fsencode(text), safe="").replace(".", "%2E")
