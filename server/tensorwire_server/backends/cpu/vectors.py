"""A graph's nodes, and a stream's elements, as LLVM instructions on vectors of one width."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu.functions import expansion
from tensorwire_server.backends.cpu.text import Function
from tensorwire_server.backends.loops.graph import FUNCTIONS, Node, needed
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType

_FLOATS = {dtypes.float32: "float", dtypes.float64: "double"}
_INTRINSICS = {"abs": "fabs", **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fma")}}
# For a float, a signed integer and any other.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
}


def scalar_type(dtype: DType) -> str:
    return "i1" if dtype == dtypes.bool_ else stored_type(dtype)


def stored_type(dtype: DType) -> str:
    return _FLOATS.get(dtype) or f"i{8 * dtype.itemsize}"


def _suffix(width: int, scalar: str) -> str:
    return f"v{width}" + {"float": "f32", "double": "f64"}.get(scalar, scalar)


class Vectors:
    def __init__(self, function: Function, width: int) -> None:
        self.function, self.width = function, width
        self.lanes = f"<{', '.join(f'i64 {lane}' for lane in range(width))}>"

    def of(self, scalar: str) -> str:
        return f"<{self.width} x {scalar}>"

    def type(self, dtype: DType) -> str:
        return self.of(scalar_type(dtype))

    def constant(self, value: Any, dtype: DType) -> str:
        # A float is written as the bits of the double that equals it.
        text = "0x" + struct.pack(">d", value).hex() if dtype in _FLOATS else str(int(value))
        return f"splat ({scalar_type(dtype)} {text})"

    def splat(self, value: str, scalar: str) -> str:
        kind, let = self.of(scalar), self.function.let
        first = let(f"insertelement {kind} poison, {scalar} {value}, i32 0")
        return let(f"shufflevector {kind} {first}, {kind} poison, {self.of('i32')} zeroinitializer")

    def lane(self, vector: str, scalar: str, number: str | int = 0) -> str:
        return self.function.let(f"extractelement {self.of(scalar)} {vector}, i64 {number}")

    def select(self, condition: str, chosen: str, other: str, dtype: DType) -> str:
        kind = self.type(dtype)
        return self.function.let(f"select {self.of('i1')} {condition}, {kind} {chosen}, {kind} {other}")

    def binary(self, op: str, first: str, second: str, dtype: DType) -> str:
        instruction = _INSTRUCTIONS[op][{"f": 0, "i": 1}.get(dtypes.KIND[dtype], 2)]
        return self.function.let(f"{instruction} {self.type(dtype)} {first}, {second}")

    def _convert(self, instruction: str, value: str, source: str, target: str) -> str:
        return self.function.let(f"{instruction} {self.of(source)} {value} to {self.of(target)}")

    def cast(self, value: str, source: DType, target: DType) -> str:
        first, second, signed = scalar_type(source), scalar_type(target), dtypes.KIND[source] == "i"
        if first == second:
            return value
        wider = target.itemsize > source.itemsize or source == dtypes.bool_
        if source in _FLOATS:
            instruction = ("fpext" if wider else "fptrunc") if target in _FLOATS else "fptosi"
        elif target in _FLOATS:
            instruction = "sitofp" if signed else "uitofp"
        else:
            instruction = ("sext" if signed else "zext") if wider else "trunc"
        return self._convert(instruction, value, first, second)

    def loaded(self, stored: str, dtype: DType) -> str:
        """From what is in memory to a node's value."""
        return self.binary("ne", stored, "zeroinitializer", dtypes.uint8) if dtype == dtypes.bool_ else stored

    def storable(self, value: str, dtype: DType) -> str:
        return self._convert("zext", value, "i1", "i8") if dtype == dtypes.bool_ else value

    def _bitwise(self, op: str, first: str, second: str | int) -> str:
        return self.binary(op, first, second if isinstance(second, str) else f"splat (i32 {second})", dtypes.uint32)

    def _widen(self, bits: str, dtype: DType) -> str:
        if dtype == dtypes.float16:
            return self._convert("fpext", self._convert("bitcast", bits, "i16", "half"), "half", "float")
        wide = self._bitwise("shl", self._convert("zext", bits, "i16", "i32"), 16)
        return self._convert("bitcast", wide, "i32", "float")

    def _narrow(self, value: str, dtype: DType) -> str:
        if dtype == dtypes.float16:
            return self._convert("bitcast", self._convert("fptrunc", value, "float", "half"), "half", "i16")
        bitwise, bits = self._bitwise, self._convert("bitcast", value, "float", "i32")
        nearest = bitwise("add", bitwise("add", bits, 0x7FFF), bitwise("and", bitwise("shr", bits, 16), 1))
        is_nan = self.binary("ne", value, value, dtypes.float32)
        nearest = self.select(is_nan, bitwise("or", bits, 0x400000), nearest, dtypes.uint32)
        return self._convert("trunc", bitwise("shr", nearest, 16), "i32", "i16")

    def compute(self, nodes: Sequence[Node], id: int, values: Mapping[int, str]) -> str:
        """A node that only depends on the `values` of others."""
        op, dtype, ids, data = nodes[id]
        args, kind, function = [values[arg] for arg in ids], self.type(dtype), self.function
        if op == "constant":
            return self.constant(np.frombuffer(data, dtype)[0].item(), dtype)
        source = nodes[ids[0]].dtype
        if op in _INSTRUCTIONS:
            return self.binary(op, args[0], args[1], source)
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.{_suffix(self.width, scalar_type(dtype))}"
            return function.call(kind, name, *[(kind, arg) for arg in args])
        if op in FUNCTIONS:
            inner, result = expansion(op, dtype, len(args))
            known = dict(enumerate(args))
            for each in needed(inner, [result], known):
                known[each] = self.compute(inner, each, known)
            return known[result]
        if op == "neg":
            return function.let(
                f"fneg {kind} {args[0]}"
                if dtype in _FLOATS
                else f"sub {kind} splat ({scalar_type(dtype)} 0), {args[0]}"
            )
        if op == "select":
            return self.select(args[0], args[1], args[2], dtype)
        if op == "cast":
            return self.cast(args[0], source, dtype)
        if op == "bits":
            return self._convert("bitcast", args[0], scalar_type(source), scalar_type(dtype))
        if op in ("narrow", "widen"):
            return (self._narrow if op == "narrow" else self._widen)(args[0], data)
        assert op == "library", op
        return self._from_library(data, dtype, args[0], args[1], args[2:])

    def _spilled(self, vector: str, scalar: str) -> str:
        return self.function.variable(self.of(scalar), vector).address

    def _from_library(self, name: str, dtype: DType, chosen: str, others: str, operands: Sequence[str]) -> str:
        function, scalar = self.function, scalar_type(dtype)
        result = function.variable(self.of(scalar), others)
        flags = self._convert("zext", chosen, "i1", "i8")
        mask = function.let(f"bitcast {self.of('i1')} {chosen} to i{self.width}")
        for is_none in function.either(function.let(f"icmp eq i{self.width} {mask}, 0")):
            if is_none:
                continue
            flagged, target, *sources = (
                self._spilled(flags, "i8"),
                *[self._spilled(x, scalar) for x in (others, *operands)],
            )
            with function.loop(0, self.width) as lane:
                flag = function.let(f"load i8, ptr {function.offset(flagged, lane)}")
                for is_usual in function.either(function.let(f"icmp eq i8 {flag}, 0")):
                    if not is_usual:
                        at = function.integer("mul", lane, dtype.itemsize)
                        given = [
                            (scalar, function.let(f"load {scalar}, ptr {function.offset(x, at)}")) for x in sources
                        ]
                        value = function.call(scalar, f"{name}f" if dtype == dtypes.float32 else name, *given)
                        function.do(f"store {scalar} {value}, ptr {function.offset(target, at)}")
            function.set(result, function.let(f"load {self.of(scalar)}, ptr {target}, align 16"))
        return function.get(result)

    def combine(self, name: str, first: str, second: str, dtype: DType) -> str:
        """One step of a reduction."""
        if name in ("sum", "prod"):
            return self.binary("add" if name == "sum" else "mul", first, second, dtype)
        wins = self.binary("lt", *((first, second) if name == "max" else (second, first)), dtype)
        winner = self.select(wins, second, first, dtype)
        if dtype not in _FLOATS:
            return winner
        # All bits set is a NaN, which no comparison replaces. So this needs no second selection.
        integer = dtypes.int32 if dtype == dtypes.float32 else dtypes.int64
        bits, scalar = scalar_type(integer), scalar_type(dtype)
        poisoned = self._convert("sext", self.binary("ne", second, second, dtype), "i1", bits)
        either = self.binary("or", self._convert("bitcast", winner, scalar, bits), poisoned, integer)
        return self._convert("bitcast", either, bits, scalar)

    def across(self, name: str, vector: str, dtype: DType, width: int = 1) -> str:
        """The lanes combined by halves, until `width` are left."""
        kind = scalar_type(dtype)
        if self.width == width:
            return vector
        half = Vectors(self.function, self.width // 2)
        parts = []
        for start in 0, half.width:
            picks = ", ".join(f"i32 {start + lane}" for lane in range(half.width))
            shuffle = f"shufflevector {self.of(kind)} {vector}, {self.of(kind)} poison, {half.of('i32')} <{picks}>"
            parts.append(self.function.let(shuffle))
        return half.across(name, half.combine(name, parts[0], parts[1], dtype), dtype, width)

    def first_lanes(self, count: str) -> str:
        """A mask."""
        counts = self.splat(self.function.let(f"trunc i64 {count} to i32"), "i32")
        return self.binary("lt", self.lanes.replace("i64", "i32"), counts, dtypes.int32)

    def load(self, pointer: str, dtype: DType, count: str | None) -> str:
        """Neighbouring elements, as stored. With a `count`, no more than that many are touched."""
        scalar, function = stored_type(dtype), self.function
        if count is None:
            return function.let(f"load {self.of(scalar)}, ptr {pointer}, align 1")
        if dtype.itemsize < 4:
            return self.gather(pointer, dtype, count, lambda lane: function.integer("mul", lane, dtype.itemsize))
        arguments = (
            ("ptr align 1", pointer),
            (self.of("i1"), self.first_lanes(count)),
            (self.of(scalar), "zeroinitializer"),
        )
        return function.call(self.of(scalar), f"llvm.masked.load.{_suffix(self.width, scalar)}.p0", *arguments)

    def gather(self, pointer: str, dtype: DType, count: str | None, offset: Callable[[str], str]) -> str:
        """Elements at each lane's offset in bytes."""
        scalar, function = stored_type(dtype), self.function

        def element(lane: str) -> str:
            return function.let(f"load {scalar}, ptr {function.offset(pointer, offset(lane))}, align 1")

        if count is None:
            vector = "poison"
            for number in range(self.width):
                vector = function.let(
                    f"insertelement {self.of(scalar)} {vector}, {scalar} {element(str(number))}, i32 {number}"
                )
            return vector
        gathered = self._spilled("zeroinitializer", scalar)
        with function.loop(0, count) as lane:
            target = function.let(f"getelementptr {scalar}, ptr {gathered}, i64 {lane}")
            function.do(f"store {scalar} {element(lane)}, ptr {target}")
        return function.let(f"load {self.of(scalar)}, ptr {gathered}, align 16")

    def store(self, pointer: str, dtype: DType, count: str | None, stored: str) -> None:
        scalar, function = stored_type(dtype), self.function
        if count is None:
            function.do(f"store {self.of(scalar)} {stored}, ptr {pointer}, align 1")
            return
        source = self._spilled(stored, scalar)  # a masked store is slower than this on AMD's processors
        with function.loop(0, count) as lane:
            places = [function.let(f"getelementptr {scalar}, ptr {base}, i64 {lane}") for base in (source, pointer)]
            function.do(f"store {scalar} {function.let(f'load {scalar}, ptr {places[0]}')}, ptr {places[1]}, align 1")
