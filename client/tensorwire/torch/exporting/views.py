"""The ops that only rearrange. On the device they change strides, and so have no translation to sketch.

Each takes the recording, the spec that PyTorch expects of the result, and the op's arguments.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from tensorwire.core.recording import Recording
from tensorwire.core.sink import Value
from tensorwire.torch.strides import WHOLE
from tensorwire.torch.table import overload
from tensorwire_shared.specs import Spec

_F = TypeVar("_F", bound=Callable[..., Any])
RULES: dict[Any, Callable[..., Any]] = {}


def _rule(names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        RULES.update(dict.fromkeys(filter(None, map(overload, names.split())), function))
        return function

    return register


@_rule("view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze alias detach clone lift_fresh_copy _to_copy")
def _same(sink: Recording, out: Spec, x: Value, *args: Any, **kwargs: Any) -> Value:
    """Every result is given the shape and dtype that PyTorch expects."""
    return x


@_rule("expand")
def _expand(sink: Recording, out: Spec, x: Value, *args: Any, **kwargs: Any) -> Value:
    return x if x.spec.shape == out.shape else sink.emit("broadcast_to", [x], {"shape": out.shape})[0]


@_rule("copy")
def _copy(sink: Recording, out: Spec, x: Value, source: Value, *args: Any) -> Value:
    return _expand(sink, out, source)


@_rule("empty.memory_format empty_strided empty_permuted empty_like")
def _empty(sink: Recording, out: Spec, *args: Any, **kwargs: Any) -> Value:
    return sink.emit("zeros", [], {"shape": out.shape, "dtype": out.dtype})[0]


@_rule("permute")
def _permute(sink: Recording, out: Spec, x: Value, dims: list[int]) -> Value:
    return sink.emit("permute_dims", [x], {"axes": tuple(dims)})[0]


def _along(x: Value, dim: int, entry: Any) -> dict[str, Any]:
    return {"index": (*[WHOLE] * (dim % x.spec.ndim), entry)}


def _range(start: Any, end: Any, step: Any) -> tuple[Any, ...]:
    return None if start == 0 else start, None if end == 2**63 - 1 else end, None if step == 1 else step


@_rule("slice.Tensor")
def _slice(sink: Recording, out: Spec, x: Value, dim: int = 0, start: Any = 0, end: Any = None, step: Any = 1) -> Value:
    entry = _range(start, end, step)
    return x if entry == WHOLE else sink.emit("getitem", [x], _along(x, dim, entry))[0]


@_rule("select.int")
def _select(sink: Recording, out: Spec, x: Value, dim: int, index: Any) -> Value:
    return sink.emit("getitem", [x], _along(x, dim, index))[0]


@_rule("split_with_sizes")
def _split(sink: Recording, out: Spec, x: Value, sizes: list[Any], dim: int = 0) -> list[Value]:
    ends = itertools.pairwise(itertools.accumulate([0, *sizes]))
    return [_slice(sink, out, x, dim, start, end) for start, end in ends]


@_rule("slice_scatter")
def _slice_scatter(
    sink: Recording, out: Spec, x: Value, part: Value, dim: int = 0, start: Any = 0, end: Any = None, step: Any = 1
) -> Value:
    return sink.emit("setitem", [x, part], _along(x, dim, _range(start, end, step)))[0]


@_rule("select_scatter")
def _select_scatter(sink: Recording, out: Spec, x: Value, part: Value, dim: int, index: Any) -> Value:
    return sink.emit("setitem", [x, part], _along(x, dim, index))[0]


@_rule("diagonal")
def _diagonal(sink: Recording, out: Spec, x: Value, offset: Any = 0, dim1: int = 0, dim2: int = 1) -> Value:
    last = dim1 % x.spec.ndim, dim2 % x.spec.ndim
    moved = _permute(sink, out, x, [*(n for n in range(x.spec.ndim) if n not in last), *last])
    return sink.emit("diagonal", [moved], {"offset": offset})[0]
