"""The front process: start-up, and the two ways down (a signal, or a device that has become unusable)."""

import asyncio
import logging
import os
import socket
import sys
import threading
import time
from types import FrameType

import uvicorn

from tensorwire_server.backends.cluster.local import LocalWorkers
from tensorwire_server.http.app import create_app
from tensorwire_server.http.guard import single_token
from tensorwire_server.http.outlets import is_delivering
from tensorwire_server.http.upgrade import UpgradingProtocol
from tensorwire_server.service.process import WorkerProcess
from tensorwire_server.service.service import Service, heartbeat_for
from tensorwire_server.service.team import Team
from tensorwire_server.settings import Settings
from tensorwire_server.worker.messages import Start
from tensorwire_shared.errors import InvalidArgumentError, UnavailableError
from tensorwire_shared.limits import IDLE_CONNECTION_SECONDS, MAX_CONNECTIONS

log = logging.getLogger("tensorwire")
_QUIET_TICKS = 3  # of 0.1 s: long enough for a client to ask for the result of the work that just finished
_FATAL_TICKS = 50  # long enough for /readyz and the status page to be seen failing, and for clients to be told why


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, url: str, grace: float) -> None:
        super().__init__(config)
        self._service, self._url, self._grace = service, url, grace
        self._deadline = float("inf")
        self._quiet = self._since_fatal = 0
        self._activity: object = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        print(f"Tensorwire is serving {', '.join(self._service.workers.facts.served)} at {self._url}", flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal lets accepted work finish; a second ends the wait."""
        self._deadline = time.monotonic() + (0 if self._service.draining else self._grace)
        self._service.draining = True

    async def on_tick(self, counter: int) -> bool:
        service = self._service
        if service.workers.failures:
            self._since_fatal += 1
            if self._since_fatal > _FATAL_TICKS and not service.draining:
                self.handle_exit(0, None)
        if service.draining:
            activity = await service.activity()
            is_quiet = activity == self._activity and not is_delivering()
            self._quiet, self._activity = self._quiet + 1 if is_quiet else 0, activity
        return await super().on_tick(counter) or self._quiet > _QUIET_TICKS or time.monotonic() > self._deadline


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        sock = socket.create_server(address[:2], family=family, backlog=MAX_CONNECTIONS)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno or 0) if isinstance(error, OSError) and (error.errno or 0) > 0 else error
        raise UnavailableError(f"cannot listen on {host}:{port}: {reason}") from None
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
    return sock


def _exit_with_parent() -> None:
    sys.stdin.buffer.raw.read()  # type: ignore[union-attr]
    os._exit(0)


def _log_places(service: Service, settings: Settings) -> None:
    facts = service.workers.facts
    if facts.gpu_problem and settings.places == ["auto"]:
        log.info("serving no GPU: %s", facts.gpu_problem)
    if service.data_dir:
        log.info("keeping files in %s", service.data_dir)
    for place in facts.served:
        kernels, problem = facts.places[place].kernels, facts.places[place].aten_problem
        log.info("kernels on %s: %s%s", place, ", ".join(kernels), f" (no ATen: {problem})" if problem else "")


def _configure(service: Service, settings: Settings) -> uvicorn.Config:
    authenticate = single_token(service, settings.token.get_secret_value()) if settings.token else None
    if settings.users is not None:
        authenticate = Team(service, settings.users).authenticate
    config = uvicorn.Config(
        create_app(service, authenticate, settings.allow_origin),
        http=UpgradingProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=1,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except OSError as error:
        raise InvalidArgumentError(f"cannot load {settings.tls_cert} and {settings.tls_key}: {error}") from None
    return config


async def _serve(settings: Settings, sock: socket.socket, first: WorkerProcess, with_parent: bool) -> bool:
    """Gives whether a device failed."""
    dask = settings.dask and settings.dask.strip()
    local = LocalWorkers() if dask and dask.lower() == "local" else None  # they end when this process does
    start = Start(
        places=settings.places,
        dask=local.address if local else dask,
        dask_chunk=settings.dask_chunk,
        aten=settings.kernels == "auto",
        optimise=settings.optimise,
        log_format=settings.log_format,
        quiet=with_parent,
        heartbeat=heartbeat_for(settings.lease),
    )
    service = Service(start, settings)
    try:
        await service.start(first)
        config = _configure(service, settings)
        host, port = sock.getsockname()[:2]
        url = f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        _log_places(service, settings)
        if with_parent:
            threading.Thread(target=_exit_with_parent, daemon=True).start()
        await _Server(config, service, url, settings.grace).serve([sock])
    finally:
        await service.close()
    return bool(service.workers.failures)


def serve(settings: Settings, with_parent: bool = False, first: WorkerProcess | None = None) -> None:
    """Serve until told to stop, then end the process. `first` is a worker that has been started ahead."""
    sock = _listen(settings.host, settings.port)
    serving = _serve(settings, sock, first or WorkerProcess(), with_parent)
    failed = asyncio.new_event_loop().run_until_complete(serving)
    logging.shutdown()
    os._exit(int(failed))
