"""Finds what source code asks of CuPy, and checks it against the installed wheel. Nothing here needs a GPU."""

import ast
import contextlib
import functools
import inspect
import re
from pathlib import Path

import cupy
import cupyx
import cupyx.scipy.special
import numpy as np

from tensorwire_server.backends.cuda import backend as gpu
from tensorwire_shared.errors import UnavailableError
from tensorwire_shared.registry import OPS

with contextlib.suppress(UnavailableError):
    gpu.count_gpus()  # binds the back end's own reference to CuPy

XP = gpu.array_namespace()
ROOTS = {
    "xp": XP,
    "cupy": cupy,
    "cupyx": cupyx,
    "special": cupyx.scipy.special,
    "_device": cupy.cuda.Device,
    "_stream": cupy.cuda.Stream,
    "flags": cupy._core.flags.Flags,
}
CLASSES = [cupy.ndarray, cupy.cuda.Stream, cupy.cuda.Event, cupy.cuda.Device, cupy.cuda.MemoryPointer]
CLASSES += [cupy.cuda.MemoryPool, cupy.cuda.PinnedMemoryPool]
PYTORCH = {"torch", "_torch", "tensor", "storage"}  # receivers that are not CuPy's
UFUNC_KEYWORDS = {"out", "dtype", "casting"}
_PYTHON_METHODS = {name for kind in (dict, list, set, str, bytes) for name in dir(kind)}


def signature_of(function):
    """Compiled functions carry their signature on the first line of the docstring."""
    if not inspect.isclass(function):
        with contextlib.suppress(TypeError, ValueError):
            return inspect.signature(function)
    found = re.match(r"\s*[\w.]+\((.*?)\)(?: -> [^\n]*)?(?:\n|$)", function.__doc__ or "")
    if not found:
        return inspect.signature(function)
    parameters = []
    for text in filter(None, re.sub(r"\([^()]*\)|\[[^][]*\]", "", found[1]).split(", ")):
        name, default, _ = text.partition("=")
        parameters.append(name.partition(":")[0].split()[-1] + ("=None" if default else ""))
    return inspect.signature(eval(f"lambda {', '.join(parameters)}: None"))


def check_call(function, count, keywords, complete=True):
    """Raise TypeError unless `function` takes `count` positional arguments and these keywords."""
    if isinstance(function, cupy.ufunc):
        if set(keywords) - UFUNC_KEYWORDS or count > function.nargs or (complete and count < function.nin):
            raise TypeError(f"the ufunc takes {function.nin} operands and only {sorted(UFUNC_KEYWORDS)}")
        return
    signature = signature_of(function)
    count += next(iter(signature.parameters), None) == "self"
    (signature.bind if complete else signature.bind_partial)(*[None] * count, **dict.fromkeys(keywords))
    passed_on = [keyword for keyword in keywords if keyword not in signature.parameters]
    if passed_on and getattr(function, "__module__", "").startswith("array_api_compat"):
        home = next(module for module in (cupy, cupy.linalg, cupy.fft) if hasattr(module, function.__name__))
        check_call(getattr(home, function.__name__), 0, passed_on, complete=False)


