"""Requests for one program that are waiting, and agree in their other sizes, run as one.

One run goes at a time, so a lone request starts at once and a batch is whoever came meanwhile. It runs in the session
of its newest request, whose caller is the least likely to give up.
"""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorwire_server.worker.crew import Crew
from tensorwire_server.worker.rest.independence import batch_axes
from tensorwire_server.worker.rest.served import Order, Served
from tensorwire_server.worker.rest.workspace import Held, Workspace
from tensorwire_shared.errors import SessionLostError
from tensorwire_shared.limits import MAX_BATCH_ROWS

_LOOK_SECONDS = 0.25  # how soon a request whose caller has gone gives its memory back
_RUNNERS = Crew("batch")


@dataclass(eq=False)
class _Request:
    workspace: Workspace
    order: Order
    rows: int
    group: Hashable  # those with equal ones may be joined
    woken: threading.Event = field(default_factory=threading.Event)
    batch: list["_Request"] | None = None  # what it has been chosen to run
    outputs: dict[str, Held] | None = None


class Batcher:
    def __init__(self, served: Served, size: str) -> None:
        self._served, self._size, self._axes = served, size, batch_axes(served, size)
        self._conditions = [margin for margin, _ in served.conditions if size in margin.names]
        self._waiting: list[_Request] = []
        self._is_busy = False
        self._lock = threading.Lock()

    def run(self, workspace: Workspace, bundle: int, order: Order) -> tuple[dict[str, Held], int]:
        """The outputs, and the rows of the batch if this request ran one."""
        request, ran = _Request(workspace, order, order.sizes.get(self._size, 0), self._group(order)), 0
        try:
            with self._lock:
                self._waiting.append(request)
                if not self._is_busy:
                    self._choose()
            while request.outputs is None:
                if request.batch is not None:
                    ran = self._lead(request, request.batch, bundle)
                elif workspace.session.closed:
                    raise SessionLostError("the caller has gone")
                elif request.woken.wait(_LOOK_SECONDS):
                    request.woken.clear()
            return request.outputs, ran
        finally:
            with self._lock:
                self._waiting += request.batch or []
                self._waiting = [other for other in self._waiting if other is not request]
                if request.batch is not None:
                    self._choose()

    def _group(self, order: Order) -> Hashable:
        """An input without that size is the whole batch's, so it must be equal."""
        if self._size not in order.sizes:
            return object()
        parts: list[Any] = [order.fetch, order.place]
        for var, array in order.feeds.items():
            axis = self._axes.get(var)
            others = (array.shape, array.tobytes()) if axis is None else array.shape[:axis] + array.shape[axis + 1 :]
            parts.append((var, others))
        return tuple(parts)

    def _choose(self) -> None:
        """The oldest request, and those that can join it."""
        batch: list[_Request] = []
        rows = 0
        self._waiting = [request for request in self._waiting if not request.workspace.session.closed]
        for request in self._waiting:
            if not batch or (request.group == batch[0].group and self._fits(request.order, rows + request.rows)):
                batch.append(request)
                rows += request.rows
        self._waiting = [request for request in self._waiting if request not in batch]
        self._is_busy = bool(batch)
        if batch:
            batch[-1].batch = batch
            batch[-1].woken.set()

    def _fits(self, order: Order, rows: int) -> bool:
        sizes = order.sizes | {self._size: rows}
        return rows <= MAX_BATCH_ROWS and all(m.at(sizes) >= 0 for m in self._conditions if m.names <= sizes.keys())

    def _lead(self, leader: _Request, batch: list[_Request], bundle: int) -> int:
        """If the batch fails, each half is tried by itself, until the request at fault is alone."""
        try:
            if len(batch) == 1:
                leader.outputs = _RUNNERS.call(lambda: self._served.launch(leader.workspace, bundle, leader.order))
            else:
                _RUNNERS.call(lambda: self._run_joined(leader.workspace, bundle, batch))
        except Exception:
            if len(batch) == 1 or leader.workspace.session.closed:
                raise
            for half in batch[: len(batch) // 2], batch[len(batch) // 2 :]:
                group = object()
                for request in half:
                    request.group = group
        finally:
            with self._lock:
                leader.batch = None
                self._waiting[:0] = [r for r in batch if r.outputs is None and len(batch) > 1]
                self._choose()
            for request in batch:
                request.woken.set()
        return sum(request.rows for request in batch) if leader.outputs is not None else 0

    def _run_joined(self, workspace: Workspace, bundle: int, batch: list[_Request]) -> None:
        order, ends = batch[0].order, np.cumsum([request.rows for request in batch])[:-1]
        with workspace.part():
            workspace.charge(2 * sum(array.nbytes for request in batch for array in request.order.feeds.values()))
            feeds = order.feeds | {
                var: np.concatenate([request.order.feeds[var] for request in batch], self._axes[var])
                for var in order.feeds.keys() & self._axes.keys()
            }
            outputs: list[dict[str, Held]] = [{} for _ in batch]
            for name, held in self._served.launch(workspace, bundle, order._replace(feeds=feeds)).items():
                spec, axis = held.specs[0], self._axes[self._served.outputs[name].variables[0]]
                workspace.charge(spec.nbytes)
                for each, part in zip(outputs, np.split(workspace.array(held), ends, axis)):
                    each[name] = Held((), (spec.shaped(part.shape),), array=part)
        for request, each in zip(batch, outputs):
            request.outputs = each
