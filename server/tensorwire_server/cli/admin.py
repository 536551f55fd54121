"""Commands that talk to a running server."""

import json
import os
import ssl
from typing import Annotated, Any
from urllib.parse import quote

import typer

from tensorwire_server.cli.tables import print_table
from tensorwire_shared.addresses import DEFAULT_PORT, check_token, parse_address
from tensorwire_shared.errors import ProtocolError, UnavailableError, from_code
from tensorwire_shared.limits import format_size

sessions = typer.Typer(help="Manage a running server's sessions.", no_args_is_help=True)
_LOCAL = f"http://127.0.0.1:{DEFAULT_PORT}"
Url = Annotated[str, typer.Option(envvar="TENSORWIRE_URL", help="The server.")]
Token = Annotated[str, typer.Option(envvar="TENSORWIRE_TOKEN", help="Your token.", show_default=False)]


def _request(method: str, url: str, token: str, path: str) -> Any:
    import httpx

    address, token = parse_address(url), check_token(token)
    try:
        response = httpx.request(
            method,
            address.url + path,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            trust_env=not address.is_local,
            verify=address.secure and ssl.create_default_context(cafile=os.environ.get("TENSORWIRE_CA_FILE") or None),
        )
    except (httpx.HTTPError, OSError) as error:
        raise UnavailableError(f"cannot reach a Tensorwire server at {address.url}: {error}") from None
    try:
        body = None if response.status_code == 204 else response.json()
        error_fields = None if response.is_success else (body["error"]["code"], body["error"]["message"])
    except (ValueError, KeyError, TypeError):
        raise ProtocolError(
            f"{address.url} answers {response.status_code}, and not as a Tensorwire server does"
        ) from None
    if error_fields:
        raise from_code(*error_fields)
    return body


def _age(seconds: float) -> str:
    return next(
        (f"{seconds // n:.0f} {unit}" for n, unit in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= n),
        f"{seconds:.0f} s",
    )


def status(
    url: Annotated[str, typer.Argument(envvar="TENSORWIRE_URL", help="The server.")] = _LOCAL,
    token: Token = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a server's places, memory, sessions and published tensors."""
    state = _request("GET", url, token, "/v1/status")
    if as_json:
        print(json.dumps(state, indent=2))
        return
    print(
        f"Tensorwire {state['version']} at {parse_address(url).url}, as {state['user']!r}{' (admin)' * state['admin']}\n"
    )
    sizes = ("used", "limit", "your_used", "your_limit")
    print_table(
        "PLACE USED LIMIT YOURS YOUR_LIMIT DEVICE",
        [(p["place"], *(format_size(p[key]) for key in sizes), p["description"]) for p in state["places"]],
    )
    print()
    print_table(
        "SESSION USER STATE AGE TENSORS MEMORY OPS CLIENT",
        [
            (
                s["id"],
                s["user"],
                s["state"],
                _age(s["age"]),
                s["tensors"],
                format_size(s["bytes"]),
                s["ops"],
                s["label"],
            )
            for s in state["sessions"]
        ],
    )
    if state["published"]:
        print()
        print_table(
            "PUBLISHED USER AGE TENSORS MEMORY",
            [(p["name"], p["user"], _age(p["age"]), p["tensors"], format_size(p["bytes"])) for p in state["published"]],
        )


@sessions.command()
def close(
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="From `tensorwire status`.")],
    url: Url = _LOCAL,
    token: Token = "",
) -> None:
    """Close sessions and free their tensors. An admin may close anyone's."""
    for id in ids:
        _request("DELETE", url, token, f"/v1/sessions/{_segment(id.strip())}")
        print(f"closed {id}")


def unpublish(
    name: Annotated[str, typer.Argument(help="The published name.")],
    user: Annotated[str, typer.Option(help="Whose it is, for an admin.", show_default=False)] = "",
    url: Url = _LOCAL,
    token: Token = "",
) -> None:
    """Remove a published name, and free its tensors."""
    _request("DELETE", url, token, f"/v1/published/{_segment(name)}" + (f"?user={_segment(user)}" if user else ""))
    print(f"removed {name!r}")


def _segment(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E")
