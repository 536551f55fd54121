"""`jit`: trace a function into a program once for each signature, and make each call one instruction."""

import functools
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tensorwire import tree
from tensorwire.autograd.functional import differentiating
from tensorwire.core.session import Session, current_session, home
from tensorwire.core.values import Remote
from tensorwire.functions.creation import to_tensor
from tensorwire.static.region import FixedFloat
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import grad_enabled, scope, setting
from tensorwire.tracing.call import NUMBERS, kind_of
from tensorwire.tracing.trace import FloatsRead, Trace, argument_names, name_of
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidTypeError, ProgramError, brief

log = logging.getLogger("tensorwire")
MAX_TRACES = 64  # signatures for each function; the one that was used longest ago makes room
_MAX_VARIANTS = 4  # of one signature, which differ in what the function captured
_WARN_AT_TRACE = 6
_ARRAYS = (np.ndarray, np.inexact, dtypes.bfloat16.type)  # a NumPy integer or bool is static, like a Python one
_P = ParamSpec("_P")
_R = TypeVar("_R")


def jit(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a function that gives the same results as `fn` with one instruction a call, and without waiting.

    Tensors, NumPy arrays and Python floats among the arguments, however nested, are inputs. Everything else is static:
    a new value, like a new shape or dtype, traces `fn` again. Tensors that it captures are read afresh at each call,
    and writes to them and to arguments take effect. Its Python side effects happen only while it is traced.
    """
    if not callable(fn):
        raise InvalidTypeError(f"jit takes a function, not a {type(fn).__name__}")
    traces: dict[tuple[Any, ...], list[Trace]] = {}
    fixed: dict[tree.Structure, set[int]] = {}  # the floats whose values the function needs while it is traced
    retracing = _Retracing(fn)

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
        uploaded = [n for n, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)]
        for n in uploaded:
            leaves[n] = to_tensor(leaves[n], near=first)
        while True:
            for n in fixed.get(structure, ()) if fixed else ():
                leaves[n] = FixedFloat(leaves[n]) if type(leaves[n]) is float else leaves[n]
            kinds = tuple([kind_of(x) if isinstance(x, Tensor) else _static_kind(x) for x in leaves])
            key = structure, kinds, session, guard, grad_enabled.get(), differentiating.get()
            try:
                variants = traces[key] = traces.pop(key, [])
            except TypeError:
                raise _unhashable(fn, structure, leaves) from None
            for trace in variants:
                if (sources := trace.sources(leaves)) is not None:
                    break
            else:
                for stale in [k for n, k in enumerate(list(traces)[::-1]) if k[2].closed or n >= MAX_TRACES]:
                    traces.pop(stale, None)
                variants[:] = [old for old in variants if old.outer.rebound() is None][: _MAX_VARIANTS - 1]
                try:
                    trace = Trace(fn, session, leaves, structure, uploaded)
                except FloatsRead as read:
                    if len(fixed) >= MAX_TRACES:
                        fixed.clear()
                    fixed[structure] = fixed.get(structure, set()) | read.positions
                    continue
                variants.insert(0, trace)
                sources = trace.sources(leaves)
                retracing.count(session, structure, kinds)
            break
        if obstacle := "what it captures has changed" if sources is None else trace.obstacle(arguments, sources):
            log.info("%s runs op by op, because %s", name_of(fn), obstacle)
            return fn(*args, **kwargs)
        assert sources is not None
        if first is None and home.get() is None:  # what it captures decides the session, as it does eagerly
            for source in sources:
                if source._value.owner is not session:
                    with setting(home, source._value.owner):
                        return call(*args, **kwargs)
        return trace(arguments, leaves, sources)

    return call


def _static_kind(x: Any) -> Any:
    """The type keeps 1 from True, and the text 0.0 from -0.0."""
    return type(x) if type(x) in NUMBERS else (FixedFloat, repr(x)) if type(x) is FixedFloat else (type(x), x)


def _unhashable(fn: Callable[..., Any], structure: tree.Structure, leaves: Sequence[Any]) -> InvalidTypeError:
    for name, leaf in zip(argument_names(fn, structure), leaves):
        try:
            hash(leaf)
        except TypeError:
            return InvalidTypeError(
                f"{name_of(fn)}: the argument {name} is static, so it must be hashable, and a {type(leaf).__name__} "
                "is not. Pass tensors in lists, tuples and dicts"
            )
    return InvalidTypeError(f"{name_of(fn)}: a static argument must be hashable")


class _Retracing:
    """Warns once about a function that keeps being traced in one session."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self._session, self._count = fn, "", 0
        self._last: dict[str, Any] = {}

    def count(self, session: Session, structure: tree.Structure, kinds: Sequence[Any]) -> None:
        self._session, self._count = session.id, self._count + 1 if session.id == self._session else 1
        old, new = self._last, dict(zip(argument_names(self._fn, structure), kinds))
        self._last = new if self._count < _WARN_AT_TRACE else {}
        if self._count != _WARN_AT_TRACE:
            return
        name = next((name for name in (*new, *old) if old.get(name) != new.get(name)), None)
        if name is None:
            reason = "a tensor that it captures was replaced, or changed its shape or dtype. Pass it as an argument"
        else:
            reads = isinstance(kind := new.get(name), tuple) and kind[0] is FixedFloat
            advice = "The function reads its value" if reads else "Pass what varies as a float or a tensor of one shape"
            reason = f"the argument {name} went from {_shown(old.get(name))} to {_shown(kind)}. {advice}"
        message = f"{name_of(self._fn)} has been traced {_WARN_AT_TRACE} times, the last because {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _shown(kind: Any) -> str:
    if not isinstance(kind, tuple):
        return "nothing" if kind is None else f"a {kind.__name__}"
    if isinstance(kind[0], type):
        return str(kind[1]) if kind[0] is FixedFloat else brief(kind[1])
    return f"{kind[0]}{' with a gradient' * (len(kind) > 1)}"
