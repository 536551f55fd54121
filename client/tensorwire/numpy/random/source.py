"""Where a generator's keys come from, and the draws that all others are made of."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias

import numpy as np

from tensorwire.core.streams import Stream
from tensorwire.functions import creation, logic
from tensorwire.functions.arguments import sizes
from tensorwire.functions.transcendental import log1p
from tensorwire.numpy.conventions import ArrayLike, as_array, as_arrays, as_operands, is_tracing, on_host, public
from tensorwire.random import next_key
from tensorwire.tensor.base import NUMPY, Tensor, is_scalar
from tensorwire.tensor.ops import create, is_weak
from tensorwire.tensor.scope import scope
from tensorwire.tensor.tape import is_recorded
from tensorwire.tracing.looping import loop_while
from tensorwire_shared import dtypes
from tensorwire_shared.errors import GradientError, InvalidArgumentError
from tensorwire_shared.ops.shapes import broadcast, check_broadcasts_to
from tensorwire_shared.specs import Shape

_P = ParamSpec("_P")
Draw: TypeAlias = Callable[..., Tensor]  # from the name of an op without "random_", and its attributes


def stream_for(seed: Any) -> Stream | None:
    """In a trace, one with no seed must differ from call to call, so it is the session's."""
    region = scope.get().region
    return None if seed is None and region is not None else Stream(mixed(seed), region)


def mixed(seed: Any) -> int:
    """Any of NumPy's seeds as one integer. A bit generator counts as one, and draws nothing more."""
    seed = seed.random_raw(2) if isinstance(seed, np.random.BitGenerator) else seed
    sequence = (
        seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(np.asarray(on_host(seed)).tolist())
    )
    return int(sequence.generate_state(1, np.uint64)[0]) >> 1


def shape_for(size: Any, *parameters: ArrayLike) -> tuple[Any, ...]:
    """The shape of a draw, and then its parameters as operands."""
    operands = as_operands(*(x.item() if isinstance(x, np.generic) else x for x in parameters))
    shape = broadcast(*(getattr(x, "shape", ()) for x in operands))
    if size is not None:
        check_broadcasts_to(shape, sizes(size))
    return shape if size is None else sizes(size), *operands


def required(value: Any, holds: Any, message: str) -> Any:
    """`value`, if its condition holds. That of an array is checked on the server, and raises at the next wait."""
    if isinstance(holds, Tensor):
        return logic.refuse_if(as_array(value, near=None if is_weak(holds) else holds), ~as_array(holds), message)
    if not holds:
        raise InvalidArgumentError(message)
    return value


def number_or_array(draw: Callable[_P, Any]) -> Callable[_P, Any]:
    """One value is a Python number, as in NumPy, which takes the dtype of an array that it meets. It waits for that."""

    @functools.wraps(draw)
    def call(*args: Any, **kwargs: Any) -> Any:
        x = public(draw)(*args, **kwargs)
        is_number = isinstance(x, Tensor) and is_scalar(x) and not is_tracing() and not is_recorded(x)
        return x.item() if is_number else x

    return call


class Source:
    _stream: Stream | None  # None for the session's

    def _draw(self, name: str, shape: Shape, near: Any = None, dtype: Any = dtypes.float64, **attrs: Any) -> Tensor:
        near = near if isinstance(near, Tensor) and not is_weak(near) else None
        attrs |= {"n": shape[0]} if name == "permutation" else {"shape": shape}
        drawn = create(
            f"random_{name}", None, *next_key(near, self._stream), near=near, dtype=dtypes.as_dtype(dtype), **attrs
        )
        drawn._manner = NUMPY
        return drawn

    def _exponential(self, shape: Shape, near: Any = None, dtype: Any = dtypes.float64) -> Tensor:
        return -log1p(-self._draw("uniform", shape, near, dtype))

    def _until_accepted(
        self,
        propose: Callable[..., tuple[Tensor, Tensor]],
        shape: Shape,
        parameters: Sequence[Any],
        dtype: Any = dtypes.float64,
    ) -> Tensor:
        """Rejection sampling, as one loop. `propose(draw, *parameters)` gives values, and which will do."""
        given = constants(parameters, dtype)

        def step(iteration: Tensor, values: Tensor, is_done: Tensor, *captures: Tensor) -> list[Tensor]:
            numbers = iter(range(8))

            def draw(name: str, **attrs: Any) -> Tensor:
                key = *captures[len(given) :], iteration, next(numbers)
                return create(f"random_{name}", values.place, *key, shape=shape, dtype=dtypes.as_dtype(dtype), **attrs)

            proposed, will_do = propose(draw, *captures[: len(given)])
            return [logic.where(is_done, values, proposed), is_done | will_do]

        start = [creation.zeros_like(given[0], kind, shape=shape) for kind in (dtype, dtypes.bool_)]
        key = next_key(given[0], self._stream)
        return loop_while(lambda iteration, values, is_done, *_: ~is_done.all(), step, start, [*given, *key])[0]


def constants(parameters: Sequence[Any], dtype: Any = dtypes.float64) -> list[Tensor]:
    if is_recorded(*parameters):
        raise GradientError("this distribution has no gradient; detach() its parameters")
    return [x.astype(dtype, copy=False) for x in as_arrays(*parameters)]
