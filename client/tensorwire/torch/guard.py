"""The device's guard. PyTorch asks it for its type in destructors, where an exception would end the process.

It looks the method up, handles signals, and calls it. So a Ctrl-C that comes then is sent again. A hook's error that
is on its way out would fail any call, so it is taken here, and raised when the backward pass has ended.
"""

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` is slow
import _thread
import ctypes
import functools
import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

_TYPE = torch._C._autograd.DeviceType.PrivateUse1
_raise_what_is_pending = ctypes.pythonapi.PyErr_Occurred  # ctypes looks for an error after each such call
_taken: list[BaseException] = []
_thread_state = threading.local()


def _interrupt(number: int, frame: FrameType | None) -> None:
    running = {each.f_code for each, _ in traceback.walk_stack(frame)}
    if not getattr(_thread_state, "is_asked", False) and running.isdisjoint(_UNINTERRUPTED):
        raise KeyboardInterrupt
    _thread.start_new_thread(_interrupt_soon, ())  # `Thread.start` would wait for it, and be interrupted itself


def _interrupt_soon() -> None:
    time.sleep(0.001)
    _thread.interrupt_main()


def _answer() -> Any:
    _thread_state.is_asked = False
    return _TYPE


class Guard(torch._C._acc.DeviceGuard):
    @property
    def type_(self) -> Callable[[], Any]:
        try:
            _raise_what_is_pending()
        except BaseException as error:
            _taken.append(error)
        _thread_state.is_asked = True
        # A notebook restores the default before each cell.
        is_default = _signal.getsignal(_signal.SIGINT) is signal.default_int_handler
        if is_default and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, _interrupt)
        return _answer


_UNINTERRUPTED = vars(Guard)["type_"].fget.__code__, _answer.__code__


def raising_what_was_taken(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_backward(*args, **kwargs)
        except Exception:
            if not _taken:
                raise
        raise _taken.pop()

    return run
