"""The switch that sends NumPy's own functions on tensors to the server."""

import contextlib
import sys
from types import ModuleType
from typing import Any

import numpy as np

from tensorwire import interop
from tensorwire.tensor.base import Tensor
from tensorwire_shared.errors import InvalidTypeError


def is_dispatching() -> bool:
    return hasattr(Tensor, "__array_function__")


def dispatch(on: bool = True) -> contextlib.AbstractContextManager[Any]:
    """From now on, `numpy.median(x)` and the like run on the server for a tensor, and give tensors.

    It holds for the whole process or, used in a `with` statement, until that ends.
    """
    restoring = contextlib.ExitStack()
    restoring.callback(_switch, is_dispatching())
    _switch(on)
    return restoring


def _switch(on: bool) -> None:
    """Libraries look for the attribute itself, so while the switch is off it must not be there."""
    methods = {"function": _array_function, "ufunc": _array_ufunc, "namespace": _array_namespace}
    for protocol, method in methods.items():
        name = f"__array_{protocol}__"
        if on:
            setattr(Tensor, name, method)
        elif name in vars(Tensor):
            delattr(Tensor, name)


def _array_namespace(self: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    """xarray looks there for NumPy's names too."""
    return interop.namespace(api_version).numpy  # type: ignore[no-any-return]


def _ours(module: str, name: str) -> Any:
    namespace = vars(sys.modules.get(f"tensorwire.{module}", sys))
    return namespace[name] if name in namespace.get("__all__", ()) else None


def _array_function(self: Tensor, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call that has no counterpart, such as one that writes to a NumPy array, downloads as with the switch off."""
    if not all(issubclass(kind, Tensor | np.ndarray) for kind in types):
        return NotImplemented
    given = {key: value for key, value in kwargs.items() if value is not np._NoValue}
    if (ours := _ours(func.__module__, func.__name__)) is not None:
        with contextlib.suppress(InvalidTypeError):
            return ours(*args, **given)
    return getattr(func, "_implementation", func)(*args, **kwargs)


def _array_ufunc(self: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    ours = _ours("numpy", ufunc.__name__) if getattr(np, ufunc.__name__, None) is ufunc else None
    if ours is None or (method == "at" and not isinstance(inputs[0], Tensor)):
        return interop.array_ufunc(ufunc, method, inputs, options)
    if len(options.get("out", ())) == 1:
        (options["out"],) = options["out"]
    return getattr(ours, method)(*inputs, **options)
