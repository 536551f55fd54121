"""numpy.testing, whose assertions here download the arrays that they compare."""

import functools
import importlib
from typing import Any

from tensorwire.tensor.base import Tensor, is_scalar


def _downloaded(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.numpy()[()] if is_scalar(value) else value.numpy()
    if isinstance(value, dict):
        return {key: _downloaded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_downloaded, value))
    return value


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = getattr(importlib.import_module("numpy.testing"), name)  # which is slow to import
    if not name.startswith("assert_") or not any(word in name for word in ("equal", "close", "array")):
        return found
    return functools.wraps(found)(lambda *args, **kwargs: found(*_downloaded(args), **_downloaded(kwargs)))
