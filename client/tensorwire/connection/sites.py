"""The user's line behind an op. It is kept as a code object and an offset, since a line number is slow to find."""

import os
import sys
from types import CodeType
from typing import TypeAlias

Site: TypeAlias = tuple[int, CodeType, int]  # the id of the op's result, and where it was issued

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def site_of(id: int, skip: int = 1) -> Site:
    """`skip` is how many frames are known to be Tensorwire's own."""
    frame = sys._getframe(skip)
    while frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_back is not None:
        frame = frame.f_back
    return id, frame.f_code, frame.f_lasti


def describe_site(site: Site) -> str:
    _, code, offset = site
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"
