"""Opening the back ends that `--places` asks for."""

import logging
from collections.abc import Sequence

from tensorwire_server.backends.base import Backend
from tensorwire_server.backends.cpu.backend import CpuBackend
from tensorwire_server.backends.cuda.backend import GpuBackend, count_gpus
from tensorwire_shared.errors import InvalidArgumentError, UnavailableError
from tensorwire_shared.places import CPU, Place

log = logging.getLogger("tensorwire")


class UnusableDevice(Exception):
    def __init__(self, place: Place, cause: str) -> None:
        super().__init__(cause)
        self.place = place


def open_backends(
    names: Sequence[str], dask: str | None, chunk_bytes: int, aten: bool, is_first: bool
) -> tuple[dict[Place, Backend], str | None]:
    """The back ends for `--places`, and the reason why a GPU is not among them, if none is.

    A server does not start without its cluster, but one that is running goes on.
    """
    problem = "it was not listed in --places"
    is_auto = [name.lower() for name in names] == ["auto"]
    if is_auto:
        try:
            count = count_gpus()
        except UnavailableError as error:
            count, problem = 0, str(error)
        names = [*(f"gpu:{n}" for n in range(count)), CPU]
    places = list(dict.fromkeys(map(Place, [*names, *["cluster"] * bool(dask)])))
    if not places:
        raise InvalidArgumentError("--places is empty; write auto, or a list such as gpu:0,cpu")
    backends: dict[Place, Backend] = {}
    for place in places:
        if place.kind == "cpu":
            backends[place] = CpuBackend(place, siblings=sum(other.kind == "cpu" for other in places), aten=aten)
        elif place.kind == "gpu":
            try:
                backends[place] = GpuBackend(place, aten)
            except UnavailableError as error:
                if not is_auto:
                    raise UnusableDevice(place, str(error)) from None
                problem = str(error)
                log.warning("%s; going on without it", problem)
        else:
            backends[place] = _open_cluster(place, dask, chunk_bytes, is_first)
    return backends, None if any(place.kind == "gpu" for place in backends) else problem


def _open_cluster(place: Place, address: str | None, chunk_bytes: int, is_required: bool) -> Backend:
    if not address:
        raise InvalidArgumentError("the place cluster needs --dask")
    try:
        from tensorwire_server.backends.cluster.backend import ClusterBackend
    except ModuleNotFoundError as error:
        raise UnavailableError(f"--dask needs Tensorwire's cluster extra, and {error.name} is missing") from None
    return ClusterBackend(place, address, chunk_bytes, is_required)
