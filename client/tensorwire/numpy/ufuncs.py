"""The type of the elementwise functions, with `reduce`, `accumulate`, `outer` and `at`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorwire.functions import creation, indexing, logic, manipulation, searching
from tensorwire.functions.arguments import optional_dtype
from tensorwire.numpy.conventions import (
    ArrayLike,
    Axes,
    as_array,
    as_arrays,
    as_operands,
    axes_of,
    axis_of,
    check_cast,
    into,
    is_fortran,
    kept_shape,
    kind,
    lanes,
    on_host,
    part,
    public,
    stored,
    written,
)
from tensorwire.tensor import writes
from tensorwire.tensor.base import NUMPY, Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.foreign import is_pandas
from tensorwire.tensor.tape import is_recorded
from tensorwire.tracing.looping import spec_of_operand
from tensorwire.tracing.scan import scan
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidIndexError, InvalidTypeError, UnsupportedError
from tensorwire_shared.specs import WEAK

_REDUCING = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}
_CUMULATIVE = {"add": "cumulative_sum", "multiply": "cumulative_prod"}
_ASSOCIATIVE = {*_REDUCING, "fmax", "fmin", "logaddexp", "logaddexp2", "hypot", "gcd", "logical_xor"}
_ASSOCIATIVE |= {"bitwise_and", "bitwise_or", "bitwise_xor"}


class ufunc:
    """An elementwise function. Given only numbers, it gives NumPy's own scalar, with no server involved."""

    __module__ = "tensorwire.numpy"  # where pickle finds each by its name

    def __init__(self, host: np.ufunc, compose: Callable[..., Any] | str) -> None:
        """`compose` is the name of an op, or a function of arrays that have the dtypes to compute in."""
        self._host, self._compose = host, compose
        self.__name__, self.__doc__ = host.__name__, f"Elementwise, as numpy.{host.__name__}."
        self.nin, self.nout, self.nargs, self.identity = host.nin, host.nout, host.nargs, host.identity

    def __repr__(self) -> str:
        return f"<ufunc {self.__name__!r}>"

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(
        self,
        *args: Any,
        out: Any = None,
        where: ArrayLike = True,
        casting: str = "same_kind",
        order: str = "K",
        dtype: Any = None,
        subok: bool = True,
    ) -> Any:
        if not self.nin <= len(args) <= (self.nargs if out is None else self.nin):
            raise InvalidTypeError(
                f"{self.__name__} takes {self.nin} inputs and perhaps out, not {len(args)} arguments"
            )
        inputs, outs = args[: self.nin], args[self.nin :] or (out if isinstance(out, tuple) else (out,))
        outs = (*outs, *[None] * (self.nout - len(outs)))
        if (
            where is True
            and outs[0] is outs[-1] is None
            and all(type(x) in WEAK or isinstance(x, np.generic) for x in inputs)
        ):
            return self._host(*inputs, dtype=dtype, casting=casting)
        if any(map(is_pandas, inputs)) and not any(isinstance(x, Tensor) for x in (*inputs, *outs)):
            options = {
                "out": None if outs[0] is None else outs,
                "where": None if where is True else where,
                "dtype": dtype,
                "casting": None if casting == "same_kind" else casting,
            }
            return self._host(*inputs, **{key: value for key, value in options.items() if value is not None})
        operands = as_operands(*inputs)
        if where is not True:  # or an element that is left out could still get a gradient of NaN
            operands = [logic.where(_mask(where, x), x, x.detach()) if is_recorded(x) else x for x in operands]
        found = self._computed(operands, dtype, casting)
        results = [_finished(x, to, where, casting, order) for x, to in zip(found, outs, strict=True)]
        return results[0] if self.nout == 1 else tuple(results)

    def _computed(self, operands: Sequence[Any], dtype: Any = None, casting: str = "same_kind") -> Sequence[Tensor]:
        if not isinstance(self._compose, str) or dtype is not None or casting not in ("same_kind", "unsafe"):
            near = next((x for x in operands if isinstance(x, Tensor)), None)
            operands = [as_array(x, to, near) for x, to in zip(operands, self._loop(operands, dtype, casting))]
        found = apply(self._compose, *operands) if isinstance(self._compose, str) else self._compose(*operands)
        return found if isinstance(found, tuple) else (found,)

    def _loop(self, operands: Sequence[Any], dtype: Any, casting: Any) -> list[dtypes.DType]:
        """The dtypes to compute in. NumPy decides, with float16 standing in for bfloat16."""
        specs = list(map(spec_of_operand, operands))
        half = dtypes.bfloat16 if any(spec.dtype == dtypes.bfloat16 for spec in specs) else dtypes.float16
        given = [
            type(s.promotes_as) if s.weak and s.kind != "b" else dtypes.float16 if s.dtype == half else s.dtype
            for s in specs
        ]
        signature = (*[None] * self.nin, *[optional_dtype(dtype)] * self.nout)
        try:
            loop = self._host.resolve_dtypes((*given, *[None] * self.nout), signature=signature, casting=casting)
        except TypeError as error:
            raise InvalidTypeError(str(error)) from None
        return [half if found == dtypes.float16 else found for found in loop]

    def _pair(self, x: Any, y: Any) -> Tensor:
        return self._computed([x, y])[0]

    def _start(self, method: str, array: ArrayLike, dtype: Any, out: Any) -> tuple[Tensor, dtypes.DType]:
        """The array to fold, and the dtype to do it in."""
        if (self.nin, self.nout) != (2, 1):
            raise InvalidArgumentError(f"{method} needs a function of two inputs and one result, not {self.__name__}")
        x = as_array(array)
        if self.__name__.startswith("logical_"):
            return x, dtypes.bool_
        if dtype is not None or out is not None:
            wanted = dtypes.as_dtype(out.dtype if dtype is None else dtype)
            return x, wanted if dtype is not None else dtypes.promote(wanted, x.dtype)
        if self.__name__ in _CUMULATIVE:
            return x, {"b": dtypes.int64, "i": dtypes.int64, "u": dtypes.uint64}.get(kind(x), x.dtype)
        return x, x.dtype if self.__name__ in _REDUCING else self._loop([x, x], None, "same_kind")[0]

    @public
    def reduce(
        self,
        array: ArrayLike,
        axis: Axes = 0,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: ArrayLike = True,
    ) -> Tensor:
        """Fold the function over the axes."""
        (x, dtype), name = self._start("reduce", array, dtype, out), self.__name__
        axes = axes_of(x, axis)
        start = self.identity if initial is None else as_array(initial, dtype, x)
        if start is None and (where is not True or 0 in [x.shape[n] for n in axes]):
            raise InvalidArgumentError(f"{name} has no identity, so with where= or a zero-size array it needs initial=")
        if name not in _ASSOCIATIVE and (where is not True or len(axes) > 1):
            raise UnsupportedError(f"the order matters to {name}, so reduce takes one axis and no where=")
        if where is not True:
            neutral = _number(start if self.identity is None else self.identity, dtype, x)
            x = logic.where(manipulation.broadcast_to(_mask(where, x), x.shape), x.astype(dtype, copy=False), neutral)
        if 0 in [x.shape[n] for n in axes]:
            result = creation.full(kept_shape(x, axes, keepdims), _number(start, dtype, x))
        elif name not in _ASSOCIATIVE:
            rows = manipulation.moveaxis(lanes(x.astype(dtype, copy=False), axes), -1, 0)
            first, rows = (rows[0], rows[1:]) if initial is None else (creation.full_like(rows[0], initial), rows)
            result = scan(lambda total, row: (self._pair(total, row), None), first, rows)[0]
            result = result.reshape(kept_shape(x, axes, keepdims))
        else:
            result = self._folded(x, axes, dtype, bool(keepdims))
            if initial is not None or name in ("hypot", "gcd"):  # whose identity drops the sign of a lone element
                result = self._pair(_number(start, dtype, x), result)
        return into(out, result, "unsafe")

    def _folded(self, x: Tensor, axes: tuple[int, ...], dtype: dtypes.DType, keepdims: bool) -> Tensor:
        if self.__name__ in _CUMULATIVE:
            return apply(_REDUCING[self.__name__], x, axis=axes, keepdims=keepdims, dtype=dtype)
        if self.__name__ in _REDUCING:
            return apply(_REDUCING[self.__name__], x, axis=axes, keepdims=keepdims).astype(dtype, copy=False)
        rest = lanes(x.astype(dtype, copy=False), axes)
        while (half := rest.shape[-1] // 2) > 0:
            rest = manipulation.concat(
                [self._pair(rest[..., :half], rest[..., half : 2 * half]), rest[..., 2 * half :]], -1
            )
        return rest.reshape(kept_shape(x, axes, keepdims), copy=True)

    @public
    def accumulate(self, array: ArrayLike, axis: int = 0, dtype: Any = None, out: Any = None) -> Tensor:
        """Fold the function along an axis, and keep each step."""
        x, dtype = self._start("accumulate", array, dtype, out)
        axis = axis_of(x, axis)
        if self.__name__ in _CUMULATIVE:
            return into(out, apply(_CUMULATIVE[self.__name__], x, axis=axis, dtype=dtype), "unsafe")
        rows = manipulation.moveaxis(x.astype(dtype), axis, 0)
        if self.__name__ in _ASSOCIATIVE:
            rows = self._running(rows)
        elif len(rows) > 1:
            later = scan(lambda total, row: (self._pair(total, row),) * 2, rows[0], rows[1:])[1]
            rows = manipulation.concat([rows[:1], later])
        return into(out, manipulation.moveaxis(rows, 0, axis), "unsafe")

    def _running(self, rows: Tensor, groups: Tensor | None = None) -> Tensor:
        """By doubling. With `groups`, it starts afresh wherever that changes."""
        span = 1
        while span < len(rows):
            joined = self._pair(rows[:-span], rows[span:])
            if groups is not None:
                joined = logic.where(groups[:-span] == groups[span:], joined, rows[span:])
            rows, span = manipulation.concat([rows[:span], joined]), 2 * span
        return rows

    @public
    def reduceat(self, array: ArrayLike, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Tensor:
        """Reduce from each index up to the next. Indices on the server wait."""
        x, dtype = self._start("reduceat", array, dtype, out)
        axis, starts = axis_of(x, axis), np.asarray(on_host(indices)).tolist()
        if not all(0 <= start < x.shape[axis] for start in starts):
            raise InvalidIndexError(f"reduceat: an index is out of range for an axis of size {x.shape[axis]}")
        spans = [slice(start, max(stop, start + 1)) for start, stop in zip(starts, [*starts[1:], x.shape[axis]])]
        totals = [self.reduce(part(x, axis, span), axis, dtype, keepdims=True) for span in spans]
        return into(out, manipulation.concat([part(x, axis, slice(0)).astype(dtype), *totals], axis), "unsafe")

    def outer(self, A: ArrayLike, B: ArrayLike, /, **options: Any) -> Any:
        """The function of every pair of elements."""
        x, y = as_arrays(A, B)
        return self(x[(..., *[None] * y.ndim)], y, **options)

    def at(self, a: Tensor, indices: Any, b: ArrayLike = None, /) -> None:
        """Apply the function in place at `a[indices]`, once for each time that an element is picked."""
        a = written(a, f"{self.__name__}.at")
        if (b is None) != (self.nin == 1) or self.nout != 1:
            raise InvalidArgumentError(f"{self.__name__}.at needs {'no' if self.nin == 1 else 'a'} second operand")
        value = None if b is None else as_operands(a, b)[1]
        if self.__name__ == "add" and dtypes.promote(a.dtype, spec_of_operand(value).promotes_as) == a.dtype:
            target, index, operands = indexing.parse_key(a, indices)
            writes.update(target, "scatter_add", value, *operands, index=index)
            return
        picked, flat = creation.arange(a.size, device=a.place).reshape(a.shape)[indices], a.flatten()
        positions = picked.reshape(-1)
        if value is not None:
            value = as_array(value, dtypes.promote(a.dtype, spec_of_operand(value).promotes_as), a)
            value = manipulation.broadcast_to(value, picked.shape).reshape(-1)
        if self.__name__ in _ASSOCIATIVE and value is not None and value.dtype == a.dtype:
            order = searching.argsort(positions)
            positions = positions[order]
            totals = self._running(value[order], positions)[searching.searchsorted(positions, positions, "right") - 1]
            flat[positions] = self._pair(flat[positions], totals)
        else:
            flat = scan(self._applied, flat, (positions, value))[0]
        a[...] = flat.reshape(a.shape)

    def _applied(self, flat: Tensor, row: tuple[Tensor, Tensor | None]) -> tuple[Tensor, None]:
        position, value = row
        flat[position] = self._computed([flat[position], value][: self.nin])[0]
        return flat, None


def _number(value: Any, dtype: dtypes.DType, near: Tensor) -> Tensor:
    """The identity of bitwise_and is -1, which is all ones in every dtype."""
    return as_array(value, near=near).astype(dtype, copy=False)


def _mask(where: ArrayLike, near: Tensor) -> Tensor:
    mask = as_array(where, None if hasattr(where, "dtype") else dtypes.bool_, near)
    if kind(mask) != "b":
        raise InvalidTypeError(f"where= must be bools, not {mask.dtype}")
    return mask


def _finished(result: Tensor, out: Any, where: ArrayLike, casting: str, order: str) -> Tensor:
    """Where `where` is false and there is no `out`, NumPy leaves the memory as it was. Here it is zero."""
    result._manner = NUMPY
    if out is None:
        result = result if where is True else logic.where(_mask(where, result), result, result.dtype.type(0))
        return stored(result, order) if is_fortran(order) else result
    if where is not True:
        check_cast(result.dtype, out.dtype, casting)
        result = logic.where(_mask(where, result), result.astype(out.dtype, copy=False), out)
    if result.shape != getattr(out, "shape", result.shape):
        result = manipulation.broadcast_to(result, out.shape).copy()
    return into(out, result, casting)
