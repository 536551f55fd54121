"""Each place's memory across users. A worker borrows before it allocates, and repays when it is asked or idle."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping

from tensorwire_server.service.worker import Worker
from tensorwire_server.worker.messages import Borrow, Reclaim
from tensorwire_shared.errors import OutOfMemoryError
from tensorwire_shared.limits import MIB, format_size
from tensorwire_shared.places import Place

_MOST_EXTRA = 64 * MIB  # lent beyond what was asked, so that small ops seldom ask
_RECLAIM_SECONDS = 2.0


class Ledger:
    def __init__(self, limits: Mapping[Place, int], own_bytes: Mapping[Place, int]) -> None:
        self.limits = dict(limits)
        self.lent: dict[Worker, Counter[Place]] = {}  # of each worker that has a user
        self._own_bytes = own_bytes

    def cost(self, worker: Worker, place: Place) -> int:
        """What a worker takes by itself. Only the first can tell its share of a device from the others'."""
        if worker.facts is None or place.kind == "gpu":
            return self._own_bytes[place]
        return worker.facts.places[place].own_bytes

    def overhead(self, place: Place) -> int:
        """What the workers take by themselves, less the one user's and the common programs' that any server has."""
        costs = [self.cost(worker, place) for worker in self.lent if not worker.is_common]
        return sum(costs) - max(costs, default=0)

    def spare(self, place: Place) -> int:
        return self.limits[place] - self.overhead(place) - sum(lent[place] for lent in self.lent.values())

    async def lend(self, worker: Worker, request: Borrow) -> tuple[int, int, int]:
        """The fields of a `Loan`."""
        place, needed, wanted = request
        if needed > max(0, self.spare(place)):
            await self._reclaim(place, worker, lambda: self.spare(place) >= needed)
        spare = max(0, self.spare(place))
        if needed > spare or worker not in self.lent:
            return 0, spare, self.limits[place]
        nbytes = max(needed, min(wanted, spare // 2))
        nbytes += min(_MOST_EXTRA, (spare - nbytes) // 8)
        self.lent[worker][place] += nbytes
        return nbytes, spare - nbytes, self.limits[place]

    async def make_room_for_worker(self) -> None:
        """It is still there when this returns, until the caller awaits."""

        def lacking() -> Place | None:
            places = (place for place, cost in self._own_bytes.items() if cost and self.spare(place) < cost)
            return next(places, None) if not all(worker.is_common for worker in self.lent) else None

        for _ in self._own_bytes:
            if (short := lacking()) is not None:
                await self._reclaim(short, None, lambda: lacking() != short)
        if (place := lacking()) is not None:
            raise OutOfMemoryError(
                f"out of memory on {place}: your worker process takes {format_size(self._own_bytes[place])}, and "
                f"{format_size(max(0, self.spare(place)))} of the place's {format_size(self.limits[place])} is free"
            )

    async def _reclaim(self, place: Place, asker: Worker | None, is_enough: Callable[[], bool]) -> None:
        """Have the others give back what they are not using, and end those that hold nothing."""

        async def reclaim(worker: Worker) -> None:
            if worker.cause is None and not (worker.sessions or worker.is_wanted or worker.is_common):
                worker.stop("it held nothing")
            if worker.cause is not None:
                await worker.ended.wait()
            elif self.lent.get(worker, Counter())[place]:
                await worker.ask(Reclaim(place), _RECLAIM_SECONDS)

        waiting = {asyncio.ensure_future(reclaim(worker)) for worker in self.lent if worker is not asker}
        deadline = asyncio.get_running_loop().time() + _RECLAIM_SECONDS
        while waiting and not is_enough() and (left := deadline - asyncio.get_running_loop().time()) > 0:
            _, waiting = await asyncio.wait(waiting, timeout=left, return_when=asyncio.FIRST_COMPLETED)
