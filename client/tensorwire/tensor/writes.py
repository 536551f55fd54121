"""In-place writes. Each is a pure op whose result the target is rebound to, in one step with issuing it."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorwire.core.context import setting
from tensorwire.core.session import Remote, session_of
from tensorwire.core.sink import Assignment, Draft, Operand
from tensorwire.tensor import undecided
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply, as_operands
from tensorwire.tensor.ops import Prepared, issue, local, prepare
from tensorwire.tensor.parties import Link, Party
from tensorwire.tensor.scope import EAGER, enable_grad, entering, grad_enabled, scope
from tensorwire.tensor.steps import Steps, block_of
from tensorwire.tensor.tape import is_guarded_leaf
from tensorwire.tensor.views import View, as_view, locked, make_stale, replay, root_of, sever_views, view_of
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import ELLIPSIS
from tensorwire_shared.calls import common_place
from tensorwire_shared.errors import GradientError, InvalidArgumentError, InvalidTypeError
from tensorwire_shared.ops.indexing import Index
from tensorwire_shared.ops.shapes import shapes_agree


def writable(target: Tensor) -> Tensor:
    """The tensor that a write to `target` really goes to, once it is known to be allowed."""
    region = scope.get().region
    if region is not None:
        target = region.local(target)
        region.check_write(root_of(target))
    elif target._alias is not None:
        settle(target)
    if (view := view_of(target)) is not None and not view.writable:
        raise InvalidArgumentError("a broadcast or diagonal view is read-only; write to a copy")
    root = root_of(target)
    if root._edge is not None and is_guarded_leaf(root) and grad_enabled.get():
        raise GradientError("cannot write to a leaf tensor that needs a gradient; do it under tw.no_grad()")
    return target


def commit(draft: Draft, targets: Sequence[Tensor], results: Sequence[Tensor], histories: Sequence[bool]) -> None:
    """Issue an op whose results are the targets' new values and, where `histories` says so, their new histories."""
    assignments: list[Assignment] = []
    roots, views = [], []
    for target, result, has_history in zip(targets, results, histories):
        if (view := view_of(target)) is not None:
            views.append((view, result, has_history))
            continue
        make_stale(target)  # first, so that the server finds the old storage unshared and can write into it
        roots.append(target)
        assignments.append((target, "_value", result._value))
        if has_history:
            assignments.append((target, "_edge", result._edge))
    draft.sink.overwrite(draft, [root._value for root in roots], assignments)
    for view, result, has_history in views:
        with setting(grad_enabled, has_history):
            _scatter(view, (ELLIPSIS,), (), result)


def _replace_quickly(root: Tensor, name: str, inputs: Sequence[Any], attrs: dict[str, Any]) -> bool:
    """`_replace` for an eager write that the tape does not see, and whose result needs no cast and no move."""
    if scope.get() is not EAGER or (root._edge is not None and grad_enabled.get()):
        return False
    operands: list[Operand] = []
    for x in inputs:
        if type(x) is Tensor and (x._edge is None or not grad_enabled.get()):
            operands.append(x._value)
        elif (type(x) is float or type(x) is int) and operands:
            operands.append(x)
        else:
            return False
    session = session_of(root._value)
    if session.profile:  # which must see each op once
        return False
    draft = session.draft(name, operands, attrs)
    if draft.results[0].spec is not root._value.spec:
        return False
    del operands  # or the old value would seem to have another holder
    draft.replaces = (root._value.id,)
    make_stale(root)
    session.overwrite(draft, [root._value], [(root, "_value", draft.results[0])])
    return True


def _replace(
    root: Tensor,
    name: str,
    inputs: Sequence[Any],
    attrs: dict[str, Any],
    fit: Callable[[Tensor, Prepared], Prepared] | None = None,
) -> None:
    if _replace_quickly(root, name, inputs, attrs):
        return
    write, region = prepare(name, as_operands(name, inputs), attrs), scope.get().region
    if fit is not None:
        write = fit(root, write)
    moves_back_itself = region is not None and region.floating and region.is_proxy(root)  # as a program's run does
    if write.outputs[0].place != root.place and not moves_back_itself:
        with entering(region):
            write = prepare("copy_to", write.commit(), {"place": root.place, "blocking": False})
    write.record()
    if write.draft.results[0].spec is root._value.spec:
        write.draft.replaces = (root._value.id,)
    commit(write.draft, [root], write.outputs, [grad_enabled.get()])
    if region is not None:
        region.note_write(root)


