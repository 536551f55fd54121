"""A call's signature: all that a trace may depend on in its arguments. Two calls with one signature share a trace."""

import enum
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorwire import tree
from tensorwire.static.numbers import FixedFloat
from tensorwire.tensor.base import Tensor, is_scalar
from tensorwire.tensor.tape import Leaf, is_guarded_leaf, node_of
from tensorwire.tensor.views import root_of
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidTypeError, brief
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import WEAK, Spec

NUMBERS = (float, complex)  # run-time inputs; any other Python value is static
_EXACT = (int, str, bytes, type(None), enum.Enum, np.dtype, np.integer, np.bool_, types.BuiltinFunctionType)
_MAX_DEPTH = 12


class Tracked(NamedTuple):
    """The kind of a tensor that needs a gradient."""

    spec: Spec
    is_leaf: bool
    guarded: bool  # against writes

    def __str__(self) -> str:
        return f"{self.spec} with a gradient"


class OfNumpy(NamedTuple):
    """The kind of a tensor that comes from tensorwire.numpy."""

    kind: Hashable
    is_scalar: bool

    def __str__(self) -> str:
        return f"{self.kind} from tensorwire.numpy"


def kind_of(x: Any) -> Hashable:
    """What a trace depends on in one argument."""
    if isinstance(x, Tensor):
        found: Hashable = x._value.spec
        if x._edge is not None:
            found = Tracked(x._value.spec, isinstance(node_of(x), Leaf), is_guarded_leaf(root_of(x)))
        return OfNumpy(found, is_scalar(x)) if x._manner else found
    kind: Any = type(x)
    if kind in NUMBERS:
        return WEAK[kind]
    if kind in (int, bool, str):
        return kind, x
    hash(x)  # what cannot be hashed can change, and so cannot be static
    return _fingerprint(x, 0)


def grad_kind(x: Tensor) -> Hashable:
    parts, structure = tree.flatten(x.grad)
    return structure, *map(kind_of, parts)


@functools.lru_cache(1024)
def is_array_type(kind: type) -> bool:
    """Whether it is host data that is uploaded at each call. A NumPy integer or bool is static, like a Python one."""
    if issubclass(kind, np.generic):
        return issubclass(kind, np.inexact | dtypes.bfloat16.type)
    return not issubclass(kind, Tensor | Scalar) and (hasattr(kind, "__array__") or hasattr(kind, "__dlpack__"))


class _Same:
    """Equal only for the very same object."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _fingerprint(x: Any, depth: int) -> Hashable:
    """Equal only for values that behave alike. `==` joins 2 and 2.0, or 0.0 and -0.0, at any depth."""
    kind: Any = type(x)
    if isinstance(x, _EXACT) or kind.__eq__ is object.__eq__:
        return kind, x
    if isinstance(x, float | complex):
        return kind, repr(complex(x))
    if isinstance(x, Tensor) or depth > _MAX_DEPTH:
        return _Same(x)
    if kind is types.MethodType:
        parts = [x.__func__, x.__self__]
    elif kind in (tuple, list, frozenset, set) or isinstance(x, Iterator):
        parts = list(x)
    elif kind is dict:
        parts = list(x.items())
    else:
        try:  # what pickle would store of it
            state = x.__reduce_ex__(4)
        except TypeError:
            return _Same(x)
        parts = [state] if isinstance(state, str) else [*state[1:3], *(list(rest or ()) for rest in state[3:5])]
    return kind, *[_fingerprint(part, depth + 1) for part in parts]


def odd_keys(structure: tree.Structure) -> list[Hashable]:
    """The dicts' keys that are not plain text. The structure itself takes 1, 1.0 and True for the same."""
    if structure is None:
        return []
    kind, keys, children = structure
    own = [_fingerprint(key, 0) for key in keys if type(key) is not str] if issubclass(kind, dict) else []
    return own + [key for child in children if child is not None for key in odd_keys(child)]


def name_of(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def argument_names(fn: Callable[..., Any], structure: tree.Structure) -> list[str]:
    """What to call each leaf of `(args, kwargs)`, such as `params['w']`."""
    try:
        positional = [p.name for p in inspect.signature(fn).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except ValueError:  # a built-in
        positional = []
    names = []
    for by_keyword, name, *keys in tree.paths(structure):
        if not by_keyword:
            name = positional[name] if name < len(positional) else f"number {name}"
        names.append(name + "".join(f"[{key!r}]" for key in keys))
    return names


def unhashable(fn: Callable[..., Any], structure: tree.Structure, leaves: Sequence[Any]) -> InvalidTypeError:
    for name, leaf in zip(argument_names(fn, structure), leaves):
        try:
            hash(leaf)
        except TypeError:
            return InvalidTypeError(
                f"{name_of(fn)}: the argument {name} is static, so it must be hashable, and a {type(leaf).__name__} "
                "is not. Pass tensors in lists, tuples and dicts"
            )
    return InvalidTypeError(f"{name_of(fn)}: a static argument must be hashable")


class Shown(NamedTuple):
    """An argument as a warning names it."""

    kind: Hashable
    text: str
    is_read: bool = False


def shown(x: Any) -> Shown:
    kind = kind_of(x)
    if isinstance(x, Tensor):
        return Shown(kind, str(kind))
    if type(x) in NUMBERS:
        return Shown(kind, f"a {kind}")
    return Shown(kind, brief(x), type(x) is FixedFloat)
