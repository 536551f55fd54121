"""Checks that depend on the data: an index in range, a pivot that is not zero.

Where reading a value costs nothing, a check raises at once. On a device it would stop the host until every queued
kernel had run. There a check makes the access safe and sets a flag instead, and the engine reads the flag later.
"""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias

from tensorwire_shared import dtypes

Array: TypeAlias = Any
Blame: TypeAlias = Callable[[int], Exception]  # the error for an offending value

# Where the running instruction collects its flags. With nobody collecting, a check waits and raises.
collected: ContextVar["list[Flag] | None"] = ContextVar("collected", default=None)


@contextlib.contextmanager
def unheeded() -> Iterator[None]:
    """A context whose deferred checks only make accesses safe, because others like them give the verdict."""
    token = collected.set([])
    try:
        yield
    finally:
        collected.reset(token)


class Checks:
    """Checks that raise at once. `name` is the op's."""

    def confine(self, name: str, positions: Array, lowest: int, size: int, blame: Blame) -> Array:
        """`positions` as int64, each at least `lowest` and below `size`. The least is blamed, or else the greatest."""
        if positions.size == 1:
            least = greatest = int(positions.reshape(()))
        elif positions.size:
            least, greatest = int(positions.min()), int(positions.max())
        if positions.size and (least < lowest or greatest >= size):
            raise blame(least if least < lowest else greatest)
        return positions if positions.dtype == dtypes.int64 else positions.astype(dtypes.int64)

    def refuse(self, name: str, wrong: Array, error: Callable[[], Exception]) -> None:
        """Fail if any of these bools or integers is not zero."""
        if wrong.any():
            raise error()


class Event(Protocol):
    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class Flag:
    """The outcome of one check. Its slot is its own until it has been read."""

    __slots__ = ("checks", "name", "slot", "event", "blame", "is_read", "offender")

    def __init__(self, checks: "DeferredChecks", name: str, slot: int, event: Event, blame: Blame) -> None:
        self.checks, self.name, self.slot, self.event, self.blame = checks, name, slot, event, blame
        self.is_read = False
        self.offender: int | None = None

    @property
    def is_ready(self) -> bool:
        return self.is_read or self.event.done

    def error(self) -> Exception | None:
        """Waits for the check, unless it is ready."""
        self.checks.read(self)
        return None if self.offender is None else self.blame(self.offender)


class DeferredChecks(Checks):
    """A ring of flags that a place's sessions share. A subclass supplies what runs on the device.

    A check waits only for the one that last used its slot, which means that the device is a whole ring behind.
    """

    def __init__(self, slots: int) -> None:
        self._ring: list[Flag | None] = [None] * slots
        self._next = 0
        self._lock = threading.Lock()

    def confine(self, name: str, positions: Array, lowest: int, size: int, blame: Blame) -> Array:
        if not size or not positions.size:  # no position is safe, or none needs to be
            return super().confine(name, positions, lowest, size, blame)
        return self._check(name, positions, lowest, size, blame, keep=True)

    def refuse(self, name: str, wrong: Array, error: Callable[[], Exception]) -> None:
        if wrong.size:
            self._check(name, wrong, 0, 1, lambda _: error(), keep=False)

    def restore(self, flags: Collection[Flag], pairs: Sequence[tuple[Array, Array]]) -> None:
        """If any of the checks fails, the first array of each pair gets the elements of the second."""
        with self._lock:  # so that no slot changes hands before the kernel is queued
            if any(flag.offender is not None for flag in flags):
                self._copy(pairs, None)
            elif slots := [flag.slot for flag in flags if not flag.is_read]:
                self._copy(pairs, slots)

    def read(self, flag: Flag) -> None:
        if not flag.is_ready:
            flag.event.synchronize()
        with self._lock:
            if not flag.is_read:
                flag.offender, flag.is_read = self._take(flag.slot), True

    def _check(self, name: str, values: Array, lowest: int, size: int, blame: Blame, keep: bool) -> Array:
        while True:
            with self._lock:
                slot = self._next
                previous = self._ring[slot]
                if previous is None or previous.is_read:
                    safe, event = self._launch(values, lowest, size, slot, keep)
                    flag = self._ring[slot] = Flag(self, name, slot, event, blame)
                    self._next = (slot + 1) % len(self._ring)
                    break
            self.read(previous)
        collector = collected.get()
        if collector is not None:
            collector.append(flag)
        elif error := flag.error():
            raise error
        return safe

    def _launch(self, values: Array, lowest: int, size: int, slot: int, keep: bool) -> tuple[Array, Event]:
        """Queue a check. With `keep` it gives the values as int64, with 0 for those out of range."""
        raise NotImplementedError

    def _take(self, slot: int) -> int | None:
        """The value to blame, if the slot's finished check found one. It leaves the slot clear."""
        raise NotImplementedError

    def _copy(self, pairs: Sequence[tuple[Array, Array]], slots: Sequence[int] | None) -> None:
        """Queue copies that happen only if one of the slots is set, or in any case if there are none."""
        raise NotImplementedError
