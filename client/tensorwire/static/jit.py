"""`jit`: trace a function into a program once for each signature, and make each call one instruction."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tensorwire import tree
from tensorwire.autograd.functional import differentiating
from tensorwire.functions.creation import to_tensor
from tensorwire.scope import grad_enabled, scope
from tensorwire.session import current_session
from tensorwire.static.compiled import NUMBERS, Compiled, kind_of
from tensorwire.tensor import Tensor
from tensorwire.values import Remote
from tensorwire_shared.errors import InvalidTypeError, ProgramError

MAX_TRACES = 64  # for each function; the one that was used longest ago makes room
_WARN_AT_TRACE = 6
_P = ParamSpec("_P")
_R = TypeVar("_R")


def jit(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a function that gives the same results as `fn` with one instruction a call, and without waiting.

    Tensors, NumPy arrays and Python floats among the arguments, however nested, are inputs. Everything else is static:
    a new value, like a new shape or dtype, traces `fn` again. Tensors that it captures are read afresh at each call,
    and writes to them and to arguments take effect. Its Python side effects happen only while it is traced.
    """
    traces: dict[tuple[Any, ...], list[Compiled]] = {}
    history: list[tuple[Any, ...]] = []

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        region, guard = scope.get()
        if region is not None:  # it becomes part of the program that is being built
            return fn(*args, **kwargs)
        arguments = args, kwargs
        leaves, structure = tree.flatten(arguments)
        first = next((leaf for leaf in leaves if isinstance(leaf, Tensor)), None)
        if first is not None and not isinstance(first._value, Remote):
            raise ProgramError("this tensor is symbolic: use it inside its program_guard, or the function that made it")
        session = current_session() if first is None else first._value.owner
        uploaded = [n for n, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | np.generic)]
        for n in uploaded:
            leaves[n] = to_tensor(leaves[n], near=first)
        kinds = tuple(
            [kind_of(x) if isinstance(x, Tensor) else type(x) if type(x) in NUMBERS else (type(x), x) for x in leaves]
        )
        key = structure, kinds, session, guard, grad_enabled.get(), differentiating.get()
        try:
            variants = traces[key] = traces.pop(key, [])
        except TypeError as error:
            raise InvalidTypeError(f"a static argument of a jit function must be hashable: {error}") from None
        for compiled in variants:
            if (sources := compiled.sources(leaves)) is not None:
                break
        else:
            for stale in [k for n, k in enumerate(list(traces)[::-1]) if k[2].closed or n >= MAX_TRACES]:
                traces.pop(stale, None)
            compiled = Compiled(fn, session, leaves, structure, uploaded)
            variants[:] = [compiled, *variants[:3]]
            sources = compiled.sources(leaves)
            if len(history) < _WARN_AT_TRACE:
                history.append((structure, kinds))
                if len(history) == _WARN_AT_TRACE:
                    warnings.warn(_retracing(fn, *history[-2:]), RuntimeWarning, stacklevel=2)
        if sources is None or not compiled.is_safe(sources):
            return fn(*args, **kwargs)
        return compiled(arguments, leaves, sources)

    return call


def _retracing(fn: Callable[..., Any], before: Sequence[Any], now: Sequence[Any]) -> str:
    old, new = (dict(zip(tree.paths(structure), kinds)) for structure, kinds in (before, now))
    path = next((path for path in (*new, *old) if old.get(path) != new.get(path)), None)
    start = f"{getattr(fn, '__name__', fn)} has been traced {_WARN_AT_TRACE} times"
    if path is None:
        return f"{start}: a tensor that it captures, or its gradient, keeps changing shape or dtype"
    name = path[1]
    if path[0] == 0:
        positional = [p.name for p in inspect.signature(fn).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        name = positional[name] if name < len(positional) else f"number {name}"

    def shown(kind: Any) -> str:
        return (
            "nothing"
            if kind is None
            else kind.__name__
            if isinstance(kind, type)
            else repr(kind[isinstance(kind[0], type)])
        )

    return (
        f"{start}, the last because the argument {name}{''.join(f'[{key!r}]' for key in path[2:])} went from "
        f"{shown(old.get(path))} to {shown(new.get(path))}. Pass a value that varies as a float or a tensor of one shape"
    )