def update(target: Tensor, name: str, *operands: Any, **attrs: Any) -> Tensor:
    """`target = name(target, *operands)`, by the rules of NumPy's in-place operators."""
    x = writable(target)
    with locked(x):
        if view_of(x) is None:
            _replace(x, name, [x, *operands], attrs, _fitted)
        else:
            (result,) = _fitted(x, prepare(name, as_operands(name, [x, *operands]), attrs)).commit()
            _scatter(as_view(x), (ELLIPSIS,), (), result)
    return target


def _fitted(x: Tensor, op: Prepared) -> Prepared:
    """The last op on the way to a result that can take the place of `x`."""
    name, (result,) = op.draft.call.name, op.outputs
    if result._value.spec is x._value.spec:
        return op
    if not shapes_agree(result.shape, x.shape):
        raise InvalidArgumentError(f"{name}: a result of shape {result.shape} does not fit in place of {x.shape}")
    if not dtypes.casts_within_kind(result.dtype, x.dtype):
        raise InvalidTypeError(f"{name}: a {result.dtype} result cannot be stored in place in {x.dtype}")
    op.commit()
    if result.layout is not x.layout:
        result = apply("set_layout", result, layout=x.layout.value)
    return prepare("astype", [result], {"dtype": x.dtype})


def scatter(target: Tensor, index: Index, operands: Sequence[Any], value: Any) -> None:
    """`target[index] = value`."""
    x = writable(target)
    with locked(x):
        _scatter(as_view(x), index, operands, value)


def _scatter(view: View, index: Index, operands: Sequence[Any], value: Any) -> None:
    root, steps = view.root, view.steps
    if isinstance(value, Tensor) and view_of(value) is not None and root_of(local(value)) is root:
        value = apply("assign", value)  # copying the part spares the server a copy of the whole
    for n in reversed(range(len(steps))):
        if (step := steps[n]).copies:
            if steps[n + 1 :] or index != (ELLIPSIS,):
                value = _rewritten(replay(root, steps[: n + 1]), steps[n + 1 :], index, operands, value)
            steps, index, operands = steps[:n], step.attrs["index"], step.operands
    _replace(root, "setitem", [root, value, *operands], {"index": index, "view": block_of(root._value.spec, steps)})


def _rewritten(part: Tensor, steps: Steps, index: Index, operands: Sequence[Any], value: Any) -> Tensor:
    """A part that was copied out of a root, after a write to the view that the steps take of it."""
    return apply("setitem", part, value, *operands, index=index, view=block_of(part._value.spec, steps))


def overwrite(target: Tensor, source: Tensor) -> None:
    """Give `target` the value of `source`, and its shape and dtype too."""
    x, source = writable(target), local(source)
    region, guard = scope.get()
    if guard is None and not (region and region.floating):
        common_place([x._value.spec, source._value.spec])
    alike = (x.shape, x.dtype) == (source.shape, source.dtype)
    with locked(x):
        if view_of(x) is not None:
            if not alike:
                raise InvalidArgumentError(f"assign: a view cannot change from {x._value.spec} to {source._value.spec}")
            scatter(x, (ELLIPSIS,), (), source)
            return
        if not alike:
            sever_views(x)  # they keep the old value, as they would in NumPy had the name been rebound
        _replace(x, "assign", [source], {})


def settle(x: Tensor) -> None:
    """Make `x` share its elements with what it would have, had a traced `cond` run op by op."""
    party = undecided.party_of(root_of(x))
    if party is None or not isinstance(root_of(x)._value, Remote):
        return
    found = undecided.decided(party)
    with locked(x):
        for origin, sharers in found.items():
            root = origin.root
            if root is None:
                sharers = [(sharer, link) for sharer, link in sharers if _view(sharer, link).writable]
                if len(sharers) < 2:
                    continue
                root = _rebuilt(origin, sharers)
            for sharer, link in sharers:
                if view_of(sharer) is None:  # or another thread has settled it
                    undecided.join(sharer, _view(root, link))
        undecided.dissolve(party)


def _view(root: Tensor, link: Link) -> View:
    return View(root, link.steps, link.tracked)


def _rebuilt(origin: Party, sharers: Sequence[tuple[Tensor, Link]]) -> Tensor:
    """An origin that is gone. Only what its sharers hold of it can ever be seen."""
    spec, session = origin.spec, session_of(sharers[0][0]._value)
    with entering(None), enable_grad():
        (root,) = issue("zeros", [], {"shape": spec.shape, "dtype": spec.dtype, "place": spec.place}, session=session)
        root = apply("set_layout", root, layout=spec.layout.value)
        for sharer, link in sharers:
            _scatter(_view(root, link), (ELLIPSIS,), (), sharer)
    return root
