"""For a worker: each gpu:N as a place that holds NumPy arrays and defers its checks as a GPU does.

No check is ever ready until it is waited for. Each wait is a line in the file LATE_PLACE_LOG.
"""

import contextlib
import itertools
import os
from types import SimpleNamespace

import numpy as np

from tensorwire_server.backends import places
from tensorwire_server.backends.checks import DeferredChecks
from tensorwire_server.backends.cpu.backend import CpuBackend

SLOTS = 64


class Event:
    def __init__(self, checks):
        self.checks, self.time = checks, next(checks.clock)

    @property
    def done(self):
        return self.time <= self.checks.reached

    def synchronize(self):
        with open(os.environ["LATE_PLACE_LOG"], "a") as log:
            print("wait check", file=log)
        self.checks.reached = max(self.checks.reached, self.time)


class LateChecks(DeferredChecks):
    def __init__(self):
        super().__init__(SLOTS)
        self.offenders, self.clock, self.reached = {}, itertools.count(1), 0

    def _launch(self, values, lowest, size, slot, keep):
        fits = (values >= lowest) & (values < size)
        if not fits.all():
            self.offenders[slot] = int(values.min() if values.min() < lowest else values.max())
        return np.where(fits, values, 0).astype(np.int64), Event(self)

    def _take(self, slot):
        return self.offenders.pop(slot, None)

    def _copy(self, pairs, slots):
        if slots is None or self.offenders.keys() & slots:
            for target, source in pairs:
                target[...] = source


class LatePlace(CpuBackend):
    """Like CuPy's, its solvers and its integer power raise nothing by themselves."""

    quick_bytes = -1

    def __init__(self, place, aten):
        super().__init__(place)
        self.checks = LateChecks()
        solvers = {name: self._silent(getattr(np.linalg, name)) for name in ("inv", "solve", "cholesky")}
        self.xp = SimpleNamespace(**vars(np))
        self.xp.linalg = SimpleNamespace(**{**vars(np.linalg), **solvers})
        self.xp.pow = lambda x, y: np.pow(x, np.maximum(y, 0) if np.result_type(x, y).kind == "i" else y)

    @contextlib.contextmanager
    def solver_statuses(self):
        self.statuses = []
        yield self.statuses

    def _silent(self, solver):
        def solve(*matrices):
            try:
                return solver(*matrices)
            except np.linalg.LinAlgError:
                self.statuses.append(np.array([0, 2]))
                return np.ones_like(matrices[-1])

        return solve


def install():
    places.GpuBackend = LatePlace
