"""A region: the block that ops are being recorded into.

A tensor from outside is captured: the region gets a parameter for it, and a proxy tensor that stands in for it in
every op and takes every write. The tensor itself is left alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorwire import tree
from tensorwire.core import transfer
from tensorwire.core.session import Session
from tensorwire.core.values import Remote, Value
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import dispatch
from tensorwire.tensor.scope import entering, grad_enabled, setting
from tensorwire.tensor.tape import Edge, Leaf
from tensorwire.tensor.views import View, attach, replay, root_of, view_of
from tensorwire_shared.blocks import Block, Instruction, prune
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import LimitError, ProgramError
from tensorwire_shared.limits import MAX_BLOCK_DEPTH
from tensorwire_shared.places import Place
from tensorwire_shared.specs import WEAK, Spec


def _is_weak_bool(x: Any) -> bool:
    return x._value.spec is WEAK[bool] if isinstance(x, Tensor) else type(x) is bool


def _weak_operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if isinstance(operands[-1], Tensor | int | float | complex) or hasattr(operands[-1], "__array__"):
            if all(map(_is_weak_bool, operands)):  # Python counts them as integers
                operands = (dispatch("multiply", (operands[0], 1), {}, keep_weak=True)[0], *operands[1:])
            return dispatch(name, operands[::-1] if reflected else operands, {}, keep_weak=True)[0]
        return NotImplemented

    return method


class Number(Tensor):
    """A Python number that is known only when the program runs. Like one, it takes the dtype of a tensor it meets."""

    __slots__ = ()

    __add__ = __iadd__ = _weak_operator("add")
    __sub__ = __isub__ = _weak_operator("subtract")
    __mul__ = __imul__ = _weak_operator("multiply")
    __truediv__ = __itruediv__ = _weak_operator("divide")
    __floordiv__ = __ifloordiv__ = _weak_operator("floor_divide")
    __mod__ = __imod__ = _weak_operator("remainder")
    __pow__ = __ipow__ = _weak_operator("pow")
    __radd__, __rsub__ = _weak_operator("add", True), _weak_operator("subtract", True)
    __rmul__, __rtruediv__ = _weak_operator("multiply", True), _weak_operator("divide", True)
    __rfloordiv__, __rmod__ = _weak_operator("floor_divide", True), _weak_operator("remainder", True)
    __rpow__ = _weak_operator("pow", True)
    __neg__, __pos__, __abs__ = _weak_operator("negative"), _weak_operator("positive"), _weak_operator("abs")
    __lt__, __le__ = _weak_operator("less"), _weak_operator("less_equal")
    __gt__, __ge__ = _weak_operator("greater"), _weak_operator("greater_equal")
    __eq__, __ne__ = _weak_operator("equal"), _weak_operator("not_equal")

    def __hash__(self) -> int:
        """Looking it up in a dict or a set reads its value."""
        return hash(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def is_integer(self) -> bool:
        return float(self).is_integer()

    def numpy(self) -> Any:
        """It has no value, but jit can trace again with the arguments that it comes from made static."""
        region, numbers = self._value.owner, [self]
        while region.parent is not None:
            needed = region.needed(numbers)
            region, numbers = (
                region.parent,
                [c.source for c in region.captures.values() if c.initial._value.id in needed],
            )
        region.numbers_read |= region.needed(numbers)
        return super().numpy()


class FixedFloat(float):
    """A float argument that is static after all, because the function branches on it or makes an attribute of it."""

    __slots__ = ()


def symbol(value: Value, edge: Edge | None = None) -> Tensor:
    return Number(value) if value.spec.weak else Tensor(value, edge)


class ProxyLeaf(Leaf):
    """A proxy's leaf in a traced function. The real `.grad` becomes an input only if it is read before it is set."""

    def __init__(self, region: "Region", source: Leaf) -> None:
        super().__init__()
        self._region = region
        self.source: Leaf | None = source
        self.read: tuple[list[Tensor], tree.Structure] | None = None  # the parameters that it was read as
        self._set = False

    @property
    def written(self) -> bool:
        """Whether it was set, or written to in place."""
        if self._set or self.read is None:
            return self._set
        return any(now._value is not was._value for now, was in zip(tree.flatten(self._grad)[0], self.read[0]))

    @property
    def grad(self) -> Any:
        if self.source is not None and self.read is None and not self._set:
            leaves, structure = tree.flatten(self.source.grad)
            self.read = [self._region.parameter(x._value.spec) for x in leaves if x is not None], structure
            self._grad = tree.unflatten(structure, [symbol(x._value) for x in self.read[0]] or [None])
        return self._grad

    @grad.setter
    def grad(self, grad: Any) -> None:
        self._grad, self._set = grad, True


class _BlockLeaf(Leaf):
    """A proxy's leaf in a branch or a loop, where a change to `.grad` would be lost."""

    def __init__(self) -> None:
        self._made = False
        super().__init__(guarded=False)
        self._made = True

    @property
    def grad(self) -> Any:
        raise ProgramError("a branch or loop body cannot use the .grad of a tensor from outside it; read it before")

    @grad.setter
    def grad(self, grad: Any) -> None:
        if self._made:
            raise ProgramError("a branch or loop body cannot set the .grad of a tensor from outside it")


