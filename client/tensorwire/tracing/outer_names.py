"""The names through which a function reaches tensors from outside it: variables, attributes and items.

A trace holds the tensors that it captured, and would not notice `self.w = self.w - step` by itself. The search looks
at data only, calls none of the user's code, and is bounded. jit warns about a tensor that it finds no name for.
"""

import contextlib
import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tensorwire.connection.sites import is_library
from tensorwire.core.session import Session
from tensorwire.core.streams import Stream
from tensorwire.static.region import Upload
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import host_array
from tensorwire.tensor.foreign import from_torch, is_pandas, is_torch
from tensorwire.tensor.views import root_of
from tensorwire_shared.errors import TensorwireError
from tensorwire_shared.limits import MIB

_MAX_NAMES = 20_000
_MAX_ITEMS = 2_000  # of one container, so that a data set does not use up the search
_MAX_COMPARED_BYTES = MIB
_ATOMS = {int, float, complex, bool, str, bytes, type(None)}
_MISSING = object()


class _Name(NamedTuple):
    text: str
    holder: Any  # a dict, a list, a closure's cell or an object with slots; None if it cannot be rebound
    key: Any  # for a slot, its descriptor
    value: Any
    parent: "_Name | None"

    def current(self) -> Any:
        try:
            if type(self.holder) is CellType:
                return self.holder.cell_contents
            if type(self.key) is MemberDescriptorType:
                return self.key.__get__(self.holder)
            return self.holder[self.key]
        except (LookupError, ValueError, AttributeError):
            return _MISSING

    def restore(self) -> None:
        if type(self.holder) is CellType:
            self.holder.cell_contents = self.value
        elif type(self.key) is MemberDescriptorType:
            self.key.__set__(self.holder, self.value)
        elif self.current() is not _MISSING:
            self.holder[self.key] = self.value


def _bound(text: str, holder: Any, key: Any, parent: _Name) -> _Name:
    name = _Name(text, holder, key, None, parent)
    return name._replace(value=name.current())


def _words(code: CodeType) -> set[str]:
    """The globals and attributes that the code names."""
    return set(code.co_names).union(*(_words(inner) for inner in code.co_consts if type(inner) is CodeType))


def _is_users(module: Any) -> bool:
    if type(module) is not ModuleType:
        return False
    file = vars(module).get("__file__")
    return module.__name__ not in sys.builtin_module_names if file is None else not is_library(file)


def _in_function(name: _Name) -> Iterator[_Name]:
    fn, words = name.value, _words(name.value.__code__)
    found = [_bound(key, cell, None, name) for key, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ())]
    found += [_bound(key, fn.__globals__, key, name) for key in sorted(words & fn.__globals__.keys())]
    found.append(_Name("defaults", None, None, (fn.__defaults__, fn.__kwdefaults__), name))
    modules = set()
    for inner in found:
        if _is_users(inner.value) and inner.value not in modules:
            modules.add(inner.value)
            attributes = vars(inner.value)
            found += [
                _bound(f"{inner.text}.{key}", attributes, key, inner) for key in sorted(words & attributes.keys())
            ]
        yield inner


def _in_object(name: _Name) -> Iterator[_Name]:
    value, kind = name.value, type(name.value)
    if kind.__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__")
        yield from (_Name(f"{name.text}.{key}", attributes, key, item, name) for key, item in list(attributes.items()))
    for base in kind.__mro__:
        if _is_users(sys.modules.get(base.__module__)):
            for key, item in list(vars(base).items()):
                if type(item) is MemberDescriptorType:
                    yield _bound(f"{name.text}.{key}", value, item, name)
                elif type(item) is FunctionType:  # a method has globals of its own
                    yield _Name(key, None, None, item, name)


def _inside(name: _Name) -> Iterator[_Name]:
    text, value, kind = name.text, name.value, type(name.value)
    if kind is MethodType:
        yield _Name("self", None, None, value.__self__, name)
        yield _Name(text, None, None, value.__func__, name)
    elif kind is functools.partial:
        yield from (_Name(text, None, None, part, name) for part in (value.func, value.args, value.keywords))
    elif kind is FunctionType and value.__globals__.get("__name__", "").startswith("tensorwire."):
        yield _Name(text, None, None, vars(value).get("__wrapped__"), name)
    elif kind is FunctionType:
        yield from _in_function(name)
    elif issubclass(kind, dict):
        for key, item in list(itertools.islice(dict.items(value), _MAX_ITEMS)):
            if type(item) not in _ATOMS and isinstance(key, str | int | tuple):
                yield _Name(f"{text}[{key!r}]", value, key, item, name)
    elif issubclass(kind, list | tuple | deque):
        for key, item in enumerate(list(itertools.islice(value, _MAX_ITEMS))):
            if type(item) not in _ATOMS:
                yield _Name(f"{text}[{key}]", None if issubclass(kind, tuple) else value, key, item, name)
    elif not issubclass(kind, type | ModuleType | Session):
        yield from _in_object(name)


