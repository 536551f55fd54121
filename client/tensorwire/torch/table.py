"""How an ATen op finds its kernel: a translation of ours, or else one of PyTorch's decompositions into those.

An op's in-place and `out=` forms are made from its plain one.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from tensorwire.connection.sites import warn
from tensorwire.core.session import is_switched_on
from tensorwire.core.sink import Operand, Value
from tensorwire.torch import backend
from tensorwire.torch.emitting import emit
from tensorwire.torch.layouts import Rule, rule_for
from tensorwire.torch.storage import check_result, laid_out, read, update, whole, wrap, write

Kernel: TypeAlias = Callable[..., Any]
Last: TypeAlias = tuple[str, list[Operand], dict[str, Any]]  # an op that is still to be issued
_F = TypeVar("_F", bound=Kernel)
_MOST_NESTED = 6  # a decomposition may call its own op on simpler operands, or without end

ATEN = torch.library.Library("aten", "IMPL")
OWN = torch.library.Library("tensorwire", "DEF")  # whole ops that ATen has no place for
_ANY = torch.library.Library("_", "IMPL")
_KERNELS: dict[Any, Kernel] = {}
_nesting = threading.local()
_warned: set[Any] = set()


def overload(name: str) -> Any:
    """None if this PyTorch has no such op."""
    packet, _, form = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), form or "default", None)


def is_translated(op: Any) -> bool:
    return op in _KERNELS


def is_transformed() -> bool:
    """Whether forward mode or `torch.func` is at work. An op of `OWN` would drop a tangent, so it is taken apart."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _has(op: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def register(names: str, kernel: Kernel, checked: bool = False) -> None:
    """With `checked`, PyTorch first checks the arguments and lays the results out, where it can. That is slower."""
    for op in filter(None, map(overload, names.split())):
        _KERNELS[op] = kernel
        if not (checked and _has(op, "CompositeExplicitAutogradNonFunctional")):
            ATEN.impl(op, kernel, backend.KEY)


def _wrapped(result: Any, rule: Rule | None, args: Any) -> Any:
    if isinstance(result, Value):
        return laid_out(result, rule(result.spec.shape, args)) if rule else wrap(result)
    if isinstance(result, tuple | list):
        return tuple([_wrapped(each, rule, args) for each in result])
    if rule and isinstance(result, Tensor) and (rule(result.shape, args) or not result.is_contiguous()):
        return _wrapped(read(result), rule, args)
    return result


def _translated(fn: Kernel, rule: Rule | None, /, *args: Any, **kwargs: Any) -> Any:
    return _wrapped(fn(*args, **kwargs), rule, args)


def translates(names: str, hot: bool = False) -> Callable[[_F], _F]:
    """For a function that takes an op's arguments, and gives values or tensors. A `hot` one checks them itself."""

    def decorate(fn: _F) -> _F:
        for name in filter(overload, names.split()):
            register(name, functools.partial(_translated, fn, rule_for(overload(name))), checked=not hot)
        return fn

    return decorate


def _ending(fn: Kernel, rule: Rule | None, /, *args: Any, **kwargs: Any) -> Tensor:
    name, operands, attrs = fn(*args, **kwargs)
    result = emit(name, *operands, **attrs) if attrs else emit(name, *operands)
    return laid_out(result, order) if rule and (order := rule(result.spec.shape, args)) else wrap(result)


def _has_tensor(args: Any) -> bool:
    """Whether a write has an operand that may have failed."""
    return not {type(x) for x in args} <= {int, float, bool, type(None)}


def _shortened(name: str, general: Kernel) -> Kernel:
    def kernel(x: Any, y: Any, *rest: Any, **options: Any) -> Any:
        if not (rest or options) and (first := whole(x)) and first.spec.kind == "f":
            if type(y) is float or type(y) is int:
                return wrap(emit(name, first, float(y)))
            if (second := whole(y)) and second.spec.dtype is first.spec.dtype:
                return wrap(emit(name, first, second))
        return general(x, y, *rest, **options)

    return kernel


def ends_in(names: str, on_floats: str | None = None) -> Callable[[_F], _F]:
    """For a function that gives the last op of a translation. In place, that op replaces the first tensor's value.

    `on_floats` is all that there is to issue for whole tensors of one float dtype, or for one and a number.
    """

    def decorate(fn: _F) -> _F:
        def in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            name, operands, attrs = fn(x, *args, **kwargs)
            update(x, name, operands, attrs, _has_tensor(args))
            return x

        for name in filter(overload, names.split()):
            plain = functools.partial(_ending, fn, rule_for(overload(name)))
            register(name, _shortened(on_floats, plain) if on_floats else plain)
        register(" ".join("{}_{}{}".format(*name.partition(".")) for name in names.split()), in_place)
        return fn

    return decorate


