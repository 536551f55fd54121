"""How a server is reached: by its URL, through ssh, or by starting a private one."""

import os
from typing import NamedTuple

from tensorwire.connection.endpoint import Endpoint
from tensorwire.connection.private import PrivateServer
from tensorwire.connection.tunnel import Tunnel, is_ssh
from tensorwire_shared.addresses import check_token


class Route(NamedTuple):
    endpoint: Endpoint
    server: PrivateServer | None = None
    tunnel: Tunnel | None = None

    def stop(self) -> None:
        for process in self.server, self.tunnel:
            if process is not None:
                process.stop()


def route_to(url: str | None, token: str | None, ca_file: str | os.PathLike[str] | None = None) -> Route:
    """The defaults are TENSORWIRE_URL, TENSORWIRE_TOKEN and TENSORWIRE_CA_FILE."""
    url = url or os.environ.get("TENSORWIRE_URL", "").strip()
    token, ca_file = token or os.environ.get("TENSORWIRE_TOKEN"), ca_file or os.environ.get("TENSORWIRE_CA_FILE")
    if not url:
        server = PrivateServer()
        return Route(Endpoint(server.url, server.token), server)
    if not is_ssh(url):
        return Route(Endpoint(url, token, ca_file or None))
    check_token(token)
    tunnel = Tunnel(str(url))
    endpoint = Endpoint(tunnel.url, token)
    endpoint.name, endpoint.trouble, endpoint.is_tunnelled = tunnel.name, tunnel.trouble, True
    return Route(endpoint, tunnel=tunnel)
