"""What the functions share: how they take data, mark and store results, and complain."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

from tensorwire import tree
from tensorwire.connection.sites import warn
from tensorwire.functions import creation, manipulation
from tensorwire.functions.arguments import integer, integers
from tensorwire.functions.logic import refuse_if
from tensorwire.interop import implicit_download
from tensorwire.tensor import writes
from tensorwire.tensor.base import NUMPY, Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.foreign import is_pandas
from tensorwire.tensor.ops import is_weak, strong
from tensorwire.tensor.scope import scope
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, UnsupportedError, brief
from tensorwire_shared.ops.shapes import normal_axes, normal_axis, product, shapes_agree

ArrayLike: TypeAlias = Any  # a tensor, a number, or host data, which is uploaded
Axes: TypeAlias = Any  # None, an integer, or several
_P = ParamSpec("_P")
_R = TypeVar("_R")
_MOST_SEARCHED = 256  # inner lists, for a tensor among them


def public(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Its new results take NumPy's manner: a 0-d one is a scalar. A tensor that it was given stays as it is."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = fn(*args, **kwargs)
        for x in result if isinstance(result, tuple | list) else (result,):
            if isinstance(x, Tensor) and not x._manner and not any(x is y for y in (*args, *kwargs.values())):
                x._manner = NUMPY
        return result

    return call


def or_pandas(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """NumPy's function of this name calls a frame's own method, which skips NaNs and keeps the labels."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (getattr(np, fn.__name__) if args and is_pandas(args[0]) else fn)(*args, **kwargs)

    return call


