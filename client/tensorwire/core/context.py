"""Setting a context variable for a `with` block, so that Ctrl-C cannot leave it set."""

import contextlib
import functools
import io
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class Setting(io.IOBase, contextlib.ContextDecorator, Generic[_T]):
    """Python delivers a signal on entering any function that is written in Python, even `__exit__`.

    This inherits IOBase's instead, which is written in C and only calls `close`.
    """

    closed = True  # so that IOBase's finalizer leaves it alone

    def __init__(
        self, variable: ContextVar[_T], change: Callable[[_T], _T], gives: Callable[[], Any] = lambda: None
    ) -> None:
        """`change` makes the new value from the old, and `gives` what `as` binds."""
        self._variable, self._change, self._gives = variable, change, gives

    def __enter__(self) -> Any:
        if "close" in self.__dict__:
            raise RuntimeError("this context has been entered before; make a new one for each with statement")
        variable = self._variable
        old = variable.get()
        self.close = functools.partial(variable.reset, variable.set(old))  # type: ignore[method-assign]
        try:
            variable.set(self._change(old))
            return self._gives()
        except BaseException:
            self.close()
            raise

    def _recreate_cm(self) -> "Setting[_T]":
        return Setting(self._variable, self._change, self._gives)


def setting(variable: ContextVar[_T], value: _T) -> Setting[_T]:
    return Setting(variable, lambda old: value)
