"""Runs tests and servers on the null CUDA runtime, which needs a process of its own."""

import collections
import contextlib
import functools
import importlib
import importlib.util
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import null_cuda
import pytest

from outside import program
from servers import serve

needs_null_cuda = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="CuPy has no wheel for this platform")
_FOLDER = tempfile.TemporaryDirectory()
runtime = driver = None  # in the child


class Events:
    """What the device was asked for since `read` was last called."""

    def __init__(self, path):
        self.path, self.position = Path(path), 0
        self.path.touch()
        self.read()

    def read(self):
        """The words of each event, by its kind."""
        with self.path.open() as file:
            file.seek(self.position)
            lines, self.position = file.read().splitlines(), file.tell()
        events = collections.defaultdict(list)
        for kind, *words in map(str.split, lines):
            events[kind].append(words)
        return events


def variables(log, devices="90"):
    for name in "gcc", "g++", "nm":
        program(name)
    return {"NULL_CUDA_LOG": str(log), "NULL_CUDA_DEVICES": devices, "CUPY_CACHE_DIR": _FOLDER.name}


@contextlib.contextmanager
def null_server(*flags, places="gpu:0,cpu", devices="90"):
    with tempfile.NamedTemporaryFile() as log:
        prelude, environment = "import null_cuda; null_cuda.install()", variables(log.name, devices)
        with serve(*flags, places=places, in_workers=prelude, env=environment) as server:
            yield server, Events(log.name)


def events():
    """For a test in the child."""
    return Events(os.environ["NULL_CUDA_LOG"])


def _install(environment):
    global runtime, driver
    os.environ.update(environment)
    runtime, driver = null_cuda.install()


def _call(module, name, arguments):
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except pytest.fail.Exception as failure:  # it cannot be pickled
        raise AssertionError(str(failure)) from None


@functools.cache
def _child():
    environment = variables(Path(_FOLDER.name) / "log", "90,90")
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _install, (environment,))


def on_null_cuda(test):
    """The test's body runs in a child that all such tests share. Its arguments must be picklable."""

    @functools.wraps(test)
    def in_child(**arguments):
        _child().submit(_call, Path(test.__code__.co_filename).stem, test.__name__, arguments).result()

    return needs_null_cuda(in_child)
