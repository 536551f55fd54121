"""Writing one LLVM function as text. Its variables are stack slots, which LLVM turns into registers."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

_USUALLY = '!{!"branch_weights", i32 100, i32 1}'


class Variable(NamedTuple):
    address: str
    type: str


class Function:
    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def text(self, signature: str) -> str:
        body = "\n".join([*self._slots, *self._lines])
        return "\n".join([*self.declarations.values(), f"define void {signature} nounwind {{\n{body}\nret void\n}}\n"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def call(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        """Each argument is a type and a value."""
        kinds = ", ".join(kind.removesuffix(" align 1") for kind, _ in arguments)
        self.declarations[name] = f"declare {result} @{name}({kinds})"
        instruction = f"call {result} @{name}({', '.join(map(' '.join, arguments))})"
        if result == "void":
            self.do(instruction)
            return ""
        return self.let(instruction)

    def integer(self, op: str, first: str | int, second: str | int) -> str:
        return self.let(f"{op} i64 {first}, {second}")

    def least(self, first: str | int, second: str | int) -> str:
        return self.call("i64", "llvm.smin.i64", ("i64", str(first)), ("i64", str(second)))

    def offset(self, pointer: str, nbytes: str | int) -> str:
        return self.let(f"getelementptr i8, ptr {pointer}, i64 {nbytes}")

    def prefetch(self, pointer: str, to_write: bool = False) -> None:
        """Into every level of the data cache. Any address will do."""
        self.call("void", "llvm.prefetch.p0", ("ptr", pointer), ("i32", str(int(to_write))), ("i32", "3"), ("i32", "1"))

    def variable(self, kind: str, value: str | int | None = None) -> Variable:
        variable = Variable(f"%v{next(self._numbers)}", kind)
        self._slots.append(f"{variable.address} = alloca {kind}, align 16")
        if value is not None:
            self.set(variable, value)
        return variable

    def get(self, variable: Variable) -> str:
        return self.let(f"load {variable.type}, ptr {variable.address}, align 16")

    def set(self, variable: Variable, value: str | int) -> None:
        self.do(f"store {variable.type} {value}, ptr {variable.address}, align 16")

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def either(self, usual: str) -> Iterator[bool]:
        """Iterate over this to write two branches: first the one for a true condition, and then the other."""
        first, second, after = self._labels(3)
        self.do(f"br i1 {usual}, label %{first}, label %{second}, !prof {_USUALLY}")
        for label in first, second:
            self.do(f"{label}:")
            yield label == first
            self.do(f"br label %{after}")
        self.do(f"{after}:")

    @contextlib.contextmanager
    def forever(self) -> Iterator[str]:
        """Gives the label to leave by."""
        top, after = self._labels(2)
        self.do(f"br label %{top}\n{top}:")
        yield after
        self.do(f"br label %{top}\n{after}:")

    def go_on_if(self, condition: str, otherwise: str) -> None:
        (onward,) = self._labels(1)
        self.do(f"br i1 {condition}, label %{onward}, label %{otherwise}\n{onward}:")

    @contextlib.contextmanager
    def loop(self, start: str | int, stop: str | int, step: int = 1) -> Iterator[str]:
        """It runs at least once."""
        index, (top, after) = self.variable("i64", start), self._labels(2)
        self.do(f"br label %{top}\n{top}:")
        value = self.get(index)
        yield value
        following = self.integer("add nsw", value, step)
        self.set(index, following)
        self.do(f"br i1 {self.integer('icmp slt', following, stop)}, label %{top}, label %{after}\n{after}:")
