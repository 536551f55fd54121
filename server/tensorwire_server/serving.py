"""The server process: start-up, and the two ways down (a signal, or a device that has become unusable)."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import threading
import time
from pathlib import Path
from types import FrameType

import uvicorn
from threadpoolctl import ThreadpoolController

from tensorwire_server.backends import machine
from tensorwire_server.backends.places import open_backends
from tensorwire_server.http.app import create_app
from tensorwire_server.http.guard import single_token
from tensorwire_server.http.programs import Served
from tensorwire_server.http.upgrade import UpgradingProtocol
from tensorwire_server.service.team import Team
from tensorwire_server.settings import Settings
from tensorwire_server.worker.engine import Engine
from tensorwire_shared.errors import InvalidArgumentError, UnavailableError
from tensorwire_shared.limits import IDLE_CONNECTION_SECONDS, MAX_CONNECTIONS, check_name

log = logging.getLogger("tensorwire")
_QUIET_TICKS = 3  # of 0.1 s: long enough for a client to ask for the result of the work that just finished
_FATAL_TICKS = 20  # long enough for /readyz to be seen failing, and for clients to be told why


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: Engine, url: str, grace: float) -> None:
        super().__init__(config)
        self._engine, self._url, self._grace = engine, url, grace
        self._deadline = float("inf")
        self._quiet = self._since_fatal = 0
        self._activity: object = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        print(f"Tensorwire is serving {', '.join(self._engine.planner.backends)} at {self._url}", flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal lets accepted work finish; a second ends the wait."""
        self._deadline = time.monotonic() + (0 if self._engine.draining else self._grace)
        self._engine.draining = True

    async def on_tick(self, counter: int) -> bool:
        engine = self._engine
        if engine.draining:
            activity = engine.activity()
            busy = activity != self._activity or any(s.busy or s.transferring for s in engine.sessions_of(None))
            self._quiet, self._activity = 0 if busy else self._quiet + 1, activity
        self._since_fatal += engine.fatal is not None
        done = self._quiet > _QUIET_TICKS or time.monotonic() > self._deadline or self._since_fatal > _FATAL_TICKS
        return await super().on_tick(counter) or done


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        sock = socket.create_server(address[:2], family=family, backlog=MAX_CONNECTIONS)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno or 0) if isinstance(error, OSError) and (error.errno or 0) > 0 else error
        raise UnavailableError(f"cannot listen on {host}:{port}: {reason}") from None
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
    return sock


def _allow_many_sockets() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 8 * MAX_CONNECTIONS
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted if hard < 0 else min(hard, wanted)), hard))


def _limit_blas_threads() -> None:
    """BLAS counts the machine's cores, of which a container may be allowed few."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(machine.cpu_count()))  # for SciPy's own, which loads later
    for library in ThreadpoolController().lib_controllers:
        library.set_num_threads(min(library.num_threads, machine.cpu_count()))


def _load_programs(engine: Engine, pairs: list[str]) -> None:
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not path or "/" in name or check_name(name, "a program's name") in engine.everyone.programs:
            raise InvalidArgumentError(f"--program takes NAME=FILE, with each name once and no / in it, not {pair!r}")
        try:
            data = Path(path).expanduser().read_bytes()
        except OSError as error:
            raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
        engine.everyone.programs[name] = Served(engine, engine.everyone, data, path)


def _follow_capacity(engine: Engine) -> None:
    for place, backend in engine.planner.backends.items():
        if backend.can_grow:
            engine.pools[place].resize(backend.capacity())
            for user in [engine.everyone, *list(engine.users.values())]:
                user.accounts[place].set_limit(user.accounts[place].quota)


def _exit_with_parent(engine: Engine) -> None:
    sys.stdin.buffer.raw.read()  # type: ignore[union-attr]
    engine.close()
    os._exit(0)


def serve(settings: Settings, with_parent: bool = False) -> None:
    """Serve until told to stop, then end the process."""
    sock = _listen(settings.host, settings.port)
    _allow_many_sockets()
    _limit_blas_threads()
    backends, gpu_problem = open_backends(
        settings.places, settings.dask, settings.dask_chunk, settings.kernels == "auto"
    )
    engine = Engine(backends, gpu_problem, settings.memory_limit, settings.lease, settings.optimise)
    if settings.memory_limit is None:
        engine.chores.append(lambda: _follow_capacity(engine))
    try:
        _load_programs(engine, settings.program)
        authenticate = single_token(engine, settings.token.get_secret_value()) if settings.token else None
        if settings.users is not None:
            authenticate = Team(engine, settings.users).authenticate
        config = uvicorn.Config(
            create_app(engine, authenticate),
            http=UpgradingProtocol,
            ws="none",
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
        host, port = sock.getsockname()[:2]
        url = f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        if gpu_problem and settings.places == ["auto"]:
            log.info("serving no GPU: %s", gpu_problem)
        for place, backend in backends.items():
            sources, problem = backend.sources()
            log.info("kernels on %s: %s%s", place, ", ".join(sources), f" (no ATen: {problem})" if problem else "")
        if with_parent:
            threading.Thread(target=_exit_with_parent, args=(engine,), daemon=True).start()
        asyncio.new_event_loop().run_until_complete(_Server(config, engine, url, settings.grace).serve([sock]))
    finally:
        engine.close()
    logging.shutdown()
    os._exit(1 if engine.fatal else 0)  # a kernel that outlasted the grace period cannot be joined
