"""Errors that name the function which the user called, where several functions share an op."""

import functools
from collections.abc import Callable
from typing import ParamSpec

from tensorwire.tensor.base import Tensor
from tensorwire_shared.errors import TensorwireError

_P = ParamSpec("_P")


def stands_for(*ops: str) -> Callable[[Callable[_P, Tensor]], Callable[_P, Tensor]]:
    """Put the decorated function's name in place of these ops' at the start of an error."""

    def decorate(function: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> Tensor:
            try:
                return function(*args, **kwargs)
            except TensorwireError as error:
                name, _, reason = str(error).partition(": ")
                if name in ops:
                    error.args = (f"{function.__name__}: {reason}",)
                raise

        return call

    return decorate
