"""The user's line behind an op. It is kept as a code object and an offset, since a line number is slow to find."""

import functools
import os
import site
import sys
import sysconfig
import traceback
import warnings
from types import CodeType
from typing import TypeAlias

Site: TypeAlias = tuple[int, CodeType, int]  # the id of the op's result, and where it was issued

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_passed_over: tuple[str, ...] = (_PACKAGE,)


def pass_over(folder: str) -> None:
    """Name no line in a library that stands between the user and Tensorwire."""
    global _passed_over
    _passed_over += (folder + os.sep,)


def site_of(id: int, skip: int = 1) -> Site:
    """`skip` is how many frames are known to be Tensorwire's own."""
    try:
        frame = sys._getframe(skip)
    except ValueError:  # a thread of PyTorch's has no frame but the kernel's
        frame = sys._getframe()
    while frame.f_code.co_filename.startswith(_passed_over) and frame.f_back is not None:
        frame = frame.f_back
    return id, frame.f_code, frame.f_lasti


def is_called_from_inside() -> bool:
    """Whether the function that asks was called by Tensorwire's own code."""
    return sys._getframe(2).f_code.co_filename.startswith(_PACKAGE)


def describe_line(code: CodeType, offset: int) -> str:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return "<frozen ", _PACKAGE, *(folder + os.sep for folder in folders)


def is_library(filename: str) -> bool:
    """Whether a file is Python's, Tensorwire's or an installed package's, and so not the user's to change."""
    return filename.startswith(_library_folders())


def _is_users(filename: str) -> bool:
    """The script that launches an installed program is not."""
    return not is_library(filename) and os.path.dirname(filename) != sysconfig.get_path("scripts")


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the user's innermost line or, if the whole program is installed, the innermost outside Tensorwire."""
    filenames = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    outside = [level for level, name in enumerate(filenames, 1) if not name.startswith(_PACKAGE)]
    users = [level for level in outside if _is_users(filenames[level - 1])]
    warnings.warn(message, category, stacklevel=min(users or outside, default=1))
