"""The generators: integers, samples and orders, by NumPy's new names and by its old ones."""

import math
from collections.abc import MutableSequence
from typing import Any

import numpy as np

from tensorwire.functions import arithmetic, data_types, indexing, searching
from tensorwire.functions.arguments import scalar
from tensorwire.numpy.conventions import ArrayLike, along, as_array, axis_of, into, is_tracing, public, uploaded
from tensorwire.numpy.data_types import ndim
from tensorwire.numpy.random.discrete import Discrete
from tensorwire.numpy.random.source import Draw, mixed, number_or_array, required, shape_for, stream_for
from tensorwire.random import get_state, set_state
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, ProgramError, brief

_END = (1 << 64) - 1


def _propose_below(draw: Draw, span: Tensor) -> tuple[Tensor, Tensor]:
    """Bits from the last, incomplete round of the span would favour small values."""
    bits = draw("integers", low=0, high=_END)
    return bits % span, bits - bits % span <= _END - span


def _is_count(a: Any) -> bool:
    return isinstance(a, int | np.integer) or (isinstance(a, Tensor) and not a.ndim)


def _population(a: ArrayLike) -> Any:
    """Text and objects stay on the client, and so a sample of them waits."""
    if isinstance(a, Tensor) or (isinstance(a, list | tuple) and any(isinstance(item, Tensor) for item in a)):
        return as_array(a)
    if not np.ndim(a):
        raise InvalidArgumentError(f"the population must be a sequence or an integer, not {brief(a)}")
    return uploaded(np.asarray(a))


def _taken(items: Any, positions: Tensor, axis: int) -> Any:
    return indexing.take(items, positions, axis) if isinstance(items, Tensor) else items.take(positions.numpy(), axis)


class _Sampler(Discrete):
    def _integers(self, low: ArrayLike, high: ArrayLike, size: Any, dtype: Any, endpoint: bool) -> Tensor:
        shape, low, high = shape_for(size, *((0, low) if high is None else (low, high)))
        dtype = dtypes.as_dtype(dtype)
        if dtype == dtypes.bool_:
            return self._integers(low, high, shape, dtypes.uint8, endpoint).astype(dtype)
        if not isinstance(low, Tensor) and not isinstance(high, Tensor):
            return self._draw("integers", shape, None, dtype, low=scalar(int(low)), high=scalar(int(high) + endpoint))
        low, high = (as_array(x).astype(dtypes.int64) for x in (low, high))
        limits = data_types.iinfo(dtype)
        holds = (low < high + endpoint) & (low >= limits.min) & (high + endpoint - 1 <= min(limits.max, _END >> 1))
        span = required(high + endpoint - low, holds, f"low must be below high, and both fit {dtype}")
        offsets = self._until_accepted(_propose_below, shape, [span], dtypes.uint64).astype(dtypes.int64)
        return arithmetic.add(offsets, low).astype(dtype)

    def _choice(self, a: ArrayLike, size: Any, replace: bool, p: ArrayLike, axis: int) -> Any:
        items = None if _is_count(a) else _population(a)
        count, (shape,) = int(a) if items is None else items.shape[axis], shape_for(size)
        wanted, near = math.prod(shape), items if isinstance(items, Tensor) else None
        if count < (min(wanted, 1) if replace else wanted):
            raise InvalidArgumentError(
                f"cannot take a sample of {wanted} from a population of {count}, with replace={replace}"
            )
        if p is not None:
            positions = self._by_weight(as_array(p, near=near), count, wanted, replace)
        elif replace or not wanted:
            positions = self._draw("integers", (wanted,), near, dtypes.int64, low=0, high=max(count, 1))
        elif wanted * wanted < count:  # then a draw is unlikely to repeat itself

            def propose(draw: Draw, _: Tensor) -> tuple[Tensor, Tensor]:
                ordered = searching.sort(drawn := draw("integers", low=0, high=count))
                return drawn, (ordered[1:] != ordered[:-1]).all()

            positions = self._until_accepted(propose, (wanted,), [as_array(0, near=near)], dtypes.int64)
        else:
            positions = self._draw("permutation", (count,), near, dtypes.int64)[:wanted]
        positions = positions.reshape(shape, copy=True)
        if items is None:
            return positions if shape or is_tracing() else int(positions)
        return _taken(items, positions, axis)

    def _by_weight(self, p: Tensor, count: int, wanted: int, replace: bool) -> Tensor:
        if p.shape != (count,):
            raise InvalidArgumentError(
                f"p must have one probability for each of {count} items, not the shape {p.shape}"
            )
        slack = math.sqrt(data_types.finfo(dtypes.inexact(p.dtype)).eps)
        p = p.detach().astype(dtypes.float64)
        p = required(
            p, (p >= 0).all() & (abs(p.sum() - 1) <= slack), "probabilities must be non-negative, and sum to 1"
        )
        if replace:
            totals = p.cumsum()
            return searching.searchsorted(totals / totals[-1], self._draw("uniform", (wanted,), p), "right")
        p = required(p, (p > 0).sum() >= wanted, "there are fewer non-zero entries in p than size")
        return searching.top_k(self._exponential((count,), p) / p, wanted, largest=False).indices  # a race

    def _permutation(self, x: ArrayLike, axis: int) -> Any:
        items = None if _is_count(x) else _population(x)
        order = self._draw("permutation", (int(x) if items is None else items.shape[axis],), items, dtypes.int64)
        return order if items is None else _taken(items, order, axis)

    def _shuffle(self, x: Any, axis: int) -> None:
        if isinstance(x, Tensor):
            x[...] = self._permutation(x, axis_of(x, axis))
        elif isinstance(x, np.ndarray):
            x[...] = x.take(self._permutation(x.shape[axis], 0).numpy(), axis)
        elif isinstance(x, MutableSequence) and not axis:
            for position, item in enumerate([x[n] for n in self._permutation(len(x), 0).tolist()]):
                x[position] = item
        else:
            raise InvalidTypeError(f"shuffle takes an array, or a list with no axis, not {brief(x)}")

    def bytes(self, length: int) -> bytes:
        """Random bytes. It waits."""
        return self._draw("integers", (length,), None, dtypes.uint8, low=0, high=256).tobytes()