def lacks(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse an op, or this use of it, unless the user has asked for it to run on the client."""
    if not is_switched_on("TENSORWIRE_TORCH_FALLBACK"):
        raise NotImplementedError(
            f"{op.name()} does not run on the tensorwire device; "
            "with TENSORWIRE_TORCH_FALLBACK=1 it runs on this machine's CPU instead"
        )
    if op not in _warned:
        _warned.add(op)
        warn(f"{op.name()} does not run on the tensorwire device, so its tensors are downloaded and it runs here")
    return _on_client(op, args, kwargs)


def _on_client(op: Any, args: Any, kwargs: Any) -> Any:
    leaves, structure = pytree.tree_flatten((args, kwargs))
    places = [x.device if isinstance(x, Tensor) else x for x in leaves]
    device = next(x for x in places if isinstance(x, torch.device) and x.type == backend.NAME)
    local = [x.cpu() if isinstance(x, Tensor) else torch.device("cpu") if x is device else x for x in leaves]
    originals = {id(near): far for near, far in zip(local, leaves) if isinstance(far, Tensor) and near is not far}
    args, kwargs = pytree.tree_unflatten(local, structure)
    result = op(*args, **kwargs)
    given = dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs
    written = [given.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    for near in pytree.tree_leaves(written):
        if id(near) in originals:
            originals[id(near)].resize_(near.shape).copy_(near)
    return pytree.tree_map_only(Tensor, lambda x: originals[id(x)] if id(x) in originals else x.to(device), result)


def decomposed(op: Any) -> Kernel | None:
    if op not in decomposition_table:
        return None
    rule = rule_for(op)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        depths = _nesting.__dict__.setdefault("depths", Counter())
        depths[op] += 1
        try:
            result = decomposition_table[op](*args, **kwargs) if depths[op] <= _MOST_NESTED else NotImplemented
        finally:
            depths[op] -= 1
        if result is NotImplemented:
            return lacks(op, *args, **kwargs)
        if op._schema.is_mutable or op.is_view:
            return result
        return _wrapped(_apart(result, args), rule, args) if rule else _apart(result, args)

    return kernel


def _apart(result: Any, args: Any) -> Any:
    """A decomposition may give back its operand, or a view of it."""
    storages = {id(x.untyped_storage()) for x in pytree.tree_leaves(args) if isinstance(x, Tensor)}

    def own(x: Tensor) -> Tensor:
        is_shared = id(x.untyped_storage()) in storages or x.nbytes != x.untyped_storage().nbytes()
        x = x.clone() if is_shared else x
        storages.add(id(x.untyped_storage()))
        return x

    return pytree.tree_map_only(Tensor, own, result)


def _inputs(op: Any) -> list[tuple[str, str]]:
    options = "dtype", "layout", "device", "pin_memory"  # the `out=` form of a factory has none of these
    return [(a.name, str(a.type)) for a in op._schema.arguments if not a.is_out and a.name not in options]


def _plain_form(op: Any) -> tuple[Any, Kernel] | None:
    name = op._schema.name.partition("::")[2]
    packet = getattr(
        torch.ops.aten, name.removesuffix("_") if not name.endswith("__") else name.replace("i", "", 1), None
    )
    for form in (getattr(packet, each) for each in packet.overloads()) if packet else ():
        if not form._schema.is_mutable and _inputs(form) == _inputs(op) and _is_dispatched(form):
            composite = form if _has(form, "CompositeImplicitAutograd") else None
            if kernel := _KERNELS.get(form) or decomposed(form) or composite:
                return form, kernel
    return None


def _is_dispatched(op: Any) -> bool:
    """TorchScript has overloads of its own."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


def _written(op: Any, form: Any, kernel: Kernel) -> Kernel:
    outs = [argument.name for argument in op._schema.arguments if argument.is_out]
    options = {a.name for a in form._schema.arguments} - {a.name for a in op._schema.arguments}

    def writing(*args: Any, **kwargs: Any) -> Any:
        targets = [kwargs.pop(name) for name in outs] or [args[0]]
        kwargs |= {name: getattr(targets[0], name) for name in options & {"dtype", "device"}}
        results = kernel(*args, **kwargs)
        for target, result in zip(pytree.tree_leaves(targets), pytree.tree_leaves(results), strict=True):
            if outs and target.shape != result.shape:
                target.resize_(result.shape)
            check_result(target, result.shape, result.dtype)
            if target.is_cpu or result.is_cpu:
                target.copy_(result)
            else:
                write(target, read(result), guarded=target is next(iter(args), None) and _has_tensor(args[1:]))
        return None if not op._schema.returns else targets[0] if len(targets) == 1 else tuple(targets)

    return writing


@functools.cache
def _kernel_for(op: Any) -> Kernel:
    if op._schema.is_mutable and op.namespace == "aten" and (plain := _plain_form(op)):
        return _written(op, *plain)
    return decomposed(op) or functools.partial(lacks, op)


_ANY.fallback(lambda op, *args, **kwargs: _kernel_for(op)(*args, **kwargs), backend.KEY)


def gradients_through(forward: Kernel, g: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """For a backward op whose forward is composed of others. Inside a kernel, autograd has been switched off."""
    autograd = torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradFunctionality).add(
        torch._C.DispatchKey.ADInplaceOrView
    )
    kept = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set() - autograd
    with torch._C._ForceDispatchKeyGuard(*kept), torch.enable_grad():
        leaves = [wrap(read(x)).requires_grad_() for x in inputs]
        return torch.autograd.grad(forward(*leaves), leaves, wrap(read(g)), materialize_grads=True)
