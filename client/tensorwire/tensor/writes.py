"""In-place writes. Each is a pure op whose result the target is then rebound to."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from tensorwire.core.values import Remote
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply, dispatch, local, moved
from tensorwire.tensor.scope import grad_enabled, scope
from tensorwire.tensor.tape import Leaf
from tensorwire.tensor.views import Step, block_of, make_stale, replay, root_of, sever_views, view_of
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import ELLIPSIS
from tensorwire_shared.calls import common_place
from tensorwire_shared.errors import GradientError, InvalidArgumentError, InvalidTypeError, ProgramError
from tensorwire_shared.ops.shapes import shapes_agree

_NO_LOCK = contextlib.nullcontext()


def writable(target: Tensor) -> Tensor:
    """The tensor that a write to `target` really goes to, once it is known to be allowed."""
    target = local(target)
    view, root, region = view_of(target), root_of(target), scope.get().region
    if view is not None and not view.writable:
        raise InvalidArgumentError("a broadcast or diagonal view is read-only; write to a copy")
    if region is not None and region.parent is not None and region.is_proxy(root):
        raise ProgramError("a branch or loop body cannot write to a tensor from outside it; return the new value")
    if root._edge is not None and isinstance(root._edge[0], Leaf) and root._edge[0].guarded and grad_enabled.get():
        raise GradientError("cannot write to a leaf tensor that needs a gradient; do it under tw.no_grad()")
    return target


def _locked(target: Tensor) -> contextlib.AbstractContextManager[Any]:
    """So that `x += 1` from several threads loses no update."""
    value = root_of(target)._value
    return value.owner.write_lock if isinstance(value, Remote) else _NO_LOCK


def _snapshot(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    x = local(x)
    return type(x)(x._value, x._edge) if x._value.spec.weak else Tensor(x._value, x._edge)


def rebind(root: Tensor, result: Tensor) -> None:
    make_stale(root)
    root._value = result._value
    if grad_enabled.get():
        root._edge = result._edge


def _replace(
    root: Tensor,
    name: str,
    operands: Sequence[Any],
    attrs: dict[str, Any],
    fit: Callable[[Tensor], Tensor] | None = None,
) -> None:
    # The views go first, so that the server finds the old storage unshared and can write into it.
    operands = list(map(_snapshot, operands))
    make_stale(root)
    result = dispatch(name, operands, attrs, replaces=root._value)[0]
    rebind(root, _on_own_place(root, fit(result) if fit else result))


def _on_own_place(root: Tensor, result: Tensor) -> Tensor:
    region = scope.get().region
    if region is not None and region.floating and region.is_proxy(root):
        return result  # a run moves what it wrote to a captured tensor back by itself
    return moved(result, root.place, replaces=root._value)


def update(target: Tensor, name: str, *operands: Any, **attrs: Any) -> Tensor:
    """`target = name(target, *operands)`, by the rules of NumPy's in-place operators."""
    x = writable(target)

    def fit(result: Tensor) -> Tensor:
        if result._value.spec is x._value.spec:
            return result
        if not shapes_agree(result.shape, x.shape):
            raise InvalidArgumentError(f"{name}: a result of shape {result.shape} does not fit in place of {x.shape}")
        if not dtypes.casts_within_kind(result.dtype, x.dtype):
            raise InvalidTypeError(f"{name}: a {result.dtype} result cannot be stored in place in {x.dtype}")
        if result.layout is not x.layout:
            result = apply("set_layout", result, layout=x.layout.value)
        return dispatch("astype", [result], {"dtype": x.dtype}, replaces=x._value)[0]

    with _locked(x):
        if view_of(x) is None:
            _replace(x, name, [x, *operands], attrs, fit)
        else:
            scatter(x, (ELLIPSIS,), (), fit(apply(name, x, *operands, **attrs)))
    return target


def scatter(target: Tensor, index: tuple[Any, ...], operands: Sequence[Any], value: Any) -> None:
    """`target[index] = value`."""
    x = writable(target)
    view, root = view_of(x), root_of(x)
    with _locked(x):
        if isinstance(value, Tensor) and view_of(value) is not None and root_of(local(value)) is root:
            value = apply("assign", value)  # copying the part spares the server a copy of the whole
        steps = view.steps if view else ()
        for n, step in reversed(list(enumerate(steps))):
            if step.copies:
                if steps[n + 1 :] or index != (ELLIPSIS,):
                    value = _rewritten(root, steps[: n + 1], steps[n + 1 :], index, operands, value)
                steps, index, operands = steps[:n], step.attrs["index"], step.operands
        _replace(root, "setitem", [root, value, *operands], {"index": index, "view": block_of(root, steps)})


def _rewritten(
    root: Tensor,
    outer: tuple[Step, ...],
    inner: tuple[Step, ...],
    index: tuple[Any, ...],
    operands: Sequence[Any],
    value: Any,
) -> Tensor:
    """The part of `root` that the `outer` steps copy, after a write to the view that the `inner` steps take of it."""
    part = replay(root, outer)
    return apply("setitem", part, value, *operands, index=index, view=block_of(part, inner))


def overwrite(target: Tensor, source: Tensor) -> None:
    """Give `target` the value of `source`, and its shape and dtype too."""
    x, source = writable(target), local(source)
    region, guard = scope.get()
    if guard is None and not (region and region.floating):
        common_place([x._value.spec, source._value.spec])
    alike = (x.shape, x.dtype) == (source.shape, source.dtype)
    with _locked(x):
        if view_of(x) is not None:
            if not alike:
                raise InvalidArgumentError(f"assign: a view cannot change from {x._value.spec} to {source._value.spec}")
            scatter(x, (ELLIPSIS,), (), source)
            return
        if not alike:
            sever_views(x)  # they keep the old value, as they would in NumPy had the name been rebound
        _replace(x, "assign", [source], {})
