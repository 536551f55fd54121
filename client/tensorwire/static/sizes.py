"""Open sizes, as the user's code reads them from a shape. Tensorwire's own gets the bare formulas."""

import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from tensorwire.core.recording import Recording
from tensorwire.static.numbers import Number
from tensorwire.tensor.base import STANDARD
from tensorwire_shared.blocks import Instruction
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import ProgramError
from tensorwire_shared.formulas import Formula, larger, smaller
from tensorwire_shared.specs import WEAK

_COPY = Call("positive", {})
_ON_FORMULAS: dict[Any, Callable[[Any, Any], Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.minimum: smaller,
    np.maximum: larger,
}


def _formula_of(other: Any, program: Recording) -> Any:
    """None unless it is an integer, or a size of the same program."""
    if isinstance(other, Size):
        return other.formula if other.program is program else None
    return operator.index(other) if isinstance(other, numbers.Integral) else None


def _arithmetic(name: str) -> Callable[..., Any]:
    def method(self: "Size", other: Any) -> Any:
        if (operand := _formula_of(other, self.program)) is not None:
            result = getattr(self.formula, name, lambda _: NotImplemented)(operand)
            if result is not NotImplemented:
                return shown(result, self.program)
        return getattr(Number, name)(self, other)

    return method


def _comparison(name: str, is_certain: Callable[[Any], bool], is_impossible: Callable[[Any], bool]) -> Any:
    """The two tests are given the difference."""

    def method(self: "Size", other: Any) -> Any:
        if (operand := _formula_of(other, self.program)) is not None:
            difference = self.formula - operand
            if is_certain(difference) or is_impossible(difference):
                return is_certain(difference)
        result = getattr(Number, name)(self, other)
        return _Open(result._value) if isinstance(result, Number) else result

    return method


def _is_not_zero(difference: Any) -> bool:
    return bool(difference < 0 or difference > 0)


class _Open(Number):
    """What comparing a size gives, if the answer differs from run to run."""

    __slots__ = ()

    def numpy(self) -> NoReturn:
        raise ProgramError(
            "this depends on a named size, which is known only when the program runs, so Python cannot branch on it; "
            "use tw.static.cond(test, if_true, if_false), or tw.where"
        )


class Size(Number):
    """A named size, or integer arithmetic on some. As an operand it is a Python integer that each run works out."""

    __slots__ = ("formula", "program")

    def __init__(self, formula: Formula, program: Recording) -> None:
        self.formula, self.program, self._edge, self._alias = formula, program, None, None
        self._manner = STANDARD

    def __getattr__(self, name: str) -> Any:
        """It becomes an instruction only once it is used as an operand."""
        if name != "_value":
            raise AttributeError(f"a size has no attribute {name!r}")
        self._value = self.program.new_value(WEAK[int])
        self.program.ops.append(Instruction(_COPY, ((self.formula,),), (self._value.id,)))
        return self._value

    __add__ = __iadd__ = _arithmetic("__add__")
    __sub__ = __isub__ = _arithmetic("__sub__")
    __mul__ = __imul__ = _arithmetic("__mul__")
    __floordiv__ = __ifloordiv__ = _arithmetic("__floordiv__")
    __mod__ = __imod__ = _arithmetic("__mod__")
    __pow__ = __ipow__ = _arithmetic("__pow__")
    __radd__, __rsub__, __rmul__ = _arithmetic("__radd__"), _arithmetic("__rsub__"), _arithmetic("__rmul__")
    __rfloordiv__, __rmod__ = _arithmetic("__rfloordiv__"), _arithmetic("__rmod__")
    __lt__ = _comparison("__lt__", lambda d: d < 0, lambda d: d >= 0)
    __le__ = _comparison("__le__", lambda d: d <= 0, lambda d: d > 0)
    __gt__ = _comparison("__gt__", lambda d: d > 0, lambda d: d <= 0)
    __ge__ = _comparison("__ge__", lambda d: d >= 0, lambda d: d < 0)
    __eq__ = _comparison("__eq__", lambda d: d == 0, _is_not_zero)
    __ne__ = _comparison("__ne__", _is_not_zero, lambda d: d == 0)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """`np.int64(1) + size` is a size too."""
        operands = [_formula_of(x, self.program) for x in inputs]
        if ufunc in _ON_FORMULAS and method == "__call__" and not options and None not in operands:
            return shown(_ON_FORMULAS[ufunc](*operands), self.program)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def __neg__(self) -> Any:
        return shown(-self.formula, self.program)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return shown(abs(self.formula), self.program)

    def __hash__(self) -> NoReturn:
        """Or `length in {1, 2}` would always be false."""
        self.numpy()

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return repr(self.formula)

    def __copy__(self) -> "Size":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Size":
        return self

    def numpy(self) -> NoReturn:
        raise ProgramError(
            f"the size {self.formula} is known only when the program runs, so it is no Python number. Use Tensorwire's "
            "functions on it (tw.sqrt, tw.arange), and tw.static.cond or while_loop to branch or loop on it"
        )


def shown(size: Any, program: Recording) -> Any:
    return Size(size, program) if isinstance(size, Formula) else size


class WatchedShape(tuple[Any, ...]):
    """A shape that tells when a size of None is taken from it, since a slice would read that as no bound at all."""

    on_none: Callable[[], None]

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        if isinstance(key, slice):
            return watched(found, self.on_none)
        if found is None:
            self.on_none()
        return found

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> Any:
        return tuple, (tuple(super().__iter__()),)


def watched(shape: tuple[Any, ...], on_none: Callable[[], None]) -> tuple[Any, ...]:
    if not any(size is None for size in shape):
        return shape
    result = WatchedShape(shape)
    result.on_none = on_none
    return result