class Generator(_Sampler):
    """What `default_rng` gives. The distributions are NumPy's, and the numbers are Tensorwire's."""

    def __init__(self, seed: Any = None) -> None:
        self._stream = stream_for(seed)

    @public
    def integers(
        self,
        low: ArrayLike,
        high: ArrayLike = None,
        size: Any = None,
        dtype: Any = dtypes.int64,
        endpoint: bool = False,
    ) -> Tensor:
        """Integers from `low` up to `high`, or from 0 up to the one that is given."""
        return self._integers(low, high, size, dtype, bool(endpoint))

    @public
    def choice(
        self,
        a: ArrayLike,
        size: Any = None,
        replace: bool = True,
        p: ArrayLike = None,
        axis: int = 0,
        shuffle: bool = True,
    ) -> Any:
        """A sample of an array, or of the integers below a number. It is always in random order."""
        return self._choice(a, size, replace, p, axis)

    @public
    def permutation(self, x: ArrayLike, axis: int = 0) -> Any:
        """An array's slices, or the integers below a number, in random order."""
        return self._permutation(x, axis)

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Put an array's slices, or a list's items, in random order."""
        self._shuffle(x, axis)

    @public
    def permuted(self, x: ArrayLike, *, axis: int | None = None, out: Any = None) -> Tensor:
        """With each lane along an axis, or the whole array, in a random order of its own."""
        array = as_array(x)
        lanes, axis = along(array, axis)
        order = searching.argsort(self._draw("uniform", lanes.shape, array), axis)
        return into(out, indexing.take_along_axis(lanes, order, axis).reshape(array.shape, copy=True))

    def spawn(self, n_children: int) -> list["Generator"]:
        """Generators that are independent of this one and of each other."""
        if is_tracing() and self._stream is not None and self._stream.local is None:
            raise ProgramError("spawn would run only while the function is traced; spawn outside it")
        key = None if self._stream is None else self._stream.take_keys(1)
        return [Generator(key and [*key, child]) for child in range(n_children)]


def default_rng(seed: Any = None) -> Generator:
    """A generator with numbers of its own. With no seed, they differ each time."""
    return seed if isinstance(seed, Generator) else Generator(seed)


class RandomState(_Sampler):
    """A generator with NumPy's older names."""

    def __init__(self, seed: Any = None) -> None:
        self._stream = stream_for(seed)

    def seed(self, seed: Any = None) -> None:
        """Restart the numbers."""
        self.set_state((mixed(seed), 0))

    def get_state(self) -> tuple[int, int]:
        """A seed and a counter."""
        return get_state() if self._stream is None else (self._stream.seed, self._stream.counter)

    def set_state(self, state: tuple[int, int]) -> None:
        """Go back to a state from `get_state`."""
        if self._stream is None or (is_tracing() and self._stream.local is None):
            set_state(state)  # in a trace it refuses
        else:
            self._stream.seed, self._stream.counter = map(int, state)

    def rand(self, *shape: int) -> Any:
        """Spread evenly from 0 up to but without 1."""
        return self.random(shape)

    def randn(self, *shape: int) -> Any:
        """Normal, with mean 0 and deviation 1."""
        return self.standard_normal(shape)

    def random_sample(self, size: Any = None) -> Any:
        """Spread evenly from 0 up to but without 1."""
        return self.random(size)

    @number_or_array
    def randint(self, low: ArrayLike, high: ArrayLike = None, size: Any = None, dtype: Any = int) -> Tensor:
        """Integers from `low` up to but without `high`, or from 0 up to the one that is given."""
        return self._integers(low, high, size, dtype, False)

    @public
    def choice(self, a: ArrayLike, size: Any = None, replace: bool = True, p: ArrayLike = None) -> Any:
        """A sample of a vector, or of the integers below a number."""
        if ndim(a) > 1:
            raise InvalidArgumentError("a must be 1-dimensional")
        return self._choice(a, size, replace, p, 0)

    @public
    def permutation(self, x: ArrayLike) -> Any:
        """An array's rows, or the integers below a number, in random order."""
        return self._permutation(x, 0)

    def shuffle(self, x: Any) -> None:
        """Put an array's rows, or a list's items, in random order."""
        self._shuffle(x, 0)
