"""Random tensors. Each draw is a pure function of the session's seed and a counter, the same on every place."""

import functools
import secrets
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ParamSpec

from tensorwire.connection.sites import warn
from tensorwire.core.current import current_session
from tensorwire.core.session import Session
from tensorwire.core.streams import Stream
from tensorwire.functions import arguments
from tensorwire.functions.arguments import Integers, Operand, optional_dtype
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.ops import create
from tensorwire.tensor.rules import no_gradient
from tensorwire.tensor.scope import scope
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, ProgramError, brief
from tensorwire_shared.ops.shapes import check_broadcasts_to

__all__ = ["get_state", "integers", "normal", "permutation", "seed", "set_state", "uniform"]

no_gradient("random_normal", "random_uniform", "random_integers", "random_permutation")
_P = ParamSpec("_P")


def seed(n: int | None = None) -> None:
    """Restart the current session's random numbers. Without a seed they start from the system's entropy."""
    set_state((secrets.randbits(64) if n is None else arguments.integer(n), 0))


def get_state() -> tuple[int, int]:
    """The current session's seed and counter."""
    return current_session().random_state


def set_state(state: Any) -> None:
    """Go back to a state from `get_state`."""
    if (region := scope.get().region) is not None and not region.floating:
        raise ProgramError(
            "a seed set under jit, vmap or scan would apply only while the function is traced; set it outside"
        )
    parts = arguments.integers(state)
    if len(parts) != 2 or not (0 <= parts[0] < 1 << 64 and 0 <= parts[1] < 1 << 62):
        raise InvalidArgumentError(f"a seed is from 0 to 2**64 - 1, and a state is (seed, counter), not {brief(state)}")
    current_session().random_state = parts[0], parts[1]


def next_key(near: Tensor | None = None, stream: Stream | None = None) -> tuple[Any, ...]:
    if (region := scope.get().region) is not None:
        return region.next_key(stream)
    if stream is not None:
        return stream.take_keys(1)
    owner = None if near is None else near._value.owner
    return (owner if isinstance(owner, Session) else current_session()).take_keys(1)


def _stretched(name: str, shape: Integers, first: Any, second: Any, dtype: Any, device: object) -> Tensor:
    """A standard draw, scaled and shifted by parameters that are arrays. Gradients reach them."""
    if isinstance(second, tuple):
        raise InvalidTypeError(f"{name}: the shape is the first argument, not the last as in NumPy")
    final = dtypes.float64 if dtype is None else dtypes.as_dtype(dtype)
    near = next((x for x in (first, second) if isinstance(x, Tensor) and not x._value.spec.weak), None)
    sizes = arguments.sizes(shape)
    unit = create(name, device, *next_key(near), near=near, shape=sizes, dtype=dtypes.working(final))
    first, second = (to_tensor(x, near=unit) if isinstance(x, list) else x for x in (first, second))
    for x in first, second:
        check_broadcasts_to(getattr(x, "shape", ()), sizes)
    return (unit * (second if name == "random_normal" else second - first) + first).astype(final, copy=False)  # type: ignore[no-any-return]


def _is_numpys_order(name: str, args: tuple[Any, ...]) -> bool:
    """Whether positional arguments make more sense as (low, high, size) or (mean, std, size)."""
    if len(args) < 2 or not isinstance(args[0], Real):
        return False
    first, second, *rest = args
    if isinstance(second, Tensor) and second._value.spec.weak:  # a float that jit traces has no value to go by
        return bool(first == 0)
    if not isinstance(second, Real) or not float(second) > (first if name == "uniform" else 0):
        return False
    is_size = not rest or (isinstance(rest[0], Integral) and int(rest[0]) > 0)
    if not isinstance(first, Integral) or int(first) <= 0:  # as a shape it is refused, or gives an empty tensor
        return is_size
    return bool(rest) and is_size and (name == "uniform" or rest[0] > first)


def _shape_first(draw: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
    """Warn of NumPy's order. Only a wrapper can tell that the arguments were not named."""
    name = draw.__name__
    first, second = ("low", "high") if name == "uniform" else ("mean", "std")

    @functools.wraps(draw)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> Tensor:
        if second not in kwargs and _is_numpys_order(name, args):
            warn(
                f"{name} takes (shape, {first}, {second}), not NumPy's ({first}, {second}, size), so the shape here "
                f"is {args[0]}. If that is meant, write it as a tuple or name the other arguments"
            )
        return draw(*args, **kwargs)

    return checked


@_shape_first
def normal(
    shape: Integers = (), mean: Operand = 0, std: Operand = 1, *, dtype: Any = None, device: object = None
) -> Tensor:
    """Normally distributed values, float64 by default. `mean` and `std` may be tensors that broadcast to `shape`."""
    if not (isinstance(mean, Real) and isinstance(std, Real)):
        return _stretched("random_normal", shape, mean, std, dtype, device)
    attrs: dict[str, Any] = {"shape": arguments.sizes(shape), "mean": float(mean), "std": float(std)}
    return create("random_normal", device, *next_key(), **attrs, dtype=optional_dtype(dtype))


@_shape_first
def uniform(
    shape: Integers = (), low: Operand = 0, high: Operand = 1, *, dtype: Any = None, device: object = None
) -> Tensor:
    """Values spread evenly from `low` up to but without `high`, float64 by default.

    The bounds may be tensors that broadcast to `shape`, and then rounding can reach `high`.
    """
    if not (isinstance(low, Real) and isinstance(high, Real)):
        return _stretched("random_uniform", shape, low, high, dtype, device)
    attrs: dict[str, Any] = {"shape": arguments.sizes(shape), "low": float(low), "high": float(high)}
    return create("random_uniform", device, *next_key(), **attrs, dtype=optional_dtype(dtype))


def integers(low: int, high: int, shape: Integers = (), *, dtype: Any = None, device: object = None) -> Tensor:
    """Integers spread evenly from `low` up to but without `high`, int64 by default."""
    first, stop, sizes = *(arguments.scalar(arguments.size(n)) for n in (low, high)), arguments.sizes(shape)
    return create(
        "random_integers", device, *next_key(), shape=sizes, low=first, high=stop, dtype=optional_dtype(dtype)
    )


def permutation(n: int, *, dtype: Any = None, device: object = None) -> Tensor:
    """The integers from 0 to n - 1 in random order."""
    return create("random_permutation", device, *next_key(), n=arguments.size(n), dtype=optional_dtype(dtype))
