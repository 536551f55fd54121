"""A typed expression graph: what a loop computes for one element.

A graph holds no size, stride or number from the user. Those are arguments, so equal graphs share compiled code. A
printer must round every node to its dtype, and may neither merge nodes nor reorder them.

    constant, argument     a number of the graph's own; one that is given at each launch
    load, position         a stream's element; how many elements into its axes the loop is
    add sub mul neg        these wrap for integers
    div rem                as in C. An integer divisor is never 0, nor -1 with a sign.
    and or xor shl shr     the count is below the width, and shr keeps a sign
    eq ne lt le, select    only ne is true of a NaN
    cast, bits             a conversion, from a float only within the integer's range; the same bits as another dtype
    narrow, widen          a float32 to the nearest 16-bit float, and back. Such a float is its bits, as a uint16.
    reduce                 sum, prod, max or min over the reduced axes; a NaN wins
    abs sqrt floor ceil trunc rint copysign fma, and `FUNCTIONS`
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorwire_server.backends.base import Axes
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType

_FUNCTIONS = "acos acosh asin asinh atan atan2 atanh cos cosh erf exp expm1 hypot log log10 log1p log2 pow sin sinh tan"
FUNCTIONS = frozenset([*_FUNCTIONS.split(), "tanh"])
Term: TypeAlias = "Expr | bool | int | float"


class Node(NamedTuple):
    op: str
    dtype: DType
    args: tuple[int, ...] = ()  # earlier nodes
    data: Any = None  # a constant's bytes, the number of a stream or an argument, a reduction's name, a 16-bit dtype


class Stream(NamedTuple):
    """An array that a loop walks. With no slot it is the positions themselves, counted in C order."""

    slot: int | None
    axes: Axes  # of the loop, one for each of the array's axes that is longer than 1
    dtype: DType  # as stored


class Argument(NamedTuple):
    dtype: DType
    value: Callable[[Sequence[Any]], Any]  # of the operands in their slots


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.streams: list[Stream] = []
        self.arguments: list[Argument] = []
        self._ids: dict[Node, int] = {}
        self._named: dict[Hashable, Expr] = {}

    def add(self, op: str, dtype: DType, args: Iterable["Expr"] = (), data: Any = None) -> "Expr":
        """A node that the graph has already is not added again."""
        node = Node(op, dtype, tuple([arg.id for arg in args]), data)
        if node not in self._ids:
            self._ids[node] = len(self.nodes)
            self.nodes.append(node)
        return Expr(self, self._ids[node], dtype)

    def constant(self, value: Any, dtype: DType) -> "Expr":
        return self.add("constant", dtype, data=dtype.type(value).tobytes())

    def argument(self, name: Hashable, argument: Argument) -> "Expr":
        """Arguments of one name and dtype are taken to be equal."""
        if (name, argument.dtype) not in self._named:
            self._named[name, argument.dtype] = self.add("argument", argument.dtype, data=len(self.arguments))
            self.arguments.append(argument)
        return self._named[name, argument.dtype]

    def load(self, stream: Stream) -> "Expr":
        if stream not in self.streams:
            self.streams.append(stream)
        op = "position" if stream.slot is None else "load"
        return self.add(
            op, dtypes.uint16 if stream.dtype in dtypes.HALVES else stream.dtype, data=self.streams.index(stream)
        )


class Expr:
    """A node, with operators that add further nodes. A Python number becomes a constant of its dtype."""

    __slots__ = ("graph", "id", "dtype")

    def __init__(self, graph: Graph, id: int, dtype: DType) -> None:
        self.graph, self.id, self.dtype = graph, id, dtype

    @property
    def kind(self) -> str:
        return dtypes.KIND[self.dtype]

    def like(self, term: Term) -> "Expr":
        if not isinstance(term, Expr):
            return self.graph.constant(term, self.dtype)
        assert term.dtype == self.dtype, (term.dtype, self.dtype)
        return term

    def apply(self, op: str, *others: Term, data: Any = None) -> "Expr":
        return self.graph.add(op, self.dtype, [self, *map(self.like, others)], data)

    def _compare(self, op: str, other: Term) -> "Expr":
        return self.graph.add(op, dtypes.bool_, [self, self.like(other)])

    def cast(self, dtype: DType) -> "Expr":
        if dtype == self.dtype:
            return self
        return self.differs(0) if dtype == dtypes.bool_ else self.graph.add("cast", dtype, [self])

    def bits(self, dtype: DType) -> "Expr":
        return self.graph.add("bits", dtype, [self])

    def stored(self, dtype: DType) -> "Expr":
        """What an array of `dtype` would hold for this value."""
        node = self.graph.nodes[self.id]
        if node.op == "widen" and node.data == dtype:
            return Expr(self.graph, node.args[0], dtypes.uint16)
        value = self.cast(dtypes.working(dtype))
        return self.graph.add("narrow", dtypes.uint16, [value], dtype) if dtype in dtypes.HALVES else value

    def widened(self, dtype: DType) -> "Expr":
        """The value that this element of an array of `dtype` stands for."""
        return self.graph.add("widen", dtypes.float32, [self], dtype) if dtype in dtypes.HALVES else self

    def rounded(self, dtype: DType) -> "Expr":
        return self.stored(dtype).widened(dtype)

    def equals(self, other: Term) -> "Expr":
        return self._compare("eq", other)

    def differs(self, other: Term) -> "Expr":
        return self._compare("ne", other)

    def is_nan(self) -> "Expr":
        return self.differs(self)

    def __lt__(self, other: Term) -> "Expr":
        return self._compare("lt", other)

    def __le__(self, other: Term) -> "Expr":
        return self._compare("le", other)

    def __gt__(self, other: Term) -> "Expr":
        return self.like(other) < self

    def __ge__(self, other: Term) -> "Expr":
        return self.like(other) <= self

    def __add__(self, other: Term) -> "Expr":
        return self.apply("add", other)

    def __sub__(self, other: Term) -> "Expr":
        return self.apply("sub", other)

    def __mul__(self, other: Term) -> "Expr":
        return self.apply("mul", other)

    def __truediv__(self, other: Term) -> "Expr":
        return self.apply("div", other)

    def __rsub__(self, other: Term) -> "Expr":
        return self.like(other) - self

    def __rtruediv__(self, other: Term) -> "Expr":
        return self.like(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Expr":
        return self.apply("neg")

    def __abs__(self) -> "Expr":
        return self.apply("abs")

    def __and__(self, other: Term) -> "Expr":
        return self.apply("and", other)

    def __or__(self, other: Term) -> "Expr":
        return self.apply("or", other)

    def __xor__(self, other: Term) -> "Expr":
        return self.apply("xor", other)

    def __invert__(self) -> "Expr":
        return self ^ self.graph.constant(~self.dtype.type(0), self.dtype)

    def __lshift__(self, other: Term) -> "Expr":
        return self.apply("shl", other)

    def __rshift__(self, other: Term) -> "Expr":
        return self.apply("shr", other)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value until its loop runs")


def where(condition: Expr, chosen: Term, other: Term) -> Expr:
    typed = chosen if isinstance(chosen, Expr) else other
    assert isinstance(typed, Expr)
    return condition.graph.add("select", typed.dtype, [condition, typed.like(chosen), typed.like(other)])


def needed(nodes: Sequence[Node], roots: Iterable[int], known: Mapping[int, Any] | set[int]) -> list[int]:
    """The nodes to compute for the `roots`, in order, given those that are `known`."""
    found: set[int] = set()
    stack = list(roots)
    while stack:
        id = stack.pop()
        if id not in found and id not in known:
            found.add(id)
            stack += nodes[id].args
    return sorted(found)


def depths(nodes: Sequence[Node]) -> list[int]:
    """For each node, how many passes over the reduced axes must end before its value is known."""
    found: list[int] = []
    for node in nodes:
        found.append(max([found[arg] for arg in node.args], default=0) + (node.op == "reduce"))
    return found


def is_float_sum(node: Node) -> bool:
    """Such a reduction loses digits with every term that it adds in sequence."""
    return node.data == "sum" and dtypes.KIND[node.dtype] == "f"


def identity(node: Node) -> Any:
    """The value that a reduction starts from."""
    if node.data in ("sum", "prod"):
        return int(node.data == "prod")
    values = dtypes.INTEGER_RANGE.get(node.dtype)
    lowest, highest = (values.start, values.stop - 1) if values else (-float("inf"), float("inf"))
    return lowest if node.data == "max" else highest