def is_text(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return isinstance(data, str) or (isinstance(data, np.ndarray) and data.dtype.kind in "SUT")


def or_text(count: int) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """If there is text, such as labels, among so many first arguments, NumPy does the work on the client."""

    def decorate(fn: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            if any(map(is_text, args[:count])):
                return tree.map_leaves(uploaded, getattr(np, fn.__name__)(*map(downloaded, args), **kwargs))
            return fn(*args, **kwargs)

        return call

    return decorate


def _tensor_in(items: Any) -> Tensor | None:
    lists = [items]
    for inner in itertools.islice(lists, _MOST_SEARCHED):
        kinds = set(map(type, inner))
        if any(issubclass(kind, Tensor) for kind in kinds):
            return next(item for item in inner if isinstance(item, Tensor))
        if not kinds.isdisjoint((list, tuple)):
            lists += [item for item in inner[:_MOST_SEARCHED] if isinstance(item, list | tuple)]
    return None


def as_array(a: ArrayLike, dtype: Any = None, near: Tensor | None = None) -> Tensor:
    if isinstance(a, Tensor):
        return strong(a) if dtype is None else creation.asarray(a, dtype)
    if isinstance(a, list | tuple) and (inner := _tensor_in(a)) is not None:
        near = near if is_weak(inner) else inner
        x = manipulation.stack([as_array(item, dtype, near) for item in a])
    else:
        x = to_tensor(a, dtype=dtype, near=near)
    x._manner = NUMPY
    return x


def as_arrays(*items: ArrayLike) -> list[Tensor]:
    """Host data goes where the first tensor is."""
    near = next((x for x in items if isinstance(x, Tensor) and not is_weak(x)), None)
    return [as_array(x, near=near) for x in items]


def as_operands(*items: ArrayLike) -> list[Any]:
    """As `as_arrays`, but a Python number stays one, and so takes the dtype of what it meets."""
    arrays = iter(as_arrays(*(x for x in items if not is_weak(x))))
    return [x if is_weak(x) else next(arrays) for x in items]


def listed(items: Any) -> list[Tensor]:
    """A sequence of arrays, such as the rows of one."""
    if not hasattr(items, "__getitem__"):
        raise InvalidTypeError(f"the arrays to stack must be passed as a sequence, such as a list, not {brief(items)}")
    return as_arrays(*items)


def on_host(value: Any) -> Any:
    """A setting that the client needs, such as a quantile or the ends of a range. A tensor waits."""
    if isinstance(value, Tensor):
        return value.item() if is_weak(value) else value.numpy()
    return type(value)(map(on_host, value)) if type(value) in (list, tuple) else value


def downloaded(value: Any) -> Any:
    """Data for a function that runs on the client."""
    return implicit_download(value) if isinstance(value, Tensor) else value


def uploaded(data: Any) -> Any:
    """What NumPy made on the client. Text, records and objects have no place on the server, and stay as they are."""
    is_numeric = type(data) is np.ndarray and data.dtype.newbyteorder("=") in dtypes.KIND
    return as_array(data) if is_numeric else data


def kind(x: Tensor) -> str:
    return x._value.spec.kind


def inexact(x: Tensor) -> Tensor:
    return x.astype(dtypes.inexact(x.dtype), copy=False)


def axes_of(x: Tensor, axis: Axes) -> tuple[int, ...]:
    """To reduce over. A 0-d array lets 0 and -1 pass."""
    if axis is None or (not x.ndim and not isinstance(axis, tuple) and integer(axis) in (0, -1)):
        return tuple(range(x.ndim))
    return normal_axes(integers(axis), x.ndim)


def axis_of(x: Tensor, axis: Any) -> int:
    return normal_axis(integer(axis), x.ndim)


def along(x: Tensor, axis: Any) -> tuple[Tensor, int]:
    """None stands for the only axis of the flattened array."""
    return (x.reshape(-1), 0) if axis is None or not x.ndim else (x, axis_of(x, axis))


def lanes(x: Tensor, axes: Sequence[int]) -> Tensor:
    """With the axes joined into one, which comes last."""
    kept = [n for n in range(x.ndim) if n not in axes]
    moved = x if list(axes) == list(range(len(kept), x.ndim)) else x.transpose(*kept, *axes)
    return moved if len(axes) == 1 else moved.reshape((*moved.shape[: len(kept)], product(moved.shape[len(kept) :])))


def kept_shape(x: Tensor, axes: Sequence[int], keepdims: bool) -> tuple[int, ...]:
    return tuple(1 if n in axes else size for n, size in enumerate(x.shape) if keepdims or n not in axes)


def lined_up(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """To broadcast along one axis."""
    return vector.reshape(
        [-1 if n == axis else 1 for n in range(ndim)] if vector.size else [int(n != axis) for n in range(ndim)]
    )


def part(x: Tensor, axis: int, key: Any) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (key,)]


def check_cast(source: dtypes.DType, target: dtypes.DType, casting: Any) -> None:
    if not (
        dtypes.casts_within_kind(source, target) if casting == "same_kind" else np.can_cast(source, target, casting)
    ):
        raise InvalidTypeError(f"cannot cast {source} to {target} by the rule {casting!r}")


def into(out: Any, result: Tensor, casting: str = "same_kind") -> Tensor:
    """The result, or `out` with the result in it. A NumPy array gets a download."""
    if out is None:
        return result
    if not isinstance(out, Tensor | np.ndarray):
        raise InvalidTypeError(f"out must be an array, not {brief(out)}")
    if not shapes_agree(out.shape, result.shape):
        raise InvalidArgumentError(f"out has the wrong shape: {out.shape}, for a result of shape {result.shape}")
    check_cast(result.dtype, dtypes.as_dtype(out.dtype), casting)
    if isinstance(out, Tensor):
        writes.overwrite(out, creation.asarray(result, out.dtype, device=out.place, layout=out.layout))
    else:
        out[...] = implicit_download(result)
    return out  # type: ignore[return-value]


def written(a: Any, name: str) -> Tensor:
    if not isinstance(a, Tensor):
        raise InvalidTypeError(f"{name} writes in place, so it needs an array on the server, not a {type(a).__name__}")
    return a


def is_tracing() -> bool:
    return scope.get().region is not None


def unless(wrong: Tensor, x: Tensor, message: str, error: type[Exception] = InvalidArgumentError) -> Tensor:
    """`x`, if no element of `wrong` is true. It waits to raise as NumPy does; a program raises at its next wait."""
    if is_tracing():
        return refuse_if(x, wrong, message)
    if wrong.any():
        raise error(message)
    return x


def warn_if(odd: Tensor, message: str) -> None:
    """It waits. A program cannot, and stays silent."""
    if not is_tracing() and odd.any():
        warn(message)


def refuse(name: str, **given: bool) -> None:
    """Each keyword is an argument that cannot be honoured, and whether it was given."""
    for argument, is_given in given.items():
        if is_given:
            raise UnsupportedError(f"{name}: {argument}= is not supported for arrays on the server")


def is_fortran(order: Any, x: Tensor | None = None) -> bool:
    """Give `x` where the order decides a result, rather than how it is stored."""
    letter = order.upper() if isinstance(order, str) else order
    if letter not in (None, "C", "F", "A", "K"):
        raise InvalidArgumentError(f"order must be one of 'C', 'F', 'A' and 'K', not {brief(order)}")
    if letter in ("A", "K") and x is not None and x.ndim > 1:
        raise UnsupportedError(
            f"an array on the server has no order in memory for {order!r} to follow; give 'C' or 'F'"
        )
    return bool(letter == "F")


def stored(x: Tensor, order: Any) -> Tensor:
    """In Fortran's order it is the transpose of an array of its own, so that the same reshapes are views."""
    return x.T.copy().T if is_fortran(order) and x.ndim > 1 else x