def _search(roots: Mapping[str, Any]) -> list[_Name]:
    """The names of tensors, of random streams and of other libraries' arrays, nearest first."""
    queue = deque(_Name(text, None, None, value, None) for text, value in roots.items())
    found, seen, budget = [], {}, _MAX_NAMES
    while queue and budget:
        name, budget = queue.popleft(), budget - 1
        if hasattr(type(name.value), "__dlpack__") or is_pandas(name.value) or type(name.value) is Stream:
            found.append(name)
        elif id(name.value) not in seen:
            seen[id(name.value)] = name.value
            with contextlib.suppress(AttributeError):  # an extension type that hides its attributes
                queue.extend(inner for inner in _inside(name) if type(inner.value) not in _ATOMS)
    return found


def _memory_of(value: Any) -> Any:
    """The host memory of another library's array, if it has any that can be seen without a copy."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if is_torch(value):
            return from_torch(value) if value.is_cpu else None
        return None if is_pandas(value) else np.asarray(value)
    return None


def _uploads_from(value: Any, uploaded: Sequence[Upload]) -> list[Upload]:
    """Those of the value itself and of its views, each once."""
    memory, found = _memory_of(value), {}
    for upload in uploaded:
        if upload.origin is value or (memory is not None and np.may_share_memory(upload.array, memory)):
            found[id(upload.origin)] = upload
    return list(found.values())


def _contents_of(origin: Any) -> Hashable:
    try:
        array = host_array(origin)
    except TensorwireError:  # tracing again will say what is wrong with it
        return None
    return array.shape, array.dtype, array.tobytes()


def _identity(value: Any) -> int:
    return id(root_of(value) if isinstance(value, Tensor) else value)


class OuterNames:
    """Made before a trace, from the function and its static arguments."""

    def __init__(self, fn: Callable[..., Any], statics: Mapping[str, Any]) -> None:
        self._roots = {**statics, "": fn}
        self._watch(_search(self._roots))
        self._contents: list[tuple[Any, Hashable]] = []
        self._lengths: list[int] = []  # of the containers on the way, since one more item may be one more layer
        self.frozen: list[str] = []  # the arrays that are too large to compare at each call

    def _watch(self, names: list[_Name]) -> None:
        self._names, steps = names, {}
        for name in names:
            step: _Name | None = name
            while step is not None and id(step) not in steps:
                steps[id(step)], step = step, step.parent
        self._steps = [step for step in steps.values() if step.holder is not None]
        self._containers = [step.value for step in steps.values() if issubclass(type(step.value), list | dict | deque)]

    def keep(self, captured: Collection[Any]) -> None:
        """Forget all but the names of the tensors and streams with these ids."""
        self._watch([name for name in self._names if _identity(name.value) in captured])
        self._reached = {_identity(name.value) for name in self._names}

    def reaches(self, root: Tensor) -> bool:
        return id(root) in self._reached

    def watch_arrays(self, uploaded: Sequence[Upload]) -> None:
        """Also watch the names of these host arrays, of which the trace holds copies, and what is in them."""
        names, room = [], _MAX_COMPARED_BYTES
        for name in _search(self._roots) if uploaded else ():
            parts = [] if isinstance(name.value, Tensor | Stream) else _uploads_from(name.value, uploaded)
            if parts:
                names.append(name)
            for origin, array in parts:
                if array.nbytes <= room:
                    room -= array.nbytes
                    self._contents.append((origin, _contents_of(origin)))
                elif array.flags.writeable or is_pandas(origin):  # pandas lends its memory read-only
                    self.frozen.append(name.text.removeprefix("."))
        self._watch(self._names + names)
        self._lengths = list(map(len, self._containers))

    def is_current(self) -> bool:
        for origin, before in self._contents:
            if _contents_of(origin) != before:
                return False
        return self.rebound() is None and list(map(len, self._containers)) == self._lengths

    def rebound(self) -> str | None:
        """A name that now stands for another tensor, if there is one."""
        for step in self._steps:
            if step.current() is not step.value:
                break
        else:
            return None
        # A new container of the same tensors changes nothing.
        now = {(name.text, id(name.value)): name for name in _search(self._roots)}
        for name in self._names:
            if (name.text, id(name.value)) not in now:
                return name.text.removeprefix(".")
        self._watch([now[name.text, id(name.value)] for name in self._names])
        return None

    def restore(self) -> None:
        for step in self._steps:
            step.restore()
