"""Runs NumPy's own tests of its library functions, from the installed wheel, with tensorwire.numpy in NumPy's place.

It prints how many pass and why the others fail, and exits with 1 if under 85% of those that use only our dtypes pass.
Further arguments go to pytest. With --list it names each failure.
"""

import ast
import collections
import functools
import importlib
import inspect
import re
import sys
import tempfile
import types
from pathlib import Path

import numpy
import pytest

import tensorwire as tw
import tensorwire.numpy

SUITES = ["function_base", "nanfunctions", "histograms", "shape_base", "arraysetops", "twodim_base", "index_tricks"]
LEAST_SHARE = 0.85
FOREIGN = "uses a dtype that the server lacks"
FOREIGN_NAMES = "c?longdouble|float128|complex256|object_|str_|bytes_|void|datetime64|timedelta64|rec|recarray|dtypes"
CAUSES = {  # by the first pattern that the error, or else the test's source, matches
    FOREIGN: rf"dtype .* is not supported|attribute '({FOREIGN_NAMES})'|holds one number|too large for any dtype",
    "needs masked arrays, matrices or a subclass": r"attribute '(ma|matrix|view)'|masked array|\(np.ndarray\)|\bma\.",
    "looks at memory": r"attribute '(flags|strides|base|shares_memory|may_share_memory|setflags)'",
    "needs a name or an attribute that is missing": r"has no attribute",
    "expects a warning": r"DID NOT WARN|No warning raised|does not report floating-point",
    "expects an error, or another error or wording": r"DID NOT RAISE|not raised|pattern did not match|does not match",
}


class StandIn(types.ModuleType):
    """While the tests are collected, NumPy fills in for what their modules and classes set up and we cannot."""

    is_collecting = True

    def __getattr__(self, name):
        ours = importlib.import_module(f"tensorwire.{self.__name__}")
        if not self.is_collecting:
            return getattr(ours, name)
        theirs = getattr(importlib.import_module(self.__name__), name)
        if name not in ours.__all__:
            return theirs
        return (
            _or_else(getattr(ours, name), theirs)
            if name in ("array", "zeros", "ones", "arange")
            else getattr(ours, name)
        )


def _or_else(ours, theirs):
    @functools.wraps(ours)
    def create(*args, **kwargs):
        try:
            return ours(*args, **kwargs)
        except tw.InvalidTypeError:
            if not StandIn.is_collecting:
                raise
            return theirs(*args, **kwargs)

    return create


class Imports(ast.NodeTransformer):
    """Whatever tensorwire.numpy has comes from it, however private the module that a test imports it from."""

    def visit_Import(self, node):
        return ast.parse("from stand_in import np").body if ast.unparse(node) == "import numpy as np" else node

    def visit_ImportFrom(self, node):
        module, lines = node.module or "", []
        for alias in node.names:
            is_library = module == "numpy" or module.startswith(("numpy.lib", "numpy._core.numeric"))
            source = "stand_in" if is_library and alias.name in tensorwire.numpy.__all__ else module
            source = f"tensorwire.{module}" if module in ("numpy.testing", "numpy.random") else source
            lines += ast.parse(f"from {source} import {ast.unparse(alias)}").body
        return lines


class Tally:
    def __init__(self):
        self.outcomes, self.patches = {}, pytest.MonkeyPatch()

    def pytest_collection(self):
        self.patches.setattr(tw.Tensor, "astype", _or_else(tw.Tensor.astype, lambda x, to: x.numpy().astype(to)))
        self.patches.setattr(tw.Tensor, "setflags", lambda x, write: None, raising=False)

    def pytest_collection_finish(self):
        StandIn.is_collecting = False
        self.patches.undo()

    def pytest_runtest_makereport(self, item, call):
        if call.excinfo is None:
            if call.when == "call":
                self.outcomes[item.nodeid] = "passes", ""
        elif not call.excinfo.errisinstance(pytest.skip.Exception) and not item.get_closest_marker("xfail"):
            error, texts = call.excinfo.value, []
            while error is not None:
                texts.append(f"{type(error).__name__}: {error}")
                error = error.__context__
            tried = "\n".join(texts), inspect.getsource(item.function)
            causes = (cause for text in tried for cause, pattern in CAUSES.items() if re.search(pattern, text))
            self.outcomes[item.nodeid] = next(causes, "differs in another way"), " ".join(texts[0].split())


def main(arguments):
    stand_in = sys.modules["stand_in"] = StandIn("numpy")
    stand_in.np, tally = stand_in, Tally()
    tensorwire.numpy.conventions.is_text = lambda data: False  # or NumPy itself would pass some of the tests
    with tempfile.TemporaryDirectory() as folder, tw.connect():
        for name in SUITES:
            source = (Path(numpy.__file__).parent / "lib" / "tests" / f"test_{name}.py").read_text()
            Path(folder, f"test_{name}.py").write_text(ast.unparse(Imports().visit(ast.parse(source))))
        Path(folder, "pytest.ini").write_text("[pytest]\nmarkers =\n    slow\n    thread_unsafe\n")
        options = [
            "-q",
            "--tb=no",
            "-rE",
            "--disable-warnings",
            "-p",
            "no:cacheprovider",
            *(a for a in arguments if a != "--list"),
        ]
        status = pytest.main([folder, *options], plugins=[tally])
    for test, (cause, error) in tally.outcomes.items():
        if "--list" in arguments and cause not in ("passes", FOREIGN):
            print(f"{test}: {error[:200]}")
    counts = collections.Counter(cause for cause, _ in tally.outcomes.values())
    for cause, count in counts.most_common():
        print(f"{count:>6}  {cause}")
    ours = counts.total() - counts[FOREIGN]
    share = counts["passes"] / max(ours, 1)
    print(f"{share:.1%} of the {ours} tests that use only our dtypes pass, with NumPy {numpy.__version__}")
    return int(status not in (0, 1) or share < LEAST_SHARE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
