"""What to say of a name that a namespace lacks."""

import difflib
import importlib
import sys
from collections.abc import Callable
from typing import Any

# NumPy's own serve for these. They are slow to import, so that waits until one is asked for.
_BORROWED = {
    "tensorwire.numpy": ("typing", "__version__"),
    "tensorwire.numpy.random": ("SeedSequence", "PCG64", "MT19937", "Philox", "SFC64"),
}
_INSTEAD = {
    **dict.fromkeys(("ma", "masked_array"), "use NaN and the nan* functions, or the argument where="),
    **dict.fromkeys(("matrix", "asmatrix", "bmat"), "use 2-D arrays and @"),
    **dict.fromkeys(("poly1d", "polynomial"), "use polyval, polyfit and the other poly* functions"),
    **dict.fromkeys(("longdouble", "clongdouble", "float128"), "the widest floats are float64"),
    **dict.fromkeys(("nditer", "frompyfunc"), "use whole-array operations, or tw.vmap"),
    **dict.fromkeys(("str_", "object_", "datetime64", "timedelta64"), "the server holds only numbers; use NumPy's own"),
    **{old: f"since NumPy 2 it is {new}" for old, new in (("NaN", "nan"), ("Inf", "inf"), ("float_", "float64"))},
    "as_strided": "use sliding_window_view or broadcast_to",
}


def missing_from(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of `tensorwire`, of `tensorwire.numpy`, or of a module in either."""
    path = module.removeprefix("tensorwire").removeprefix(".numpy")

    def missing(name: str) -> Any:
        if (module, name) == ("tensorwire", "numpy"):
            return importlib.import_module("tensorwire.numpy")
        if name in _BORROWED.get(module, ()):
            return getattr(importlib.import_module(f"numpy{path}"), name)
        message = f"module {module!r} has no attribute {name!r}"
        raise AttributeError(message if name.startswith("_") else message + _advice(module, path, name))

    return missing


def _advice(module: str, path: str, name: str) -> str:
    if name in importlib.import_module(f"tensorwire.numpy{path}").__all__:
        return f"; it follows the array API standard. After `import tensorwire.numpy as np`, write np{path}.{name}"
    if name in _INSTEAD:
        return f"; {_INSTEAD[name]}"
    if name in dir(importlib.import_module(f"numpy{path}")):
        given = "" if path == ".random" else " on x.get(), which downloads,"
        return f"; the server has no such thing, so call NumPy's own{given} and pass the result to asarray"
    close = difflib.get_close_matches(name, vars(sys.modules[module]).get("__all__", ()), 1)
    return f"; did you mean {close[0]}?" if close else ""
