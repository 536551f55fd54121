"""Sizes that have a name, and integer arithmetic on them.

A formula is a polynomial with integer coefficients over factors: names, and the few operations that no polynomial can
express. That form is canonical enough that `2 * n - n` is `n`, and whatever has no name left in it is a plain int.

A name may be any integer from 0 up. A comparison is true only if it holds for all of them. So a check such as
`if size < 0: raise` passes a formula, and is made again when the program is bound and the size is a number.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, NoReturn, TypeAlias

from tensorwire_shared.errors import InvalidArgumentError, LimitError, ProgramError, brief
from tensorwire_shared.limits import MAX_FORMULA_PARTS, MAX_NAME_LENGTH

Size: TypeAlias = Any  # an int or a Formula
_MAX_CASES = 6  # how often a proof may split in two
_MAX_DEPTH = 200


class Factor(NamedTuple):
    kind: str  # "name", "floor" (of a quotient), "positive" (the larger of it and 0) or "broadcast"
    parts: tuple[Any, ...]


_Terms: TypeAlias = Mapping[tuple[Factor, ...], Any]  # each product of factors, with its coefficient


def _operator(function: Callable[[Size, Size], Any], reflected: bool = False) -> Callable[["Formula", Any], Any]:
    def method(self: "Formula", other: Any) -> Any:
        if not isinstance(other, int | Formula):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


def _terms(size: Size) -> _Terms:
    return size.terms if isinstance(size, Formula) else {(): size}


def _of_terms(terms: _Terms) -> Size:
    kept = {product: count for product, count in terms.items() if count}
    return Formula(kept) if any(kept) else kept.get((), 0)


def _of_factor(kind: str, *parts: Any) -> "Formula":
    return Formula({(Factor(kind, parts),): 1})


def _add(first: Size, second: Size) -> Size:
    terms = Counter(_terms(first))
    terms.update(_terms(second))
    return _of_terms(terms)


def _multiply(first: Size, second: Size) -> Size:
    terms: Counter[tuple[Factor, ...]] = Counter()
    for one, count in _terms(first).items():
        for other, times in _terms(second).items():
            terms[tuple(sorted(one + other, key=repr))] += count * times
    return _of_terms(terms)


def _floor_divide(size: Size, divisor: Size) -> Size:
    if isinstance(divisor, Formula):
        exact = exact_quotient(size, divisor) if divisor > 0 else None
        return _of_factor("floor", size, divisor) if exact is None else exact
    if divisor == 0:
        raise InvalidArgumentError("a size is divided by zero")
    if divisor < 0 or isinstance(size, int):
        return size // divisor if isinstance(size, int) else _floor_divide(-size, -divisor)
    whole = _of_terms({product: count // divisor for product, count in size.terms.items()})
    rest = size - whole * divisor
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(count for product, count in rest.terms.items() if product))
    return whole + _of_factor("floor", _of_terms({p: n // common for p, n in rest.terms.items()}), divisor // common)


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """What gives `size` when multiplied by `divisor`, if a polynomial does."""

    def leading(of: Size) -> tuple[tuple[Factor, ...], int]:
        return max(_terms(of).items(), key=lambda term: (len(term[0]), list(map(repr, term[0]))))

    (factors, times), quotient = leading(divisor), 0
    for _ in range(MAX_FORMULA_PARTS):
        if size == 0:
            return quotient
        product, count = leading(size)
        if count % times or Counter(factors) - Counter(product):
            break
        term = _of_terms({tuple((Counter(product) - Counter(factors)).elements()): count // times})
        quotient, size = quotient + term, size - term * divisor
    return None


def _power(size: Size, exponent: Size) -> Size:
    if not isinstance(exponent, int) or not 0 <= exponent <= MAX_FORMULA_PARTS:
        return NotImplemented
    return math.prod([size] * exponent)


@functools.lru_cache(4096)
def _least(size: Size) -> Any:
    """A number that it is never below."""
    return _lower_bound(_terms(size), _MAX_CASES)


class Formula:
    __slots__ = ("terms", "names", "parts", "_hash", "_text")

    def __init__(self, terms: _Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), repr(term[0]))))
        factors = [factor for product in terms for factor in product]
        inner = [part for factor in factors for part in factor.parts if isinstance(part, Formula)]
        own = frozenset(factor.parts[0] for factor in factors if factor.kind == "name")
        self.names: frozenset[str] = own.union(*(part.names for part in inner))
        self.parts: int = len(factors) + sum(part.parts for part in inner)
        if self.parts > MAX_FORMULA_PARTS or any(abs(count) >> 256 for count in terms.values()):
            raise LimitError(f"the formula for a size may have {MAX_FORMULA_PARTS:,} parts, of up to 256 bits each")
        self._hash, self._text = hash(tuple(self.terms.items())), ""

    __add__ = __radd__ = _operator(_add)
    __mul__ = __rmul__ = _operator(_multiply)
    __sub__, __rsub__ = (_operator(lambda a, b: a + -b, reflected) for reflected in (False, True))
    __floordiv__, __rfloordiv__ = _operator(_floor_divide), _operator(_floor_divide, True)
    __mod__, __rmod__ = (_operator(lambda a, b: a - a // b * b, reflected) for reflected in (False, True))
    __pow__ = _operator(_power)
    __ge__, __le__ = (_operator(lambda a, b: _least(a - b) > -1, reflected) for reflected in (False, True))
    __gt__, __lt__ = (_operator(lambda a, b: _least(a - b) > 0, reflected) for reflected in (False, True))

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return larger(self, -self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __index__(self) -> NoReturn:
        raise ProgramError(f"a fixed number is needed here, and the size {self} is known only when the program runs")

    __bool__ = __index__

    @property
    def name(self) -> str | None:
        """Its name, if it is no more than that."""
        name = min(self.names)
        return name if self.terms == {(Factor("name", (name,)),): 1} else None

    def at(self, values: Mapping[str, Size]) -> Size:
        """With each name replaced. Raises KeyError for one that has no value."""
        return sum(count * math.prod(_value(f, values) for f in product) for product, count in self.terms.items())

    def __repr__(self) -> str:
        if not self._text:
            terms = sorted(self.terms.items(), key=lambda term: term[1] < 0)
            text = " ".join(_term_text(product, count) for product, count in terms)
            self._text = text[2:] if text[0] == "+" else "-" + text[2:]
        return self._text


def named(name: str) -> Formula:
    if not name.isidentifier() or len(name) > MAX_NAME_LENGTH:
        raise InvalidArgumentError(f'a size is named like a variable, such as "batch", not {brief(name)}')
    return _of_factor("name", name)


def _positive(size: Size) -> Size:
    if isinstance(size, int) or size >= 0 or size <= 0:
        return size if size >= 0 else 0
    is_canonical = next(iter(size.terms.values())) > 0
    return _of_factor("positive", size) if is_canonical else size + _of_factor("positive", -size)


def larger(first: Size, second: Size) -> Size:
    return second + _positive(first - second)


def smaller(first: Size, second: Size) -> Size:
    return first - _positive(first - second)


def if_negative(test: Size, first: Size, second: Size) -> Size:
    return second + (first - second) * smaller(_positive(-test), 1)


def broadcast_size(*sizes: Size) -> Size:
    """Whichever is not 1. An op that broadcasts them fails if two such differ."""
    found = {part for size in sizes for part in _factor_parts(size, "broadcast") or [size]} - {1}
    if numbers := [size for size in found if isinstance(size, int)]:
        return numbers[0]
    # The first n rows of a longer table are 1 only where n is.
    kept = [size for size in found if not any(_is_capped(size, other) for other in found)]
    return _of_factor("broadcast", *sorted(kept, key=repr)) if len(kept) > 1 else next(iter(kept), 1)


def _is_capped(size: Formula, whole: Formula) -> bool:
    excess = _factor_parts(whole - size, "positive")
    return bool(excess and whole - excess[0] > 1)


def _factor_parts(size: Size, kind: str) -> tuple[Any, ...]:
    """Empty unless the size is one factor of that kind."""
    (product, count), *others = _terms(size).items()
    return product[0].parts if count == len(product) == 1 and not others and product[0].kind == kind else ()


_OPERATIONS: dict[str, Callable[..., Size]] = {
    "floor": _floor_divide,
    "positive": _positive,
    "broadcast": broadcast_size,
    "sum": lambda *parts: sum(parts),
    "product": lambda *parts: functools.reduce(operator.mul, parts),
}


def _value(factor: Factor, values: Mapping[str, Size]) -> Size:
    if factor.kind == "name":
        return values[factor.parts[0]]
    return _OPERATIONS[factor.kind](*(at(part, values) for part in factor.parts))


def at(value: Any, values: Mapping[str, Size]) -> Any:
    """Anything, with the names replaced in each formula that it is or that its tuples hold."""
    if type(value) is tuple:
        return tuple([at(part, values) for part in value])
    return value.at(values) if type(value) is Formula else value


def names_in(value: Any) -> frozenset[str]:
    if type(value) is Formula:
        return value.names
    return frozenset().union(*map(names_in, value)) if type(value) in (tuple, list) else frozenset()


def _lower_bound(terms: _Terms, cases: int) -> Any:
    """A factor that stands alone is replaced by what bounds it, so that its names can cancel with the others."""
    lone = [p for p, count in terms.items() if count and len(p) == 1 and p[0].kind in ("positive", "floor")]
    for product in sorted(lone, key=lambda p: -p[0].parts[0].parts if isinstance(p[0].parts[0], Formula) else 0):
        (kind, (inner, *divisor)), count = product[0], terms[product]
        rest = {other: times for other, times in terms.items() if other != product}
        if kind == "positive" and cases:
            choose = max if count > 0 else min
            return choose(_lower_bound(each, cases - 1) for each in (rest, _plus(rest, inner, count)))
        if kind == "floor" and isinstance(divisor[0], int) and cases:
            numerator = inner - (divisor[0] - 1 if count > 0 else 0)
            return max(_plain_bound(terms), _lower_bound(_plus(rest, numerator, Fraction(count, *divisor)), cases - 1))
    return _plain_bound(terms)


def _plus(terms: _Terms, size: Size, times: Any) -> _Terms:
    added = Counter(terms)
    added.update({product: count * times for product, count in _terms(size).items()})
    return added


def _plain_bound(terms: _Terms) -> Any:
    varying = [(product, count) for product, count in terms.items() if product and count]
    is_rising = all(count > 0 and all(map(_is_never_negative, product)) for product, count in varying)
    return terms.get((), 0) if is_rising else -math.inf


def _is_never_negative(factor: Factor) -> bool:
    return factor.kind != "floor" or all(part >= 0 for part in factor.parts)


def _term_text(product: Iterable[Factor], count: int) -> str:
    factors = list(product)
    is_alone = len(factors) == count == 1
    texts = [_factor_text(f) if is_alone or f.kind != "floor" else f"({_factor_text(f)})" for f in factors]
    return f"{'+' if count > 0 else '-'} " + " * ".join([str(abs(count))] * (abs(count) != 1 or not texts) + texts)


def _factor_text(factor: Factor) -> str:
    if factor.kind == "floor":
        return " // ".join(f"({part})" if " " in str(part) else str(part) for part in factor.parts)
    listed = ", ".join(map(str, factor.parts))
    return {"name": listed, "positive": f"max({listed}, 0)"}.get(factor.kind, f"broadcast({listed})")


def to_wire(value: Any) -> Any:
    """Anything, with each formula that it is, or that its tuples and lists hold, as `{"size": tree}`."""
    if type(value) in (tuple, list):
        return type(value)(map(to_wire, value))
    return {"size": _tree(value)} if type(value) is Formula else value


def _tree(size: Size) -> Any:
    if not isinstance(size, Formula):
        return size

    def factor(of: Factor) -> Any:
        return of.parts[0] if of.kind == "name" else (of.kind, *map(_tree, of.parts))

    return size.name or ("sum", *(("product", count, *map(factor, product)) for product, count in size.terms.items()))


def from_wire(value: Any) -> Any:
    """A size for `{"size": tree}`. Anything else is left as it is."""
    return _of_tree(value["size"], 0) if type(value) is dict and value.keys() == {"size"} else value


def _of_tree(tree: Any, depth: int) -> Size:
    if type(tree) in (int, str):
        return tree if type(tree) is int else named(tree)
    if depth < _MAX_DEPTH and type(tree) is tuple and 1 < len(tree) <= MAX_FORMULA_PARTS:
        kind, *parts = tree
        if (
            type(kind) is str
            and kind in _OPERATIONS
            and len(parts) == {"floor": 2, "positive": 1}.get(kind, len(parts))
        ):
            return _OPERATIONS[kind](*(_of_tree(part, depth + 1) for part in parts))
    raise ProgramError(f"{brief(tree)} is not the formula for a size")
