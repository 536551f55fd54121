"""The names through which a function reaches tensors from outside it: variables, attributes and items.

A trace holds the tensors that it captured, and would not notice `self.w = self.w - step` by itself. The search looks
at data only, calls none of the user's code, and is bounded, so a tensor may be captured by a name that it misses.
"""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from tensorwire.core.session import Session
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.views import root_of

_MAX_NAMES = 20_000
_MAX_ITEMS = 2_000  # of one container, so that a data set does not use up the search
_MISSING = object()


class _Name(NamedTuple):
    text: str
    holder: Any  # a dict, a list or a closure's cell; None if it cannot be rebound
    key: Any
    value: Any
    parent: "_Name | None"

    def current(self) -> Any:
        try:
            return self.holder.cell_contents if type(self.holder) is CellType else self.holder[self.key]
        except (LookupError, ValueError):
            return _MISSING


def _globals_used(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_globals_used(inner) for inner in code.co_consts if type(inner) is CodeType))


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
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            found = _Name(key, cell, None, None, name)
            yield found._replace(value=found.current())
        for key in sorted(_globals_used(value.__code__) & value.__globals__.keys()):
            yield _Name(key, value.__globals__, key, value.__globals__[key], name)
    elif issubclass(kind, dict):
        for key, item in list(itertools.islice(dict.items(value), _MAX_ITEMS)):
            if isinstance(key, str | int):
                yield _Name(f"{text}[{key!r}]", value, key, item, name)
    elif issubclass(kind, list | tuple):
        for key, item in enumerate(value[:_MAX_ITEMS]):
            yield _Name(f"{text}[{key}]", value if issubclass(kind, list) else None, key, item, name)
    elif kind.__dictoffset__ and not issubclass(kind, type | ModuleType | Session):
        attributes = object.__getattribute__(value, "__dict__")
        yield from (_Name(f"{text}.{key}", attributes, key, item, name) for key, item in list(attributes.items()))


def _tensor_names(roots: Mapping[str, Any]) -> list[_Name]:
    queue = deque(_Name(text, None, None, value, None) for text, value in roots.items())
    found, seen, budget = [], set(), _MAX_NAMES
    while queue and budget:
        name, budget = queue.popleft(), budget - 1
        if issubclass(type(name.value), Tensor):
            found.append(name)
        elif id(name.value) not in seen:
            seen.add(id(name.value))
            with contextlib.suppress(AttributeError):  # an extension type that hides its attributes
                queue.extend(_inside(name))
    return found


class OuterNames:
    """Made before a trace, from the function and its static arguments."""

    def __init__(self, fn: Callable[..., Any], statics: Mapping[str, Any]) -> None:
        self._roots = {**statics, "": fn}
        self._watch(_tensor_names(self._roots))

    def _watch(self, names: list[_Name]) -> None:
        self._names, steps = names, {}
        for name in names:
            step: _Name | None = name
            while step is not None and id(step) not in steps:
                steps[id(step)], step = step, step.parent
        self._steps = [step for step in steps.values() if step.holder is not None]

    def keep(self, captured: Collection[Any]) -> None:
        """Forget all but the names of the tensors with these ids."""
        self._watch([name for name in self._names if id(root_of(name.value)) in captured])

    def rebound(self) -> str | None:
        """A name that now stands for another tensor, if there is one."""
        for step in self._steps:
            if step.current() is not step.value:
                break
        else:
            return None
        # A new container of the same tensors changes nothing.
        now = {(name.text, id(name.value)): name for name in _tensor_names(self._roots)}
        for name in self._names:
            if (name.text, id(name.value)) not in now:
                return name.text.removeprefix(".")
        self._watch([now[name.text, id(name.value)] for name in self._names])
        return None

    def restore(self) -> None:
        for step in self._steps:
            if type(step.holder) is CellType:
                step.holder.cell_contents = step.value
            elif step.current() is not _MISSING:
                step.holder[step.key] = step.value
