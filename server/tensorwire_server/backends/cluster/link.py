"""The connection to a Dask scheduler. Every wait here ends when its op is cancelled or the cluster is gone."""

import asyncio
import concurrent.futures
import contextlib
import copy
import itertools
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

from distributed import Client, KilledWorker
from distributed.comm import get_address_host_port

from tensorwire_server.backends.base import check_cancelled
from tensorwire_shared.errors import UnavailableError

log = logging.getLogger("tensorwire")
_START_SECONDS = 30  # for the scheduler and a first worker to come up
_SILENT_SECONDS = 30  # a scheduler that is given a large graph may not answer for a while
_NO_WORKER_SECONDS = 10  # long enough for Dask to restart one
_RETRY_SECONDS = 2
_POLL_SECONDS = 0.2
_LOST = "the cluster lost a tensor that it cannot compute again, since a worker or the scheduler stopped"


async def _computed(future: Any) -> None:
    """Wait until a worker holds the result, or raise the task's error."""
    if future.status != "finished":
        await future.exception(asynchronous=True)
    if future.status in ("error", "cancelled"):
        await future


class Link:
    def __init__(self, address: str, is_required: bool) -> None:
        self.address = address
        self.client: Any = None
        self.workers: dict[str, int] = {}  # the memory limit of each
        self._answered = self._staffed = time.monotonic()
        self._turn = itertools.count()
        try:
            get_address_host_port(address)  # a client that is given a bad address hangs as it closes
            self.client = self._connect(_START_SECONDS if is_required else _RETRY_SECONDS)
            if is_required:
                self.client.wait_for_workers(1, timeout=_START_SECONDS)
            self._look()
        except Exception as error:
            if is_required:
                raise UnavailableError(f"cannot use the Dask scheduler at {address}: {error}") from None
        threading.Thread(target=self._watch, name="cluster", daemon=True).start()

    def _connect(self, timeout: float) -> Any:
        return Client(self.address, timeout=timeout, set_as_default=False, name="tensorwire")

    def _look(self) -> None:
        state = self.client.sync(self.client.scheduler.identity, n_workers=-1, callback_timeout=_SILENT_SECONDS)
        self.workers = {address: worker["memory_limit"] or 0 for address, worker in state["workers"].items()}
        self._answered = time.monotonic()
        self._staffed = self._answered if self.workers else self._staffed

    def _watch(self) -> None:
        problem = None
        while True:
            time.sleep(0.5)
            with contextlib.suppress(Exception):  # it shows as silence
                if self.client is None or self.client.status == "closed":  # Dask has given up reconnecting
                    self.client = self._connect(_RETRY_SECONDS)
                if self.client.status == "running":
                    self._look()
            if problem != (problem := self.problem()):
                log.warning("cluster: %s", problem or "usable again")

    def problem(self) -> str | None:
        is_running = self.client is not None and self.client.status == "running"
        if not is_running or time.monotonic() - self._answered > _SILENT_SECONDS:
            return f"the Dask scheduler at {self.address} cannot be reached"
        if self._answered - self._staffed > _NO_WORKER_SECONDS:
            return f"the Dask scheduler at {self.address} has no workers"
        return None

    @contextlib.contextmanager
    def using(self) -> Iterator[Any]:
        """The client, in a context that puts Dask's failures in the user's terms."""
        self._check()
        try:
            yield self.client
        except KilledWorker:
            raise UnavailableError("a task ended every worker that tried it, most likely for lack of memory") from None
        except (concurrent.futures.CancelledError, asyncio.CancelledError):
            raise UnavailableError(self.problem() or _LOST) from None
        except OSError as error:
            raise UnavailableError(self.problem() or f"a Dask process stopped or cannot be reached: {error}") from None
        except ModuleNotFoundError as error:
            raise UnavailableError(f"every Dask process needs Tensorwire installed: {error}") from None

    def _check(self) -> None:
        if problem := self.problem():
            raise UnavailableError(problem)

    def start(self, call: Callable[[], Coroutine[Any, Any, Any]]) -> concurrent.futures.Future[Any]:
        """Run a method of the client on its event loop, where none blocks."""

        async def run() -> Any:
            try:
                return await call()
            except Exception as error:
                # Dask keeps a task's error while its future lives, so a traceback to that future would keep both.
                raise copy.copy(error.with_traceback(None)) from None

        return asyncio.run_coroutine_threadsafe(run(), self.client.loop.asyncio_loop)

    def finish(self, started: concurrent.futures.Future[Any], cancellable: bool = True) -> Any:
        try:
            while not concurrent.futures.wait([started], _POLL_SECONDS).done:
                self._check()
                if cancellable:
                    check_cancelled.get()()
            return started.result()
        finally:
            started.cancel()
            del started  # an error's traceback would hold it, and through it the workers' memory

    def wait(self, futures: Sequence[Any], cancellable: bool = True) -> None:
        """Until the workers hold every result."""

        async def each() -> None:
            for future in futures:
                await _computed(future)

        self.finish(self.start(each), cancellable)

    def send(self, key: tuple[Any, ...], block: Any) -> concurrent.futures.Future[Any]:
        """Start giving a block to the next worker in turn. The result is its future."""

        async def scatter() -> Any:
            while True:
                workers = sorted(self.workers)
                chosen = [workers[next(self._turn) % len(workers)]] if workers else None
                with contextlib.suppress(KeyError, TimeoutError):  # that worker is gone, or has paused to spill
                    # The block arrives even if this is cancelled, and only dropping its future frees it.
                    sent = self.client.scatter({key: block}, chosen, timeout=1, asynchronous=True)
                    return (await asyncio.shield(sent))[key]
                await asyncio.sleep(0.01)

        return self.start(scatter)

    def fetch(self, future: Any) -> concurrent.futures.Future[Any]:
        async def gather() -> Any:
            await _computed(future)
            # Dask's gathers share requests. Cancelling one would fail the others, and every later one.
            return await asyncio.shield(self.client.gather(future, asynchronous=True))

        return self.start(gather)