@dataclass(slots=True)
class Capture:
    source: Any  # the tensor from outside
    proxy: Tensor
    initial: Tensor  # the proxy as it was before any write

    @property
    def written(self) -> bool:
        return self.proxy._value is not self.initial._value


class Region:
    def __init__(self, parent: "Region | None" = None, session: Session | None = None) -> None:
        """With neither a parent nor a session it is a static program, whose places float until it is run."""
        self.parent = parent
        self.session: Session | None = parent.session if parent else session
        self.floating = self.session is None
        self.lineage: list[Region] = [*(parent.lineage if parent else ()), self]
        if len(self.lineage) > MAX_BLOCK_DEPTH + 1:
            raise LimitError(f"branches and loops may be nested {MAX_BLOCK_DEPTH} deep")
        self.params: dict[int, Spec] = {}
        self.ops: list[Instruction] = []
        self.variables = 0
        self.entries: dict[tuple[Any, ...], Any] = {}
        self.captures: dict[Any, Capture] = {}
        self.constants: dict[int, Any] = {}  # host arrays, which a static program uploads when it first runs
        self.key: tuple[Tensor, ...] = ()  # the seed and counter
        self.draws = 0
        self.iteration: Tensor | None = None  # in a loop's body
        self.numbers_read: set[int] = set()  # the parameters behind the numbers whose values were asked for
        self._proxies: set[int] = set()

    def _variable(self, spec: Spec) -> Value:
        self.variables += 1
        return Value(self.variables - 1, spec, self)

    def parameter(self, spec: Spec, edge: Edge | None = None) -> Tensor:
        value = self._variable(spec)
        self.params[value.id] = spec
        return symbol(value, edge)

    def emit(self, call: Call, inputs: Sequence[Any], specs: Sequence[Spec], guard: Place | None) -> list[Tensor]:
        if call.op.dynamic:
            raise ProgramError(
                f"{call.name}: the result's shape depends on the data, as with a boolean mask, "
                "which a program cannot allow; use tw.where, or do this step outside the program"
            )
        values = list(map(self._variable, specs))
        place = guard if self.floating else specs[0].place
        self.ops.append(Instruction(call, tuple(inputs), tuple(value.id for value in values), place))
        return list(map(symbol, values))

    def constant(self, array: Any, spec: Spec) -> Tensor:
        """Host data in a program. Writes to it last for one run."""
        root = self.lineage[0]
        if self.session is not None:
            source = Tensor(transfer.upload(self.session, array, spec))
        else:
            source = root.parameter(spec)
            root.constants[source._value.id] = array
        return Tensor(self.local(source)._value)

    def local(self, x: Tensor) -> Tensor:
        owner = x._value.owner
        if owner is self:
            return x
        if self.parent is not None:
            outer = self.parent.local(x)
            key: Any = outer._value, outer._edge
            if key not in self.captures:
                self.capture(key, symbol(*key))
            return self.captures[key].proxy
        if not isinstance(x._value, Remote):
            raise ProgramError("this tensor belongs to another program, or to a branch, loop or trace that has ended")
        if (view := view_of(x)) is not None:
            root = self.local(view.root)
            with entering(self), setting(grad_enabled, view.tracked):
                return attach(replay(root, view.steps), View(root, view.steps, view.tracked))
        if id(x) not in self.captures:
            self.capture(id(x), x)
        return self.captures[id(x)].proxy

    def capture(self, key: Any, source: Tensor) -> Capture:
        node = source._edge and source._edge[0]
        leaf: Leaf | None = None
        if node is not None and self.parent is not None:
            leaf = _BlockLeaf()
        elif isinstance(node, Leaf) and node.guarded:
            leaf = Leaf() if self.floating else ProxyLeaf(self, node)
        elif node is not None:
            root = root_of(source)._edge
            leaf = Leaf(guarded=root is not None and getattr(root[0], "guarded", False))
        proxy = self.parameter(source._value.spec, None if leaf is None else (leaf, 0))
        self._proxies.add(id(proxy))
        capture = self.captures[key] = Capture(source, proxy, symbol(proxy._value, proxy._edge))
        return capture

    def is_proxy(self, x: Tensor) -> bool:
        return id(x) in self._proxies

    def next_key(self) -> tuple[Any, ...]:
        """The key that an eager run would have used, and then the iteration of each loop around the draw."""
        root = self.lineage[0]
        root.key = root.key or (root.parameter(WEAK[int]), root.parameter(WEAK[int]))
        root.draws += 1
        iterations = [region.iteration for region in self.lineage if region.iteration is not None]
        return root.key[0], root.key[1] + (root.draws - 1), *iterations

    def needed(self, results: Sequence[Tensor]) -> set[int]:
        return prune(self.ops, [x._value.id for x in results])[1]

    def block(self, params: Sequence[Tensor], results: Sequence[Tensor]) -> Block:
        """The ops that lead from these parameters to these results."""
        ids = [x._value.id for x in results]
        return Block({x._value.id: x._value.spec for x in params}, prune(self.ops, ids)[0], ids)