def _chain(node):
    """The names in `a.b.c`. Whatever else it starts from is None."""
    if isinstance(node, ast.Attribute):
        return [*_chain(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else None]


def _kernel_names(function):
    calls = [call for call in function.decorator_list if isinstance(call, ast.Call) and _chain(call.func) == ["kernel"]]
    return [name.value for call in calls for name in call.args if isinstance(name, ast.Constant)]


def _forwarders(tree):
    """Functions that look one of their arguments up in a namespace: its position, and the namespace."""
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        parameters = [parameter.arg for parameter in function.args.args]
        for node in ast.walk(function):
            match node:
                case ast.Call(func=ast.Name("getattr"), args=[owner, ast.Name(name)]):
                    if name in parameters and ROOTS.keys() & set(_chain(owner)):
                        yield function.name, (parameters.index(name), _chain(owner))


class Scan(ast.NodeVisitor):
    """`uses` holds the dotted names that were checked, and `problems` those that CuPy would refuse."""

    def __init__(self, source, label="source"):
        self.label, self.uses, self.problems, self._kernels = label, set(), [], []
        tree = ast.parse(source)
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        self._imported = {alias.asname or alias.name for node in imports for alias in node.names} - ROOTS.keys()
        self._forwarders = dict(_forwarders(tree))
        self.visit(tree)

    def visit_FunctionDef(self, node):
        outer, self._kernels = self._kernels, _kernel_names(node) or self._kernels
        self.generic_visit(node)
        self._kernels = outer

    def visit_Attribute(self, node):
        if isinstance(node.ctx, ast.Load):
            self._check(_chain(node), node)
        self.generic_visit(node)

    def visit_Call(self, node):
        if isinstance(node.func, ast.Attribute):
            self._check(_chain(node.func), node, node)
        for chain in self._by_op_name(node.func):
            self._check(chain, node, node)
        for chain in self._by_op_name(node):
            self._check(chain, node)
        if isinstance(node.func, ast.Name) and node.func.id in self._forwarders:
            self._check_forwarded(node, *self._forwarders[node.func.id])
        self.generic_visit(node)

    def _check_forwarded(self, call, position, owner):
        """The arguments after the name are taken to be passed on, and `**` to be the op's attributes."""
        given = call.args[position]
        for name in [given.value] if isinstance(given, ast.Constant) else self._kernels:
            keywords = list(call.keywords)
            if name in self._kernels and name in OPS and any(keyword.arg is None for keyword in keywords):
                keywords += map(ast.keyword, OPS[name].params)
            self._check([*owner, name], call, ast.Call(call.func, call.args[position + 1 :], keywords))

    def _by_op_name(self, node):
        """What `getattr(xp, k.name)` stands for in the kernel at hand."""
        match node:
            case ast.Call(func=ast.Name("getattr"), args=[owner, ast.Attribute(attr="name")]):
                return [[*_chain(owner), name] for name in self._kernels]
        return []

    def _check(self, chain, node, call=None):
        if chain[0] in self._imported or PYTORCH.intersection(chain):
            return
        start = max((n for n, name in enumerate(chain[:-1]) if name in ROOTS), default=None)
        if start is not None:
            root, path, shown = ROOTS[chain[start]], chain[start + 1 :], ".".join(chain[start:])
        else:
            # The receiver's type is unknown. If NumPy's array has the name, CuPy's must have it too.
            name = chain[-1]
            own = chain[-2] in ("self", "backend") or (name in _PYTHON_METHODS and not (call and call.keywords))
            owners = [cupy.ndarray] if hasattr(np.ndarray, name) else [kind for kind in CLASSES if hasattr(kind, name)]
            if own or not owners:
                return
            root, path, shown = owners[0], [name], f"{owners[0].__name__}.{name}"
        self.uses.add(shown)
        try:
            target = functools.reduce(getattr, path, root)
            if call is not None:
                plain = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
                keywords = [keyword.arg for keyword in call.keywords if keyword.arg]
                self.uses.update(f"{shown}({keyword}=)" for keyword in keywords)
                check_call(target, len(plain), keywords, len(plain + keywords) == len(call.args + call.keywords))
        except (AttributeError, TypeError) as error:
            self.problems.append(f"{self.label}:{node.lineno}: {shown}: {error}")


def sources():
    """Every back-end module that can run on a GPU."""
    folder = Path(gpu.__file__).parent.parent
    for path in sorted(folder.rglob("*.py")):
        label = path.relative_to(folder).as_posix()
        if not re.search(r"(^|[/_])(cpu|aten|loops|cluster|machine)", label):
            yield label, path.read_text()
