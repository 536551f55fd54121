"""A loop as CUDA C. The functions are CUDA's own, and the source needs no header.

The kernel takes one structure of 8-byte words: the `FIELDS`, each stream's address and its stride between segments,
the arguments, and then a size and the strides for each kept and each reduced axis.

Without a reduction, a thread takes a few elements a block's width apart, and reads them all before it computes. With
one, some *lanes* of a block share each row. A lane combines every so-many-th element, and the lanes then combine by
halves, so the order follows from the sizes alone. A lane's sum of floats has Kahan's compensation.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tensorwire_server.backends.loops.graph import FUNCTIONS, Node, depths, identity, is_float_sum, needed
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType

NAME, THREADS = "tensorwire_loop", 256
FIELDS = "rows", "count", "segments", "lanes", "lane_step"
HALF_CONVERSIONS = """
inline float from_float16(unsigned short h) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
inline unsigned short to_float16(float x) {
  unsigned short h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x));
  return h;
}
"""
_HELPERS = """
inline float from_bfloat16(unsigned short h) { return __int_as_float((unsigned)h << 16); }
inline unsigned short to_bfloat16(float x) {
  const unsigned bits = __float_as_int(x);
  return (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
template <typename T> inline void add_compensated(T& total, T& excess, T term) {
  const T part = term - excess, after = total + part, over = (after - total) - part;
  total = after;
  excess = over - over == 0 ? over : 0;
}
"""
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"shl": "<<", "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_CALLS = {name: name for name in (*FUNCTIONS, "sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fma")}
_CALLS |= {"abs": "fabs", "rem": "fmod"}
_FROM_BITS = {dtypes.float32: "__int_as_float", dtypes.float64: "__longlong_as_double"}
_TO_BITS = {dtypes.float32: "__float_as_int", dtypes.float64: "__double_as_longlong"}


class Shape(NamedTuple):
    """All that the code depends on."""

    nodes: tuple[Node, ...]
    stored: tuple[DType, ...]  # by stream
    stores: tuple[int, ...]  # the nodes for the last streams
    arguments: int
    kept_rank: int
    reduced_rank: int
    varies: tuple[bool, ...]  # by stream: whether it moves along the reduced axes
    each: int  # elements for a thread, if nothing is reduced
    is_huge: bool  # whether an index needs 64 bits


def _type(dtype: DType) -> str:
    if dtype in _FROM_BITS or dtype == dtypes.bool_:
        return {dtypes.float32: "float", dtypes.float64: "double", dtypes.bool_: "bool"}[dtype]
    return f"{'signed' if dtypes.KIND[dtype] == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"


def _stored_type(dtype: DType) -> str:
    return "unsigned char" if dtype == dtypes.bool_ else _type(dtype)


def _from_word(word: str, dtype: DType) -> str:
    """The value whose bits are the low ones of an integer."""
    if dtype in _FROM_BITS:
        return f"{_FROM_BITS[dtype]}(({_INTEGERS[dtype.itemsize]}){word})"
    return f"({_type(dtype)}){word}"


def _literal(bits: bytes, dtype: DType) -> str:
    return _from_word(f"{int.from_bytes(bits, 'little'):#x}ull", dtype)


def _binary(op: str, first: str, second: str, dtype: DType) -> str:
    if op in ("add", "sub", "mul", "shl") and dtypes.KIND[dtype] in "iu":  # only unsigned arithmetic may wrap
        wide = "unsigned long long" if dtype.itemsize == 8 else "unsigned"
        first, second = f"({wide}){first}", f"({wide}){second}"
    return f"{first} {_OPERATORS[op]} {second}"


def _expression(nodes: Sequence[Node], id: int) -> str:
    op, dtype, ids, data = nodes[id]
    if op == "constant":
        return _literal(data, dtype)
    args, source = [f"v{arg}" for arg in ids], nodes[ids[0]].dtype
    if op in _CALLS and source in _FROM_BITS:
        return f"{_CALLS[op]}{'f' if source == dtypes.float32 else ''}({', '.join(args)})"
    if op in _OPERATORS:
        return _binary(op, args[0], args[1], source)
    if op == "neg":
        return f"-{args[0]}" if source in _FROM_BITS else _binary("sub", "0", args[0], source)
    if op == "select":
        return "{} ? {} : {}".format(*args)
    if op in ("narrow", "widen"):
        return f"{'to' if op == 'narrow' else 'from'}_{data.name}({args[0]})"
    if op == "bits":
        return f"{_TO_BITS[source]}({args[0]})" if source in _TO_BITS else _from_word(args[0], dtype)
    assert op == "cast", op
    return args[0]


def _combined(node: Node, first: str, second: str) -> str:
    if node.data in ("sum", "prod"):
        return _binary("add" if node.data == "sum" else "mul", first, second, node.dtype)
    return f"{second} {'>' if node.data == 'max' else '<'} {first} || {second} != {second} ? {second} : {first}"


def _taking_in(node: Node, id: int) -> str:
    """The statement that brings a lane's next term into its total."""
    total, term = f"total{id}", f"v{node.args[0]}"
    if is_float_sum(node):
        return f"add_compensated({total}, excess{id}, {term});"
    return f"{total} = {_combined(node, total, term)};"


class _Printer:
    def __init__(self, shape: Shape) -> None:
        self._shape, self._nodes, self.lines = shape, shape.nodes, list[str]()
        self._count = len(shape.stored)
        self._stores = dict(enumerate(shape.stores, self._count - len(shape.stores)))
        self._arguments_at = len(FIELDS) + 2 * self._count
        self._kept_at = self._arguments_at + shape.arguments
        self._reduced_at = self._kept_at + shape.kept_rank * (1 + self._count)
        self.words = self._reduced_at + shape.reduced_rank * (1 + self._count)

    def _addresses(self, name: str, bases: dict[int, str], index: str, at: int, rank: int) -> None:
        """Define `name` and each stream's number: its address at a flat index into the axes whose words start `at`."""
        words = [at + axis * (1 + self._count) for axis in range(rank)]
        self.lines.append(f"Index {name}_rest = {index};")
        for word in words[:0:-1]:
            self.lines.append(f"const Index {name}_at{word} = {name}_rest % (Index)p.w[{word}];")
            self.lines.append(f"{name}_rest /= (Index)p.w[{word}];")
        steps = {word: f"{name}_rest" if word == at else f"{name}_at{word}" for word in words}
        for stream, base in bases.items():
            terms = [f"(long long){step} * p.w[{word + 1 + stream}]" for word, step in steps.items()]
            self.lines.append(f"const long long {name}{stream} = {' + '.join([base, *terms])};")

    def _row_addresses(self, streams: Iterable[int], index: str) -> None:
        bases = {stream: f"p.w[{len(FIELDS) + stream}]" for stream in streams}
        self._addresses("row", bases, index, self._kept_at, self._shape.kept_rank)

    def _element(self, stream: int, name: str) -> str:
        return f"*({_stored_type(self._shape.stored[stream])}*){name}{stream}"

    def _read(self, node: Node, name: str) -> str:
        return f"{name}{node.data}" if node.op == "position" else self._element(node.data, name)

    def _define(self, id: int, value: str) -> None:
        kind = _type(self._nodes[id].dtype)
        self.lines.append(f"const {kind} v{id} = ({kind})({value});")

    def _compute(self, ids: Iterable[int], name: str) -> None:
        for id in ids:
            node = self._nodes[id]
            if node.op == "argument":
                self._define(id, _from_word(f"p.w[{self._arguments_at + node.data}]", node.dtype))
            elif node.op in ("load", "position"):
                self._define(id, self._read(node, name))
            else:
                self._define(id, _expression(self._nodes, id))

    def _store(self, stream: int, name: str) -> None:
        self.lines.append(f"{self._element(stream, name)} = v{self._stores[stream]};")

    def elements(self) -> None:
        nodes, each, lines = self._nodes, self._shape.each, self.lines
        wanted = needed(nodes, self._stores.values(), {})
        loads = [id for id in wanted if nodes[id].op in ("load", "position")]
        lines += [f"{_type(nodes[id].dtype)} in{id}[{each}];" for id in loads]
        start = [
            "#pragma unroll",
            f"for (int n = 0; n < {each}; n++) {{",
            f"const Index index = ((Index)blockIdx.x * {each} + n) * {THREADS} + threadIdx.x;",
            "if (index >= rows) break;",
        ]
        lines += start
        self._row_addresses([nodes[id].data for id in loads], "index")
        lines += [f"in{id}[n] = {self._read(nodes[id], 'row')};" for id in loads]
        lines += ["}", *start]
        self._row_addresses(self._stores, "index")
        for id in loads:
            self._define(id, f"in{id}[n]")
        self._compute([id for id in wanted if id not in loads], "row")
        for stream in self._stores:
            self._store(stream, "row")
        lines.append("}")

    def rows(self) -> None:
        shape, nodes, lines, depth = self._shape, self._nodes, self.lines, depths(self._nodes)
        varies: list[bool] = []
        for node in nodes:
            moves = node.op in ("load", "position") and shape.varies[node.data]
            varies.append(moves or (node.op != "reduce" and any(varies[arg] for arg in node.args)))
        full = [stream for stream in self._stores if shape.varies[stream]]
        small = [stream for stream in self._stores if not shape.varies[stream]]
        reductions = [id for id in needed(nodes, self._stores.values(), {}) if nodes[id].op == "reduce"]
        passes = max([depth[id] for id in reductions] + [depth[self._stores[stream]] + 1 for stream in full])
        lines += [
            f"const unsigned per_block = {THREADS} / lanes, thread = threadIdx.x;",
            "const unsigned lane = thread / lane_step % lanes, leader = thread - lane * lane_step;",
            "const Index segment = blockIdx.x % segments;",
            "const Index own = blockIdx.x / segments * per_block + (lane_step == 1 ? thread / lanes : leader);",
            "const Index first = (unsigned long long)segment * count / segments + lane;",
            "const Index last = own < rows ? (unsigned long long)(segment + 1) * count / segments : 0;",
        ]
        self._row_addresses(range(self._count), "own < rows ? own : 0")
        known: set[int] = set()
        for number in range(1, passes + 1):
            ids, written = [id for id in reductions if depth[id] == number], full if number == passes else []
            wanted = needed(nodes, [nodes[id].args[0] for id in ids] + [self._stores[n] for n in written], known)
            self._compute([id for id in wanted if not varies[id]], "row")
            known.update(id for id in wanted if not varies[id])
            for id in ids:
                start = np.array(identity(nodes[id]), nodes[id].dtype).tobytes()
                lines.append(f"{_type(nodes[id].dtype)} total{id} = {_literal(start, nodes[id].dtype)};")
            lines += [f"{_type(nodes[id].dtype)} excess{id} = 0;" for id in ids if is_float_sum(nodes[id])]
            lines += ["#pragma unroll 4", "for (Index index = first; index < last; index += lanes) {"]
            moving = [nodes[id].data for id in wanted if varies[id] and nodes[id].op in ("load", "position")]
            bases = {stream: f"row{stream}" for stream in (*moving, *written)}
            self._addresses("element", bases, "index", self._reduced_at, shape.reduced_rank)
            self._compute([id for id in wanted if varies[id]], "element")
            lines += [_taking_in(nodes[id], id) for id in ids]
            for stream in written:
                self._store(stream, "element")
            lines.append("}")
            self._across_lanes(ids)
            known.update(ids)
        lines.append("if (lane || own >= rows) return;")
        self._compute(needed(nodes, [self._stores[stream] for stream in small], known), "row")
        for stream in small:
            between = f"p.w[{len(FIELDS) + self._count + stream}]"
            lines.append(f"const long long part{stream} = row{stream} + (long long)segment * {between};")
            self._store(stream, "part")

    def _across_lanes(self, ids: Sequence[int]) -> None:
        """Every thread of the block comes here, even one with no row."""
        if not ids:
            return
        nodes, lines = self._nodes, self.lines
        for id in ids:
            lines += [f"__shared__ {_type(nodes[id].dtype)} lanes{id}[{THREADS}];", f"lanes{id}[thread] = total{id};"]
        lines += ["__syncthreads();", "for (unsigned half = lanes / 2; half; half /= 2) {"]
        for id in ids:
            own, other = f"lanes{id}[thread]", f"lanes{id}[thread + half * lane_step]"
            lines.append(f"if (lane < half) {own} = {_combined(nodes[id], own, other)};")
        lines += ["__syncthreads();", "}"]
        for id in ids:
            self._define(id, f"lanes{id}[leader]")


def source(shape: Shape) -> str:
    printer = _Printer(shape)
    if shape.reduced_rank:
        printer.rows()
    else:
        printer.elements()
    head = [
        f"typedef unsigned {'long long' if shape.is_huge else 'int'} Index;",
        f"struct Words {{ long long w[{printer.words}]; }};",
        f'extern "C" __global__ void __launch_bounds__({THREADS}) {NAME}(const Words p) {{',
        *(f"const Index {name} = p.w[{word}];" for word, name in enumerate(FIELDS)),
    ]
    return HALF_CONVERSIONS + _HELPERS + "\n".join([*head, *printer.lines, "}\n"])
