"""Programs that some tests drive, and that pip cannot install."""

import os
import shutil

import pytest

REQUIRED = False  # from pytest's --require-programs


def program(name):
    """Its path. Without it the test is skipped, or fails where every program is required."""
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))  # where Debian puts nginx
    if path is None:
        (pytest.fail if REQUIRED else pytest.skip)(f"needs {name}")
    return path
