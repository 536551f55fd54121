"""For a worker to import: ops that misbehave as a native library may, each on a small tensor."""

import ctypes
import itertools
import time

import numpy as np

from tensorwire_server.backends.reference.table import kernel


@kernel("tan")
def crash(k, x):
    ctypes.string_at(0)


@kernel("sinh")
def freeze(k, x):
    """It never returns, and never lets go of the interpreter lock."""
    any(itertools.repeat(False))


@kernel("cosh")
def hang(k, x):
    time.sleep(1e6)


@kernel("atanh")
def underestimate(k, x):
    """It touches as many MiB as its operand says, and has reserved none."""
    return x * 0 + np.ones(int(x) << 20, np.uint8).max()
