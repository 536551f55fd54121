"""PyTorch's symbolic sizes as our formulas, and what it took for granted about them as our conditions."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tensorwire_shared import formulas
from tensorwire_shared.errors import InvalidArgumentError, ProgramError
from tensorwire_shared.feeds import Condition
from tensorwire_shared.formulas import Formula, larger, smaller

_ARITHMETIC: dict[str, Any] = {
    "Add": lambda *parts: sum(parts),
    "Mul": lambda *parts: math.prod(parts),
    "Max": lambda *parts: functools.reduce(larger, parts),
    "Min": lambda *parts: functools.reduce(smaller, parts),
    "Abs": abs,
    "Identity": lambda part: part,
    "CeilDiv": lambda a, b: -(-a // b),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
}
_ROUNDINGS: dict[str, Callable[..., Any]] = {  # of a quotient
    "FloorToInt": lambda a, b: a // b,
    "CeilToInt": lambda a, b: -(-a // b),
    "TruncToInt": lambda a, b: formulas.if_negative(a * b, -(-a // b), a // b),
}
_MARGINS: dict[str, Callable[[Any], Any]] = {  # from the difference of the two sides
    "==": lambda d: -abs(d),
    "!=": lambda d: abs(d) - 1,
    ">=": lambda d: d,
    ">": lambda d: d - 1,
    "<=": lambda d: -d,
    "<": lambda d: -d - 1,
}
_MULTIPLES = 3, 5, 7, 2, 11, 13
_PRIMES = 17, 23, 29, 37, 41, 47, 53, 59, 67, 71


def all_hold(conditions: Sequence[Condition], sizes: Mapping[str, int]) -> bool:
    try:
        return all(formulas.at(margin, sizes) >= 0 for margin, _ in conditions)
    except InvalidArgumentError:  # one divides by a size that is 0 here, so the program would refuse these too
        return False


class Symbols:
    def __init__(self) -> None:
        self.names: dict[Any, Formula] = {}  # by PyTorch's symbol
        self._ranges: dict[str, tuple[int, int, float]] = {}  # the example's size, the least and the most
        self.conditions: list[Condition] = []

    def name(self, size: torch.SymInt, name: str, least_given: int, ranges: Mapping[Any, Any]) -> None:
        """For the size of an input. PyTorch takes a least size of 2 for granted (see small_sizes.py)."""
        for symbol in size.node.expr.free_symbols - self.names.keys():
            formula = self.names[symbol] = formulas.named(name)
            limits = ranges.get(symbol) or size.node.shape_env.var_to_range[symbol]
            least, most = int(limits.lower), int(limits.upper) if limits.upper.is_Integer else math.inf
            example = int(size.node.shape_env.backed_var_to_val[symbol])
            _, before, cap = self._ranges.get(name, (0, 2, math.inf))
            self._ranges[name] = example, max(least, before), min(most, cap)
            if least > 2 or least == least_given > 0:
                self._require(formula - least, f"{name} >= {least}")
            if most < math.inf:
                self._require(most - formula, f"{name} <= {most}")

    @property
    def examples(self) -> dict[str, int]:
        return {name: example for name, (example, _, _) in self._ranges.items()}

    def require(self, tests: Iterable[Any]) -> None:
        for test in tests:
            self._require(self.margin(test), self._text(test))

    def _require(self, margin: Any, text: str) -> None:
        if isinstance(margin, Formula) and not margin >= 0 and all(margin != c.margin for c in self.conditions):
            self.conditions.append(Condition(margin, text))

    def _text(self, test: Any) -> str:
        if hasattr(test, "rel_op"):
            return f"{self.formula(test.lhs)} {test.rel_op} {self.formula(test.rhs)}"
        return f" {type(test).__name__.lower()} ".join(f"({self._text(part)})" for part in test.args)

    def margin(self, test: Any) -> Any:
        """A size that is negative where the test is false."""
        if hasattr(test, "rel_op"):
            return _MARGINS[test.rel_op](self.formula(test.lhs) - self.formula(test.rhs))
        if not test.args:
            return 0 if test else -1
        combine = {"And": smaller, "Or": larger, "Not": lambda _, part: -part - 1}[type(test).__name__]
        parts = list(map(self.margin, test.args))
        return functools.reduce(combine, parts * 2 if len(parts) == 1 else parts)

    def size(self, size: Any) -> Any:
        return self.formula(size.node.expr) if isinstance(size, torch.SymInt) else size

    def shape(self, example: torch.Tensor) -> tuple[Any, ...]:
        return tuple(map(self.size, example.shape))

    def formula(self, expression: Any) -> Any:
        kind = type(expression).__name__
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            if expression not in self.names:
                raise ProgramError("a size or a number depends on the data, which a program cannot allow")
            return self.names[expression]
        if kind in _ROUNDINGS and type(expression.args[0]).__name__ == "IntTrueDiv":
            return _ROUNDINGS[kind](*map(self.formula, expression.args[0].args))
        if kind in _ROUNDINGS and (ratio := self._ratio(expression.args[0])):
            return _ROUNDINGS[kind](*ratio)
        if kind not in _ARITHMETIC:
            raise NotImplementedError(f"the size {expression} is not integer arithmetic on named sizes")
        return _ARITHMETIC[kind](*map(self.formula, expression.args))

    def _ratio(self, expression: Any) -> tuple[Any, int] | None:
        """A size times a float with few bits, as an image's is by a scale factor."""
        factor, rest = expression.as_coeff_Mul()
        numerator, denominator = float(factor).as_integer_ratio()
        if type(rest).__name__ != "ToFloat" or abs(numerator) >= 1 << 16:
            return None
        return self.formula(rest.args[0]) * numerator, denominator

    def samples(self) -> list[dict[str, int]]:
        """Numbers for the names, unrelated to each other: multiples of the examples, primes, and extremes."""
        found: list[dict[str, int]] = [{} for _ in range(9)]
        for n, (name, (example, least, most)) in enumerate(self._ranges.items()):
            multiples = [example * _MULTIPLES[(n + k) % len(_MULTIPLES)] for k in (0, 2, 5)]
            primes = [least + _PRIMES[(3 * n + k) % len(_PRIMES)] + k % 2 for k in (0, 1, 5)]
            for sample, value in zip(found, [example, *multiples, *primes, least + n, min(most, 1021 + 6 * n)]):
                sample[name] = int(value if least <= value <= most else least + value % min(most - least + 1, 1024))
        kept = [sample for sample in found if all_hold(self.conditions, sample)]
        return [sample for n, sample in enumerate(kept) if sample not in kept[:n]]
